"""Transcript parsers, and detection of the format from a file's content."""

import html
import re
from collections.abc import Callable

from gestures.common import text_files
from gestures.common.errors import InputError
from gestures.speech.json_messages import is_json_like
from gestures.speech.transcripts.cues import UNITS_PER_SECOND, Cue, Transcript
from gestures.speech.transcripts.formats import services, subtitles, table, textgrid

MAX_BYTES = 32 << 20

_TIME_OR_JSON_KEY = re.compile(r'(?<!\d)\d+[.:]\d|"\w+": ?[\[{"]')
_JSON_START = re.compile(r"""\{\s*+"\w++"\s*+:|\[\s*+\[\s*+["\d]""")
_TWO_NUMERIC_CELLS = re.compile(r"(?:^|[\t;|,]) *+\d++ *+[\t;|,] *+\d++ *+(?:[\t;|,]|$)")
_MARKUP = re.compile(r"\s*(?:<\?xml[^>]*>\s*)?<(?!speak|\?xml)(?:!doctype|html|tt\b|\w+\s+xmlns)")


def _parse_plain_text(text: str) -> Transcript:
    text_files.check_size(len(text), text_files.MAX_TABLE_BYTES)
    return Transcript([Cue(html.unescape(text) if "<speak" in text else text, is_phrase=True)])


def _parse_unknown_format(text: str) -> Transcript:
    """Parse plain text, but reject structured data, whose times would become spoken numbers."""
    transcript, prefix = _parse_plain_text(text), text[:20_000]
    if match := _JSON_START.search(prefix):
        line_number = prefix.count("\n", 0, match.start()) + 1
        raise InputError(
            f"has JSON on line {line_number}; remove any comment or Markdown around it or, if all "
            "of it is spoken, give the transcript format as 'text'"
        )
    lines = list(filter(str.strip, prefix.split("\n")))
    if (
        _MARKUP.match(text[:2000].lower())
        or len(_TIME_OR_JSON_KEY.findall(prefix)) > max(3, len(prefix.split()) / 6)
        or sum(bool(_TWO_NUMERIC_CELLS.search(line)) for line in lines) > max(2, len(lines) / 2)
    ):
        raise InputError(
            "contains times or markup in a layout that is not recognized; if all of it is spoken, "
            "give the transcript format as 'text'"
        )
    return transcript


_JSON_FORMATS = ("json", "whisper", "whisperx", "openai", "huggingface", "elevenlabs", "azure")
_PARSERS: dict[str, Callable[[str], Transcript]] = {
    "textgrid": textgrid.parse_textgrid,
    **dict.fromkeys(["csv", "tsv", "genea", "whisper-tsv"], table.parse_table),
    **dict.fromkeys(["srt", "vtt"], subtitles.parse_subtitles),
    "text": _parse_plain_text,
}
_DETECTORS = {
    "textgrid": textgrid.is_textgrid,
    "srt": subtitles.is_subtitles,
    "csv": table.is_table,
}
_FIXED_UNITS = {"genea": "s", "whisper-tsv": "ms"}
FORMATS = (*_PARSERS, *_JSON_FORMATS, "talkinghead")


def parse_format(transcript_format: str | None) -> tuple[str | None, str | None]:
    """Split `csv`, `ms` or `csv:ms` into (format name, unit). An unspecified part is None."""
    name, _, unit = (transcript_format or "").strip().lower().partition(":")
    if name in UNITS_PER_SECOND and not unit:
        return None, name
    if name not in (*FORMATS, "", "auto") or unit not in (*UNITS_PER_SECOND, ""):
        raise InputError(
            f"'{transcript_format}' is not a transcript format; choose from {', '.join(FORMATS)}, "
            f"or a unit ({', '.join(UNITS_PER_SECOND)}), or both, as in csv:ms"
        )
    return name if name in FORMATS else None, unit or _FIXED_UNITS.get(name)


def decode_transcript(data: bytes, format_name: str | None, audio_seconds: float) -> Transcript:
    """Parse a transcript file's bytes. If `format_name` is None, the format is detected."""
    text_files.check_size(len(data), MAX_BYTES)
    text = text_files.decode_plain_text(data)
    if not text.strip():
        raise InputError("is empty")
    if format_name not in _PARSERS and (format_name or is_json_like(text[:1000])):
        return services.parse_service_json(text, audio_seconds)
    detected_names = (name for name, is_format in _DETECTORS.items() if is_format(text))
    return _PARSERS.get(format_name or next(detected_names, ""), _parse_unknown_format)(text)
