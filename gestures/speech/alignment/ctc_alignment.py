"""CTC forced alignment of words to per-frame letter scores, in linear time and memory.

Word n-grams that greedy decoding reproduces exactly become anchors. A Viterbi search then aligns
only the words between two anchors, so no search spans the whole recording.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from gestures.speech.alignment.ctc_scores import ALPHABET, BLANK, SPACE

type FrameSpan = tuple[int, int]  # A word's first frame and exclusive end frame.

_NGRAM_SIZE = 3
_MAX_TRELLIS_CELLS = 30_000_000  # Frames × states in one search, at one byte each.
# Score columns that the search appends: the pause between words, and the letters and the interior
# of a wildcard, which is a word whose pronunciation is unknown.
_PAUSE, _WILDCARD_LETTER, _WILDCARD_INTERIOR = range(SPACE + 1, SPACE + 4)
_SKIP_PENALTY = -4.0  # Per frame of speech that the text omits.
_WILDCARD_PENALTY = -1.0


def align_words(scores: np.ndarray, spellings: Sequence[str]) -> list[FrameSpan | None]:
    """Return each word's span, or None where there are too few frames for it.

    Each of `spellings` uses only `ALPHABET`. An empty string is a wildcard that matches any speech.
    """
    decoded_words = decode_greedy(scores)
    spans: list[FrameSpan | None] = []
    frame = 0
    for text_index, decoded_index in _find_anchors(spellings, [text for text, _ in decoded_words]):
        start, end = decoded_words[decoded_index][1]
        spans += _align_segment(scores[frame:start], spellings[len(spans) : text_index], frame)
        spans.append((start, end))
        frame = end
    return spans + _align_segment(scores[frame:], spellings[len(spans) :], frame)


def decode_greedy(scores: np.ndarray) -> list[tuple[str, FrameSpan]]:
    """Decode words from the highest-scoring symbol of each frame."""
    symbols = np.frombuffer(f"{ALPHABET}. ".encode(), np.uint8)[scores.argmax(1)]
    return [
        (re.sub(r"(.)\1+", r"\1", match[0]).replace(".", ""), match.span())
        for match in re.finditer(r"[a-z](?:\.{0,25}[a-z])*", symbols.tobytes().decode())
    ]


def _find_anchors(text_words: Sequence[str], decoded_words: Sequence[str]) -> list[tuple[int, int]]:
    """Return (text index, decoded index) pairs of matching words, increasing in both indices."""

    def index_ngrams(words: Sequence[str]) -> dict[tuple[str, ...], list[int]]:
        positions = defaultdict(list)
        for index in range(len(words) - _NGRAM_SIZE + 1):
            positions[tuple(words[index : index + _NGRAM_SIZE])].append(index)
        return positions

    text_ngrams, decoded_ngrams = index_ngrams(text_words), index_ngrams(decoded_words)
    # A repeated n-gram can be paired only if it occurs equally often in both sequences.
    pairs = sorted(
        pair
        for ngram, positions in text_ngrams.items()
        if len(positions) == len(decoded_ngrams.get(ngram, ()))
        for pair in zip(positions, decoded_ngrams[ngram], strict=True)
    )
    anchors = [(-1, -1)]
    for text_index, decoded_index in _find_longest_increasing_subsequence(pairs):
        for offset in range(_NGRAM_SIZE):
            if text_index + offset > anchors[-1][0] and decoded_index + offset > anchors[-1][1]:
                anchors.append((text_index + offset, decoded_index + offset))
    return anchors[1:]


def _find_longest_increasing_subsequence(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the longest subsequence of the sorted `pairs` whose second elements increase."""
    tails: list[int] = []  # For each length, the index of the smallest final element.
    predecessors = []
    for index, (_, value) in enumerate(pairs):
        length = bisect.bisect_left(tails, value, key=lambda tail: pairs[tail][1])
        predecessors.append(tails[length - 1] if length else -1)
        tails[length : length + 1] = [index]
    subsequence, index = [], tails[-1] if tails else -1
    while index >= 0:
        subsequence.append(pairs[index])
        index = predecessors[index]
    return subsequence[::-1]


def _align_segment(
    scores: np.ndarray, spellings: Sequence[str], frame_offset: int
) -> list[FrameSpan | None]:
    """Return the most likely spans of `spellings`. `scores[0]` is frame `frame_offset`."""
    lengths = np.array([len(spelling) or 2 for spelling in spellings])
    if not len(spellings) or lengths.sum() > len(scores):
        return [None] * len(spellings)
    if 2 * lengths.sum() * len(scores) > _MAX_TRELLIS_CELLS and len(spellings) > 1:
        # Minutes without an anchor, as in another language: bisect both the text and the speech.
        middle = len(spellings) // 2
        speech_frames = np.cumsum((scores.argmax(1) < BLANK) + 1e-3)
        left_length, right_length = lengths[:middle].sum(), lengths[middle:].sum()
        estimate = np.searchsorted(speech_frames, speech_frames[-1] * left_length / lengths.sum())
        split = int(np.clip(estimate, left_length, len(scores) - right_length))
        return [
            *_align_segment(scores[:split], spellings[:middle], frame_offset),
            *_align_segment(scores[split:], spellings[middle:], frame_offset + split),
        ]

    # Odd states are letters. The even states between them are optional.
    states = [_PAUSE]
    for spelling in spellings:
        letters = [ALPHABET.index(letter) for letter in spelling] or [_WILDCARD_LETTER] * 2
        for letter in letters:
            states += [letter, BLANK if spelling else _WILDCARD_INTERIOR]
        states[-1] = _PAUSE
    path = _run_viterbi(_append_wildcard_columns(scores), np.array(states))
    end_states = 2 * lengths.cumsum()
    starts, ends = np.searchsorted(path, [end_states - 2 * lengths + 1, end_states]) + frame_offset
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _append_wildcard_columns(scores: np.ndarray) -> np.ndarray:
    letter, silence = scores[:, :BLANK].max(1), scores[:, BLANK:].max(1)
    pause, wildcard = np.maximum(silence, letter + _SKIP_PENALTY), letter + _WILDCARD_PENALTY
    extended = np.column_stack([scores, pause, wildcard, np.maximum(silence, wildcard)])
    # Without this penalty, a word could extend across a silence at no cost.
    extended[:, [BLANK, _WILDCARD_INTERIOR]] -= 0.02
    return extended


def _run_viterbi(scores: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Return (frames,) non-decreasing state indices. `states` maps each to a column of `scores`."""
    backpointers = np.empty((len(scores), len(states)), np.uint8)
    path_scores = np.full(len(states) + 2, -np.inf)  # Left-padded with two unreachable states.
    path_scores[2] = 0
    skip_mask = np.where(np.arange(len(states)) % 2, 0, -np.inf)
    for frame, row in enumerate(scores):
        stay, advance, skip = path_scores[2:], path_scores[1:-1], path_scores[:-2] + skip_mask
        stay_or_advance = np.maximum(stay, advance)
        backpointers[frame] = np.where(skip > stay_or_advance, 2, advance > stay)
        path_scores[2:] = np.maximum(stay_or_advance, skip) + row[states]
    path = np.empty(len(scores), np.int64)
    state = len(states) - 1 - int(path_scores[-2] > path_scores[-1])
    for frame in range(len(scores) - 1, -1, -1):
        path[frame] = state
        state -= int(backpointers[frame, state])
    return path
