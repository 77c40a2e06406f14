"""Forced alignment of untimed text and of timed phrases to audio."""

import difflib
import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np
from anyascii import anyascii

from gestures.common.errors import InputError, StorageError
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.alignment.ctc_alignment import align_words, decode_greedy
from gestures.speech.alignment.ctc_scores import FRAME_SECONDS, HOP_SAMPLES, score_letters
from gestures.speech.audio.voice_activity import detect_speech_intervals
from gestures.speech.transcripts.cues import distribute_words
from gestures.speech.transcripts.language import ENGLISH_STOP_WORDS, is_english
from gestures.speech.transcripts.timed_words import Word, normalize_text

type Phrase = tuple[list[str], float, float]  # (words, start, end), in seconds.

# CTC emits each letter as a short spike after its onset, so word spans are widened.
_START_PADDING_SECONDS, _END_PADDING_SECONDS = 0.05, 0.14
_MIN_PAUSE_SECONDS = 0.04
_PHRASE_MARGIN_SECONDS = 0.5  # A common timing error of subtitles and of Whisper's segments.
_MAX_WORDS_PER_SECOND = 12
_MIN_MATCH_RATIO = 0.5  # The correct text matches over 0.9 of its letters, and other text 0.3.
_MIN_UNSPOKEN_WORDS = 3  # The model can miss one or two consecutive words that were spoken.


def align_text(
    samples: np.ndarray, texts: Sequence[str], notify: Callable[[str], None], device: str = "cpu"
) -> list[Word]:
    """Align the words `texts` to a whole recording at 16 kHz."""
    seconds = len(samples) / SAMPLE_RATE
    if not texts:
        return []
    if len(texts) > _MAX_WORDS_PER_SECOND * seconds + 1:
        raise InputError(f"its {len(texts)} words cannot be spoken in the audio's {seconds:.1f} s")
    intervals = detect_speech_intervals(samples)
    scores = score_letters(samples, device)
    words, match_ratio = _align_to_scores(scores, texts)
    if match_ratio < _MIN_MATCH_RATIO and not intervals:
        notify("no speech was detected in the audio, so its words were spread evenly over it")
        return distribute_words(texts, 0, seconds)
    decoded_texts = [text for text, _ in decode_greedy(scores)]
    if match_ratio < _MIN_MATCH_RATIO:
        if _is_english_prose(decoded_texts) and _is_english_prose(list(map(normalize_text, texts))):
            excerpt = " ".join(decoded_texts[:8])
            raise InputError(f"does not match the speech in the audio, which begins '{excerpt}'")
        notify("the English-only aligner matched few of its words, so word times are approximate")
        if len(words) < len(texts):
            return distribute_words(texts, intervals[0][0], intervals[-1][1])
    elif len(decoded_texts) > 2 * len(texts) + 10:
        notify(f"it has {len(texts)} words, and the audio has about {len(decoded_texts)}")
    if len(words) < len(texts):
        notify(f"{len(texts) - len(words)} of its words are not in the audio, and were dropped")
    return words


def _is_english_prose(words: list[str]) -> bool:
    stop_word_count = sum(word in ENGLISH_STOP_WORDS for word in words)
    return is_english(words) and stop_word_count > 0.2 * len(words) + 2


