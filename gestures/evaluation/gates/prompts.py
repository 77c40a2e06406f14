"""The held-out synthetic speech that the gates use as input."""

from dataclasses import dataclass, replace

import numpy as np

from gestures.corpus import synthetic
from gestures.corpus.synthetic import RAMP_SECONDS, Utterance
from gestures.corpus.synthetic.rules import WORDS, Rules
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.transcripts.timed_words import Word

_SENTENCE_COUNT = 6
_KEYWORD_PROBABILITY = 0.3


@dataclass(frozen=True, eq=False)
class Prompt:
    """A model receives the audio, words and speaker. Only controls read the strokes and emotion."""

    speech: Utterance
    speaker: str
    emotion: str

    @property
    def seconds(self) -> float:
        return len(self.speech.audio) / SAMPLE_RATE


def make_held_out_prompts(rules: Rules, rounds: int, rng: np.random.Generator) -> list[Prompt]:
    """Return `rounds` prompts for each combination of speaker and emotion."""

    def make_prompt(speaker: str, emotion: str) -> Prompt:
        sentences = synthetic.sample_sentences(rng, _SENTENCE_COUNT, rules, held_out=True)
        return Prompt(synthetic.synthesize_speech(sentences, emotion, rng, rules), speaker, emotion)

    return [
        make_prompt(speaker, emotion)
        for speaker in [*rules.postures] * rounds
        for emotion in rules.emotion_styles
    ]


def swap_keywords(prompt: Prompt, rules: Rules, rng: np.random.Generator) -> Prompt:
    """Keep the audio, and put keywords in the transcript only where none is spoken.

    A model that detects keywords from the audio then fails both keyword gates.
    """
    non_keywords = [word for word in WORDS if word not in rules.keywords]
    words: list[Word] = []
    earliest_keyword_start = 0.0  # Keywords are spaced so that their poses do not overlap.
    for word in prompt.speech.words:
        if word.text in rules.keywords:
            word = word._replace(text=str(rng.choice(non_keywords)))
        elif word.start >= earliest_keyword_start and rng.random() < _KEYWORD_PROBABILITY:
            word = word._replace(text=str(rng.choice(list(rules.keywords))))
            earliest_keyword_start = word.end + RAMP_SECONDS
        words.append(word)
    return replace(prompt, speech=replace(prompt.speech, words=words))


def swap_audio_halves(prompt: Prompt) -> Prompt:
    """Keep the transcript, and swap the first and second halves of the audio."""
    speech, shift = prompt.speech, len(prompt.speech.audio) // 2
    strokes = [(time + shift / SAMPLE_RATE) % prompt.seconds for time in speech.stroke_times]
    return replace(prompt, speech=Utterance(np.roll(speech.audio, shift), speech.words, strokes))


def loop_prompt(prompt: Prompt, period_seconds: int, loop_count: int) -> Prompt:
    """Repeat the first `period_seconds` of `prompt` `loop_count` times."""
    speech, shifts = prompt.speech, range(0, period_seconds * loop_count, period_seconds)
    words = [word for word in speech.words if word.end < period_seconds]
    audio = speech.audio[: period_seconds * SAMPLE_RATE].copy()
    audio[round(words[-1].end * SAMPLE_RATE) :] = 0
    repeated = Utterance(
        np.tile(audio, loop_count),
        [Word(text, start + shift, end + shift) for shift in shifts for text, start, end in words],
        [time + shift for shift in shifts for time in speech.stroke_times if time < words[-1].end],
    )
    return replace(prompt, speech=repeated)


def append_silence(prompt: Prompt, seconds: int, noise_std: float) -> Prompt:
    """Replace the audio after the last word with `seconds` of Gaussian noise of `noise_std`."""
    speech = prompt.speech
    noise = np.random.default_rng(0).normal(0, noise_std, seconds * SAMPLE_RATE).astype(np.float32)
    audio = np.concatenate([speech.audio[: round(speech.words[-1].end * SAMPLE_RATE)], noise])
    return replace(prompt, speech=replace(speech, audio=audio))
