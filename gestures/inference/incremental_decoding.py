"""Incremental decoders for audio bytes and text, which may be split inside a sample or a word."""

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np

from gestures.common.errors import InputError
from gestures.speech.transcripts.cues import split_words
from gestures.speech.transcripts.timed_words import Word, to_words

Encoding = Literal["s16", "f32", "mulaw"]
SAMPLE_TYPES: dict[str, np.dtype] = {
    "s16": np.dtype("<i2"),
    "f32": np.dtype("<f4"),
    "mulaw": np.dtype("u1"),
}

_MAX_WORD_LENGTH = 100  # Characters. A longer run of text without spaces is split.


class PcmDecoder:
    def __init__(self, encoding: Encoding):
        if encoding not in SAMPLE_TYPES:
            raise InputError(
                f"encoding must be one of {', '.join(SAMPLE_TYPES)}, but is {encoding!r}"
            )
        self._dtype, self._remainder = SAMPLE_TYPES[encoding], b""

    def decode_bytes(self, data: bytes | bytearray | memoryview) -> np.ndarray:
        """Return the complete samples, and buffer any trailing bytes for the next call."""
        data = self._remainder + data
        samples = np.frombuffer(data, self._dtype, len(data) // self._dtype.itemsize)
        self._remainder = data[samples.nbytes :]
        return _decode_mulaw(samples) if self._dtype.kind == "u" else samples


def _decode_mulaw(codes: np.ndarray) -> np.ndarray:
    """Convert G.711 µ-law, the telephony encoding, to 16-bit PCM."""
    bits = (~codes).astype(np.int16)
    magnitude = ((((bits & 0x0F) << 3) + 0x84) << ((bits >> 4) & 7)) - 0x84
    return np.where(bits & 0x80, -magnitude, magnitude)


class WordAssembler:
    """Assembles timed text fragments into words.

    The last word may be incomplete. It is returned immediately, so that no frame waits for its
    end, and is returned again with the same start time whenever it is extended.
    """

    def __init__(self) -> None:
        self._pending_characters: list[Word] = []  # The incomplete word, one `Word` per character.
        self._last_character = Word("", -math.inf, -math.inf)

    def add_fragments(
        self, fragments: Iterable[tuple[str, float, float]], time_offset: float
    ) -> list[Word]:
        """Return the new and extended words. Fragment times are seconds after `time_offset`."""
        nonempty = [fragment for fragment in to_words(fragments) if fragment.text]
        if not nonempty:
            return []
        if time_offset + nonempty[0].start < self._last_character.start:
            # The previous fragments extended past the end of their audio.
            time_offset = self._last_character.end - nonempty[0].start
        characters = self._pending_characters
        for text, start, end in nonempty:
            if not (math.isfinite(start) and math.isfinite(end)):
                raise InputError(
                    f"the text '{text[:40]}' has start {start} and end {end}; both must be finite"
                )
            start, end = time_offset + start, time_offset + max(start, end)
            boundaries = np.linspace(start, end, len(text) + 1).tolist()
            characters += map(Word, text, boundaries, boundaries[1:], strict=False)
        self._last_character = characters[-1]

        full_text, words, offset = "".join(character.text for character in characters), [], 0
        for text in split_words(full_text):
            offset = full_text.index(text, offset)
            # Punctuation is excluded because its time span includes the pause after it.
            letters = [c for c in characters[offset : offset + len(text)] if c.text.isalnum()]
            words.append(Word(text, letters[0].start, max(letter.end for letter in letters)))
            offset += len(text)
        pending_count = 0 if full_text[-1].isspace() else len(full_text.split()[-1])
        self._pending_characters = (
            characters[-pending_count:] if 0 < pending_count < _MAX_WORD_LENGTH else []
        )
        return words
