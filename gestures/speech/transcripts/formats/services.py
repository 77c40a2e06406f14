"""JSON transcripts from speech recognition and text-to-speech services, identified by keys."""

import itertools
import math
from typing import Any

from gestures.common.errors import InputError
from gestures.common.text_files import parse_number
from gestures.speech.json_messages import extract_audio, parse_messages
from gestures.speech.transcripts.cues import UNITS_PER_SECOND, Cue, Transcript, group_characters

type Record = dict[str, Any]
type TimedCharacter = tuple[str, float, float]  # (character, start, end), in seconds.

# The normalized alignment is preferred, because it writes numbers as they were spoken.
_ALIGNMENT_KEYS = ("normalizedalignment", "alignment")


def parse_service_json(text: str, audio_seconds: float) -> Transcript:
    values = parse_messages(text)
    if values and all(isinstance(value, list) and len(value) == 3 for value in values):
        fields = (
            ("word", "start", "end") if isinstance(values[0][0], str) else ("start", "end", "word")
        )
        values = [dict(zip(fields, value, strict=True)) for value in values]
    records = _normalize_records(values)
    keys = {key for record in records for key in record}
    if keys & {*_ALIGNMENT_KEYS} or ({"chars", "characters"} & keys and "words" not in keys):
        return _parse_elevenlabs(records, audio_seconds)
    if "audiooffset" in keys:
        return _parse_azure(records, keys)
    if "wtimes" in keys:
        return Transcript([cue for item in records for cue in _parse_talking_head(item)], ("ms",))
    if records and not keys & {"words", "wordsegments", "segments", "chunks", "text", "word"}:
        key_list = ", ".join(sorted(keys)[:6])[:100] or "none"
        raise InputError(f"is JSON, but not a known kind of transcript (its keys: {key_list})")
    language = records[0].get("language") or records[0].get("languagecode") if records else ""
    cues = [cue for record in records for cue in _parse_recognizer_output(record)]
    return Transcript(cues, language=language if isinstance(language, str) else "")


def _normalize_records(values: Any) -> list[Record]:
    """Normalize key spelling, which differs between the SDKs of one service."""
    if not isinstance(values, list) or not all(isinstance(value, dict) for value in values):
        raise InputError(f"has {str(values)[:40]} where a list of JSON objects is expected")
    return [
        {key.lower().replace("_", "").removeprefix("priv"): item for key, item in value.items()}
        for value in values
    ]


def _parse_time(value: Any) -> float | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    time = parse_number(str(value))
    if math.isnan(time):
        raise InputError(f"has {str(value)[:30]} where a time is expected")
    return time


def _parse_text(value: Any) -> str:
    if value is None or isinstance(value, dict | list):
        raise InputError("has an entry without a word or a text")
    return str(value)


def _make_cue(text: Any, start: float | None, duration: float | None) -> Cue:
    end = None if start is None or duration is None else start + duration
    return Cue(_parse_text(text), start, end)


def _zip_columns(record: Record, *keys: str) -> list[tuple[Any, ...]]:
    columns = [record[key] for key in keys if isinstance(record.get(key), list)]
    if len(columns) < len(keys) or len(set(map(len, columns))) > 1:
        raise InputError(f"needs lists of equal length under {', '.join(keys)}")
    return list(zip(*columns, strict=True))


def _parse_recognizer_output(record: Record) -> list[Cue]:
    """Parse Whisper, WhisperX, OpenAI, Hugging Face pipeline and ElevenLabs recognizer output."""
    if record.get("words"):
        words = [_parse_cue(word) for word in _normalize_records(record["words"]) if _is_word(word)]
        # If the first or last word is untimed, use the bounds of the segment.
        if words and words[0].start is None:
            words[0] = words[0]._replace(start=_parse_time(record.get("start")))
        if words and words[-1].end is None:
            words[-1] = words[-1]._replace(end=_parse_time(record.get("end")))
        return words
    segments = _normalize_records(record.get("segments") or record.get("chunks") or [])
    if record.get("wordsegments") and not any(segment.get("words") for segment in segments):
        return _parse_recognizer_output({"words": record["wordsegments"]})
    if segments:
        leaves = ({**segment, "segments": None, "chunks": None} for segment in segments)
        return [cue for segment in leaves for cue in _parse_recognizer_output(segment)]
    if not _is_word(record) or not {"word", "text"} & set(record):
        return []
    return [_parse_cue(record)._replace(is_phrase="word" not in record)]


