"""The `Word` type, word normalization and TextGrid output."""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gestures.common.errors import InputError

_SILENCE_LABELS = {"sp", "sil", "spn"}
_BRACKETS = {"[": "]", "<": ">", "{": "}"}  # As in [music], <unk> and {LG}.


class Word(NamedTuple):
    text: str
    start: float  # Seconds.
    end: float


def to_words(words: Iterable[tuple[str, float, float]]) -> list[Word]:
    try:
        return [Word(str(text), float(start), float(end)) for text, start, end in words]
    except TypeError, ValueError, OverflowError:
        raise InputError("each word must be (text, start, end), with times in seconds") from None


def is_spoken(text: str) -> bool:
    """False for punctuation, and for an aligner's silence and noise labels."""
    label = text.strip().lower()
    is_noise = label[:1] in _BRACKETS and label.find(_BRACKETS[label[0]]) == len(label) - 1
    return label not in _SILENCE_LABELS and not is_noise and any(map(str.isalnum, label))


def normalize_text(text: str) -> str:
    """Return the text encoder's input for a word: lowercase, without surrounding punctuation."""
    text = unicodedata.normalize("NFKC", text).replace("’", "'").replace('"', " ")
    text = " ".join(text.lower().split())
    # Category M, because many scripts end a word with a combining mark.
    indices = [i for i, character in enumerate(text) if unicodedata.category(character)[0] in "LMN"]
    # The UTF-8 round trip drops lone surrogates, which cannot be serialized.
    return text[indices[0] : indices[-1] + 1].encode(errors="ignore").decode() if indices else ""


def normalize_words(words: Iterable[tuple[str, float, float]]) -> list[Word]:
    """Sort words by start time, normalize their text, and remove silences and overlaps."""
    result: list[Word] = []
    for text, start, end in sorted(to_words(words), key=lambda word: word.start):
        if not (math.isfinite(start) and math.isfinite(end) and start <= end):
            raise InputError(f"the word '{text[:40]}' runs from {start} s to {end} s")
        if start == end or not is_spoken(text) or not (normalized_text := normalize_text(text)):
            continue
        if result and result[-1].end > start:
            previous = result.pop()
            if previous.start >= start:  # Equal start times: split the interval in half.
                end = max(end, previous.end)
                start = (previous.start + min(previous.end, end)) / 2
            result.append(previous._replace(end=start))
        result.append(Word(normalized_text, start, end))
    return result


def encode_textgrid(words: Sequence[Word], seconds: float) -> bytes:
    from praatio.utilities import textgrid_io

    entries = [(word.start, word.end, word.text) for word in words]
    bounds = {"xmin": 0, "xmax": seconds}
    tier = {"class": "IntervalTier", "name": "words", "entries": entries, **bounds}
    grid = {"tiers": [tier], **bounds}
    return textgrid_io.getTextgridAsStr(grid, "long_textgrid", includeBlankSpaces=True).encode()


def find_interval_indices(
    intervals: Sequence[tuple[object, float, float]], times: np.ndarray
) -> np.ndarray:
    """For each time, return the index of the (value, start, end) interval containing it, or -1."""
    starts = np.array([start for _, start, _ in intervals])
    ends = np.array([end for _, _, end in intervals] + [-np.inf])
    indices = np.searchsorted(starts, times, side="right") - 1
    return np.where(times < ends[indices], indices, -1)
