"""Cues, which are transcript entries with optional times, and their conversion to timed words."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from gestures.speech.transcripts.timed_words import Word

UNITS_PER_SECOND = {"s": 1, "ms": 1000, "ticks": 10_000_000}

_CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"  # Each Chinese or Japanese character is one word.
_WORD = re.compile(rf"[{_CJK_RANGES}]|[^\s{_CJK_RANGES}]+")
# Annotations such as [music], SSML tags, and punctuation that separates words without a space.
_NON_SPEECH = re.compile(
    r"\[[^\[\]\n]{0,80}\]|</?[A-Za-z?][^<>]{0,300}>|[—–…，。、！？；]|--|\.\.\."
)
_SECONDS_PER_LETTER = 0.08
_MIN_WORD_SECONDS = 0.02


class Cue(NamedTuple):
    text: str
    start: float | None = None
    end: float | None = None
    is_phrase: bool = False  # If true, `text` may contain several words, which need alignment.


class Transcript(NamedTuple):
    cues: list[Cue]
    units: tuple[str, ...] = ("s",)  # The time units that the format allows, default first.
    language: str = ""  # As declared in the file.
    warnings: tuple[str, ...] = ()  # Ambiguities that the parser resolved.


def _find_words(text: str) -> list[re.Match[str]]:
    masked_text = _NON_SPEECH.sub(lambda match: " " * len(match[0]), text)
    return [word for word in _WORD.finditer(masked_text) if any(map(str.isalnum, word[0]))]


def split_words(text: str) -> list[str]:
    """Split `text` into words, without annotations and markup."""
    return [word[0] for word in _find_words(text)]


def group_characters(text: str, times: Sequence[tuple[float, float]]) -> list[Cue]:
    """Return one cue per word of `text`. `times` has the (start, end) of each character."""
    cues = []
    for word in _find_words(text):
        # The interval of a punctuation mark includes the following pause, so it is excluded.
        indices = [index for index in range(*word.span()) if text[index].isalnum()]
        cues.append(Cue(word[0], times[indices[0]][0], times[indices[-1]][1]))
    return cues


def estimate_spoken_length(text: str) -> int:
    """Estimate the letter count of `text` with its digits written as words."""
    return 1 + sum(5 if character.isdigit() else character.isalpha() for character in text)


def distribute_words(texts: Sequence[str], start: float, end: float) -> list[Word]:
    """Divide the interval from `start` to `end` among words in proportion to their lengths."""
    edges = [0, *itertools.accumulate(map(estimate_spoken_length, texts))]
    times = [start + (end - start) * edge / edges[-1] for edge in edges[:-1]] + [end]
    return [Word(*word) for word in zip(texts, times, times[1:], strict=False)]


def fill_times(cues: Sequence[Cue], audio_seconds: float) -> list[Word]:
    """Return one `Word` per cue, interpolating missing and zero-length intervals from neighbors.

    Speech recognizers leave numerals untimed, and give short words a duration of zero.
    """
    groups: list[list[Cue]] = []  # Consecutive cues with no known time between them.
    for cue in cues:
        if cue.start is not None and cue.start == cue.end:
            cue = cue._replace(start=None, end=None)
        if groups and groups[-1][-1].end is None and cue.start is None:
            groups[-1].append(cue)
        else:
            groups.append([cue])
    words: list[Word] = []
    pending_texts: list[str] = []  # A group whose interval is too short merges into the next one.
    letter_count = 0
    for group, next_group in itertools.zip_longest(groups, groups[1:]):
        pending_texts += [cue.text for cue in group]
        letter_count += sum(estimate_spoken_length(cue.text) for cue in group)
        start, end = group[0].start, group[-1].end
        if start is None or end is None:
            duration = _SECONDS_PER_LETTER * letter_count
            if end is None and next_group:
                end = next_group[0].start
            if start is None:
                start = words[-1].end if words else max((end or 0) - duration, 0)
            if end is None:
                end = audio_seconds if group[-1].is_phrase else min(start + duration, audio_seconds)
            if end - start < _MIN_WORD_SECONDS * len(pending_texts):
                if next_group:
                    continue
                if words:
                    last_word = words.pop()
                    pending_texts = [last_word.text, *pending_texts]
                    start, end = last_word.start, max(last_word.end, end)
        words += distribute_words(pending_texts, start, end)
        pending_texts, letter_count = [], 0
    return words