def _is_word(record: Record) -> bool:
    return record.get("type") not in ("spacing", "audio_event", "punctuation")


def _parse_cue(record: Record) -> Cue:
    times = record.get("timestamp") or [
        record.get(key, record.get(f"{key}time")) for key in ("start", "end")
    ]
    if not isinstance(times, list) or len(times) != 2:
        raise InputError(f"has {str(times)[:30]} where a start and an end are expected")
    text, (start, end) = record.get("word", record.get("text")), map(_parse_time, times)
    if end is None:
        return _make_cue(text, start, _parse_time(record.get("duration")))
    return Cue(_parse_text(text), start, end)


def _parse_azure(records: list[Record], keys: set[str]) -> Transcript:
    """SDK events use ticks and batch synthesis uses milliseconds, under the same keys."""
    cues = []
    for record in records:
        kind, raw_duration = str(record.get("boundarytype")).lower(), record.get("duration")
        # In the numeric enum, 1 is a punctuation boundary and 2 is a sentence boundary.
        if "audiooffset" not in record or kind in ("1", "2") or "punct" in kind or "sent" in kind:
            continue
        duration = _parse_time(raw_duration)
        if duration and (":" in str(raw_duration) or (duration < 5 and "boundarytype" in keys)):
            duration *= UNITS_PER_SECOND["ticks"]
        cues.append(_make_cue(record.get("text"), _parse_time(record["audiooffset"]), duration))
    is_sdk_output = keys & {"boundarytype", "textoffset", "wordlength"}
    return Transcript(cues, ("ticks", "ms") if is_sdk_output else ("ms", "ticks"))


def _parse_talking_head(record: Record) -> list[Cue]:
    rows = _zip_columns(record, "words", "wtimes", "wdurations") if "wtimes" in record else []
    return [_make_cue(word, *map(_parse_time, times)) for word, *times in rows]


def _parse_elevenlabs(messages: list[Record], audio_seconds: float) -> Transcript:
    """Join per-character times. A chunk may end inside a word, and may restart at time zero."""
    chunks = [_parse_chunk(message) for message in messages]
    nonempty_chunks = [chunk for chunk, _ in chunks if chunk]
    has_relative_times = any(is_relative for _, is_relative in chunks) or any(
        current[0][1] < previous[-1][1] or not current[0][1]
        for previous, current in itertools.pairwise(nonempty_chunks)
    )
    # A chunk's start time is proportional to the byte offset of its message's audio.
    sizes = [
        len(extract_audio({"audio": message.get("audiobase64") or message.get("audio")}))
        for message in messages
    ]
    total_size = sum(sizes)
    characters: list[TimedCharacter] = []
    for (chunk, _), byte_offset in zip(chunks, itertools.accumulate([0, *sizes]), strict=False):
        offset = 0.0
        if has_relative_times:
            _, last_start, last_end = characters[-1] if characters else ("", 0, 0)
            offset = audio_seconds * byte_offset / total_size if total_size else last_end
            offset = offset if offset >= last_start else last_end
        characters += [(character, offset + start, offset + end) for character, start, end in chunk]
    if not characters:
        raise InputError("has no character times: every alignment in it is empty")
    text = "".join(character for character, _, _ in characters)
    times = [(start, end) for character, start, end in characters for _ in character]
    return Transcript(group_characters(text, times))


def _parse_chunk(message: Record) -> tuple[list[TimedCharacter], bool]:
    """Return a message's characters, and whether their times are relative to its own start."""
    alignment = next((message[key] for key in _ALIGNMENT_KEYS if message.get(key)), message)
    [record] = _normalize_records([alignment])
    if record.get("chars"):
        duration_key = "chardurationsms" if "chardurationsms" in record else "charsdurationsms"
        rows = _parse_character_columns(record, "chars", "charstarttimesms", duration_key)
        return [(text, start / 1000, (start + length) / 1000) for text, start, length in rows], True
    if record.get("characters"):
        keys = ("characters", "characterstarttimesseconds", "characterendtimesseconds")
        return _parse_character_columns(record, *keys), False
    return [], False


def _parse_character_columns(record: Record, *keys: str) -> list[TimedCharacter]:
    return [
        (_parse_text(character), _parse_time(start) or 0, _parse_time(end_or_duration) or 0)
        for character, start, end_or_duration in _zip_columns(record, *keys)
    ]
