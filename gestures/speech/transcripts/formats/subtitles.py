"""SRT and WebVTT, including the per-word times that Whisper and YouTube write inside a cue."""

import html
import itertools
import re

from gestures.common import text_files
from gestures.common.errors import InputError
from gestures.speech.transcripts.cues import Cue, Transcript

_TIMESTAMP = r"(?:\d{1,4}:)?\d{1,2}:\d{1,2}(?:[.,]\d{1,9})?"
_TIMING_LINE = re.compile(rf"\[?({_TIMESTAMP})\s*-->\s*({_TIMESTAMP})(?:\](.*)|\s.*)?")
_MAX_LINE_LENGTH = 20_000
_INLINE_TIMESTAMP = re.compile(rf"<({_TIMESTAMP})>")
_UNDERLINED_TEXT = re.compile(r"<u>([^<]*)</u>")
_TAG = re.compile(r"<[^<>]*>|\{\\[^{}]*\}")
_NON_SPEECH = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|^[-> ]{0,4}[A-Z][A-Z_\d ]{1,30}:(?=\s)", re.M)
_SPEAKER_PREFIX = re.compile(r"[^\s:][^:\n]{0,50}: ")
_MAX_TRANSITION_SECONDS = 0.02


def is_subtitles(text: str) -> bool:
    prefix = text[:4000].lstrip()
    return prefix.startswith("WEBVTT") or bool(re.search(r":\d\d[.,\d]*\s*-->", prefix))


def parse_subtitles(text: str) -> Transcript:
    text_files.check_size(len(text), text_files.MAX_TABLE_BYTES)
    cues = _parse_cues(text)
    if not cues and not text.lstrip().startswith("WEBVTT"):
        raise InputError("has no subtitle times, such as 00:00:01,000 --> 00:00:02,500")
    if _INLINE_TIMESTAMP.search(text) or _has_scrolling_captions(cues):
        cues = _split_at_inline_timestamps(cues)
    elif _has_word_highlights(cues):
        highlights = ((cue, _UNDERLINED_TEXT.search(cue.text)) for cue in cues)
        cues = [cue._replace(text=match[1]) for cue, match in highlights if match]
    texts = _remove_speaker_prefixes(
        [_NON_SPEECH.sub(" ", html.unescape(_TAG.sub("", cue.text))) for cue in cues]
    )
    return Transcript([cue._replace(text=text) for cue, text in zip(cues, texts, strict=True)])


def _parse_cues(text: str) -> list[Cue]:
    entries: list[tuple[float, float, list[str]]] = []
    cue_lines: list[str] | None = None  # None between cues, where IDs and NOTE blocks appear.
    in_note = False
    for line_number, line in enumerate(text.split("\n"), start=1):
        if timing := _TIMING_LINE.fullmatch(line.strip()):
            if cue_lines and cue_lines[-1].isdigit():
                cue_lines.pop()  # The new cue's sequence number, with no blank line before it.
            cue_lines = [timing[3]] if timing[3] else []
            entries.append(
                (text_files.parse_number(timing[1]), text_files.parse_number(timing[2]), cue_lines)
            )
        elif not line.strip():
            cue_lines, in_note = (cue_lines if cue_lines == [] else None), False
        elif cue_lines is None and line.startswith("NOTE"):
            in_note = True
        elif "->" in line and re.search(r"\d:\d", line) and not in_note:
            raise InputError(f"line {line_number} is not a valid time range: {line.strip()[:60]}")
        elif len(line) > _MAX_LINE_LENGTH:
            raise InputError(f"line {line_number} is too long for a subtitle")
        elif cue_lines is not None:
            cue_lines.append(line.strip())
    return [Cue("\n".join(lines), start, end, is_phrase=True) for start, end, lines in entries]


def _has_scrolling_captions(cues: list[Cue]) -> bool:
    """YouTube repeats each line in a very short transition cue, also in captions saved as SRT."""
    return any(
        (current.end or 0) - (current.start or 0) < _MAX_TRANSITION_SECONDS
        and current.text == previous.text.rpartition("\n")[2]
        for previous, current in itertools.pairwise(cues)
    )


def _split_at_inline_timestamps(cues: list[Cue]) -> list[Cue]:
    result: list[Cue] = []
    previous_line = ""
    for cue in cues:
        lines = cue.text.split("\n")
        # A scrolling caption starts with the last line of the previous cue.
        new_lines = lines[lines[0] == previous_line :]
        previous_line = _TAG.sub("", lines[-1]).strip()
        parts = _INLINE_TIMESTAMP.split(" ".join(new_lines))
        times = [cue.start, *map(text_files.parse_number, parts[1::2]), cue.end]
        result += [
            Cue(part, start, end, is_phrase=True)
            for part, start, end in zip(parts[::2], times, times[1:], strict=False)
        ]
    return result


def _has_word_highlights(cues: list[Cue]) -> bool:
    """Whisper's `--highlight_words` repeats a line for each word, with that word underlined."""
    return any(
        "<u>" in previous.text
        and previous.text != current.text
        and _TAG.sub("", previous.text) == _TAG.sub("", current.text)
        for previous, current in itertools.pairwise(cues)
    )


def _remove_speaker_prefixes(texts: list[str]) -> list[str]:
    """Remove Zoom's "Name: " prefixes if at least 80% of cues have one and some prefix repeats."""
    prefixes = [match[0] if (match := _SPEAKER_PREFIX.match(text)) else "" for text in texts]
    speakers = list(filter(None, prefixes))
    if len(speakers) < 0.8 * len(texts) or len(set(speakers)) == len(speakers):
        return texts
    return [text.removeprefix(prefix) for text, prefix in zip(texts, prefixes, strict=True)]