def align_phrases(
    samples: np.ndarray, phrases: Sequence[Phrase], device: str = "cpu"
) -> list[Word]:
    """Align the words within timed phrases. An unmatched phrase is divided by word length."""
    seconds = len(samples) / SAMPLE_RATE
    phrase_seconds = sum(end - start for texts, start, end in phrases if len(texts) > 1)
    if phrase_seconds > 10 * seconds + 60:
        raise InputError(
            f"its phrases overlap: they last {phrase_seconds:.0f} s, and the audio {seconds:.1f} s"
        )
    # If phrases cover little of the recording, it is cheaper to score each one separately.
    all_scores = score_letters(samples, device) if phrase_seconds > seconds / 4 else None
    words = []
    for texts, start, end in phrases:
        start_frame = max(int((start - _PHRASE_MARGIN_SECONDS) / FRAME_SECONDS), 0)
        end_frame = int((end + _PHRASE_MARGIN_SECONDS) / FRAME_SECONDS)
        aligned_words: list[Word] = []
        match_ratio = 0.0
        if len(texts) > 1:
            scores = (
                score_letters(samples[start_frame * HOP_SAMPLES : end_frame * HOP_SAMPLES], device)
                if all_scores is None
                else all_scores[start_frame:end_frame]
            )
            aligned_words, match_ratio = _align_to_scores(scores, texts, start_frame)
        if match_ratio < _MIN_MATCH_RATIO or len(aligned_words) < len(texts):
            words += distribute_words(texts, start, end)
            continue
        for word in aligned_words:
            clamped = word._replace(start=max(word.start, start), end=min(word.end, end))
            words.append(
                clamped if clamped.end - clamped.start > (word.end - word.start) / 2 else word
            )
    return words


def refine_word_times(
    samples: np.ndarray, words: Sequence[Word], device: str = "cpu"
) -> Sequence[Word]:
    """Realign `words`, or return them unchanged if the aligner is unavailable or does not match."""
    try:
        scores = score_letters(samples, device)
    except StorageError:
        return words
    aligned_words, match_ratio = _align_to_scores(scores, [word.text for word in words])
    return aligned_words if match_ratio >= _MIN_MATCH_RATIO else words


def _transliterate_word(text: str) -> str:
    """Spell a word in the letters a to z. A word with digits becomes "", the wildcard."""
    ascii_text = anyascii(text).lower()
    return "" if re.search(r"\d", ascii_text) else re.sub(r"[^a-z]", "", ascii_text)[:60]


def _align_to_scores(
    scores: np.ndarray, texts: Sequence[str], frame_offset: int = 0
) -> tuple[list[Word], float]:
    """Return the aligned words, and the fraction of all letters that greedy decoding confirms."""
    # Adjacent wildcards have no detectable boundary, so they are aligned as one group.
    groups: list[tuple[str, list[str]]] = []
    for spelling, run in itertools.groupby(texts, _transliterate_word):
        run_texts = list(run)
        groups += [(spelling, [text]) for text in run_texts] if spelling else [("", run_texts)]
    spans = align_words(scores, [spelling for spelling, _ in groups])
    entries = [
        (spelling, group, span, "".join(text for text, _ in decode_greedy(scores[slice(*span)])))
        for (spelling, group), span in zip(groups, spans, strict=True)
        if span
    ]
    letter_count = sum(len(spelling) for spelling, _ in groups)
    match_count = sum(_count_matches(spelling, decoded) for spelling, *_, decoded in entries)
    match_ratio = match_count / letter_count if letter_count else 1
    if match_ratio >= _MIN_MATCH_RATIO:
        runs = [list(run) for _, run in itertools.groupby(entries, lambda entry: bool(entry[3]))]
        entries = [
            entry for run in runs if run[0][3] or len(run) < _MIN_UNSPOKEN_WORDS for entry in run
        ]
    if not entries:
        return [], 0

    starts, ends = (frame_offset + np.array([span for *_, span, _ in entries]).T) * FRAME_SECONDS
    min_starts = frame_offset * FRAME_SECONDS + np.arange(len(starts)) * 1e-3
    starts = np.maximum(starts - _START_PADDING_SECONDS, min_starts)
    ends = np.minimum(ends + _END_PADDING_SECONDS, (frame_offset + len(scores)) * FRAME_SECONDS)
    ends[:-1] = np.where(starts[1:] - ends[:-1] < _MIN_PAUSE_SECONDS, starts[1:], ends[:-1])
    rows = zip(entries, starts.round(3).tolist(), ends.round(3).tolist(), strict=True)
    words = [word for (_, group, *_), *times in rows for word in distribute_words(group, *times)]
    return words, match_ratio


def _count_matches(expected: str, decoded: str) -> int:
    blocks = difflib.SequenceMatcher(None, expected, decoded[:200]).get_matching_blocks()
    return sum(block.size for block in blocks)
