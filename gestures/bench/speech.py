"""Benchmark recordings with uncached words, whose text encoding costs as much as real speech."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gestures.bench.plan import SHORT_SECONDS, BenchmarkPlan, get_repeat_count

_WORDS_PER_MINUTE = 185
# With these values, a minute has about 110 distinct words and 340 BERT tokens. Sampled minutes of
# BEAT have 98 to 108 distinct words and 303 to 334 tokens.
_ZIPF_EXPONENT, _ZIPF_WORDS = 1.12, 20_000
_POSSESSIVE_PROBABILITY = 0.05
_BASE_AUDIO_SECONDS = 60


@dataclass(frozen=True)
class SpeechFiles:
    audio: Path
    transcript: Path


def list_recordings(plan: BenchmarkPlan, duration: int, series: str = "files") -> list[SpeechFiles]:
    """List the recordings of `duration` seconds. A `duration` of 0 selects the warm-up set.

    No word occurs in two recordings, even across series, so no embedding is served from a cache.
    """
    stems = (
        plan.work_directory / "speech" / f"{series}-{duration}-{index}"
        for index in range(get_repeat_count(duration))
    )
    return [SpeechFiles(stem.with_suffix(".wav"), stem.with_suffix(".TextGrid")) for stem in stems]


def write_recordings(plan: BenchmarkPlan, durations_by_series: dict[str, list[int]]) -> None:
    """Write the recordings of each series for its durations, plus its warm-up set."""
    from gestures.corpus import synthetic
    from gestures.speech.acoustics import SAMPLE_RATE
    from gestures.speech.transcripts.timed_words import Word

    rng = np.random.default_rng()
    sentences = synthetic.sample_sentences(rng, _BASE_AUDIO_SECONDS // 3, held_out=True)
    base_audio, unused_words = (
        synthetic.synthesize_speech(sentences, "neutral", rng).audio,
        _iterate_vocabulary(rng),
    )
    requested = {
        (duration, series)
        for series, durations in durations_by_series.items()
        for duration in (0, *durations)
    }
    # Sort so that the shortest recordings get the most frequent words.
    for duration, series in sorted(requested):
        for recording in list_recordings(plan, duration, series):
            seconds = duration or SHORT_SECONDS
            word_count = round(seconds * _WORDS_PER_MINUTE / 60)
            weights = np.arange(1, _ZIPF_WORDS + 1) ** -_ZIPF_EXPONENT
            ranks = rng.choice(_ZIPF_WORDS, word_count, p=weights / weights.sum()).tolist()
            text_by_rank = dict(zip(sorted(set(ranks)), unused_words, strict=False))
            words = [
                Word(
                    text_by_rank[rank],
                    index * seconds / word_count,
                    (index + 0.85) * seconds / word_count,
                )
                for index, rank in enumerate(ranks)
            ]
            audio = np.resize(
                np.roll(base_audio, rng.integers(len(base_audio))), seconds * SAMPLE_RATE
            )
            synthetic.write_speech(recording.audio.with_suffix(""), audio, words)


def _iterate_vocabulary(rng: np.random.Generator) -> Iterator[str]:
    """Yield English words in the order of BERT's vocabulary, which is most frequent first."""
    from gestures.speech.text_encoder.word_embeddings import BERT

    token_ids = json.loads((BERT.get_directory() / "tokenizer.json").read_bytes())["model"]["vocab"]
    words = [
        token
        for token in sorted(token_ids, key=token_ids.get)
        if len(token) > 1 and token.isascii() and token.isalpha()
    ]
    # Used after the single words are exhausted.
    compounds = map("-".join, itertools.permutations(words, 2))
    for word in itertools.chain(words, compounds):
        yield word + "'s" * (rng.random() < _POSSESSIVE_PROBABILITY)
