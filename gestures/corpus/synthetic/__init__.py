"""A synthetic corpus whose motion follows known rules, for the demo, the gates and the tests."""

import io
import json
import wave
from dataclasses import dataclass
from functools import cache
from importlib import resources

import numpy as np
import torch
from scipy import ndimage, signal

from gestures.common import storage
from gestures.corpus.sources import plain
from gestures.corpus.synthetic.rules import (
    DEFAULT_RULES,
    GRAMMAR,
    RELAXED_POSE,
    UPPER_BODY_JOINTS,
    Rules,
    get_pose_angles,
)
from gestures.corpus.tables import encode_csv
from gestures.corpus.take import EMOTIONS, Label, Take
from gestures.motion import rotations
from gestures.motion.clip import Motion, count_frames
from gestures.motion.formats.files import write_motion
from gestures.motion.formats.smplx import SKELETON
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.audio.waveform import decode_audio
from gestures.speech.transcripts.timed_words import Word, encode_textgrid

FPS = 30

RAMP_SECONDS = 0.3  # The fade time of a keyword's pose, before and after the word.

_KEYWORD_WEIGHT = 3  # The sampling weight of a keyword. Other words have weight 1.
_HOLDOUT_MODULUS = 8
_LOUD_PROBABILITY, _LOUD_GAIN = 0.25, 3.0


@dataclass(frozen=True, eq=False)
class Utterance:
    audio: np.ndarray
    words: list[Word]
    stroke_times: list[float]  # The time of each loud word's peak, in seconds.


@cache
def _load_word_bank() -> dict[str, np.ndarray]:
    bank_directory = resources.files(__name__) / "word_bank"
    waveform = decode_audio((bank_directory / "words.flac").read_bytes()).samples
    return {
        word: waveform[start:end]
        for word, (start, end) in json.loads((bank_directory / "words.json").read_text()).items()
    }


def sample_sentences(
    rng: np.random.Generator,
    sentence_count: int,
    rules: Rules = DEFAULT_RULES,
    held_out: bool = False,
) -> list[list[str]]:
    """Sample sentences from `GRAMMAR`, either all held out or all for training.

    A sentence's hash decides whether it is held out, so the two sets never overlap.
    """

    def sample_word(words: list[str]) -> str:
        weights = np.array([_KEYWORD_WEIGHT if word in rules.keywords else 1 for word in words])
        return str(rng.choice(words, p=weights / weights.sum()))

    sentences: list[list[str]] = []
    while len(sentences) < sentence_count:
        sentence = [
            sample_word(words.split())
            for probability, words in GRAMMAR
            if rng.random() < probability
        ]
        if (int(storage.compute_fingerprint(sentence), 16) % _HOLDOUT_MODULUS == 0) == held_out:
            sentences.append(sentence)
    return sentences


def synthesize_speech(
    sentences: list[list[str]], emotion: str, rng: np.random.Generator, rules: Rules = DEFAULT_RULES
) -> Utterance:
    style = rules.emotion_styles[emotion]
    speed = style.speed * rng.uniform(0.97, 1.03)
    waveforms, words, stroke_times = [np.zeros(SAMPLE_RATE // 2)], [], []
    for sentence in sentences:
        for position, text in enumerate(sentence, start=1):
            waveform = signal.resample(
                _load_word_bank()[text], round(len(_load_word_bank()[text]) / speed)
            )
            tilt = abs(style.brightness)
            waveform = signal.lfilter(
                *(([1, -tilt], [1]) if style.brightness > 0 else ([1], [1, -tilt])), waveform
            )
            power = ndimage.uniform_filter1d(waveform**2, SAMPLE_RATE // 20)
            start = sum(map(len, waveforms)) / SAMPLE_RATE
            gain = 0.04 * rng.uniform(0.85, 1.15) / np.sqrt(power.max())
            if rng.random() < _LOUD_PROBABILITY:
                gain *= _LOUD_GAIN
                stroke_times.append(start + int(power.argmax()) / SAMPLE_RATE)
            words.append(Word(text, start, start + len(waveform) / SAMPLE_RATE))
            pause = rng.uniform(0.4, 1.8) if position == len(sentence) else rng.uniform(0.02, 0.12)
            waveforms += [gain * waveform, np.zeros(round(pause * SAMPLE_RATE))]
    audio = np.concatenate(waveforms)
    audio += rng.normal(0, 10 ** rng.uniform(-4.5, -3.2), len(audio))
    return Utterance(audio.astype(np.float32), words, stroke_times)


def compute_word_envelope(
    words: list[Word], times: np.ndarray, ramp_seconds: float = RAMP_SECONDS
) -> np.ndarray:
    """Return (times,) weights: 1 during `words`, fading to 0 over `ramp_seconds` on each side."""
    distance = np.min(
        [np.maximum(word.start - times, times - word.end) for word in words]
        or [times + ramp_seconds],
        0,
    )
    return np.cos(np.pi / 2 * (distance / ramp_seconds).clip(0, 1)) ** 2


def compute_stroke_envelopes(stroke_times: list[float], times: np.ndarray) -> np.ndarray:
    """Return (strokes, times) weights in [0, 1]: a Gaussian around each of `stroke_times`."""
    return np.exp(-0.5 * ((times - np.array(stroke_times)[:, None]) / 0.11) ** 2)


def synthesize_motion(
    utterance: Utterance,
    speaker: str,
    emotion: str,
    rng: np.random.Generator,
    rules: Rules = DEFAULT_RULES,
) -> Motion:
    times = np.arange(count_frames(len(utterance.audio) / SAMPLE_RATE, FPS)) / FPS
    static_poses = (RELAXED_POSE, rules.postures[speaker], rules.emotion_styles[emotion].pose)
    weighted_poses = [(np.ones_like(times), pose) for pose in static_poses]
    weighted_poses += [
        (
            compute_word_envelope(
                [word for word in utterance.words if word.text == keyword], times
            ),
            pose,
        )
        for keyword, pose in rules.keywords.items()
    ]
    strengths = rng.uniform(0.85, 1.15, len(utterance.stroke_times))
    weighted_poses.append(
        (strengths @ compute_stroke_envelopes(utterance.stroke_times, times), rules.stroke)
    )
    angles = np.sum(
        [weight[:, None, None] * get_pose_angles(pose) for weight, pose in weighted_poses], 0
    )
    # Add low-frequency noise to the upper body, only during speech.
    noise = rng.normal(size=(len(times), len(UPPER_BODY_JOINTS), 3))
    sway = ndimage.gaussian_filter1d(noise, 0.5 * FPS, axis=0)
    speech_envelope = compute_word_envelope(utterance.words, times, 0.8)[:, None, None]
    angles[:, SKELETON.get_joint_indices(UPPER_BODY_JOINTS)] += (
        1.5 * sway / sway.std() * speech_envelope
    )
    local_rotations = rotations.from_expmap(torch.from_numpy(np.radians(angles)).float())
    return Motion(
        SKELETON, local_rotations, torch.tensor([0, 0.95, 0]).repeat(len(times), 1, 1), FPS
    )


def make_take(
    speaker: str,
    emotion: str,
    sentence_count: int,
    rng: np.random.Generator,
    rules: Rules = DEFAULT_RULES,
    held_out: bool = False,
) -> Take:
    utterance = synthesize_speech(
        sample_sentences(rng, sentence_count, rules, held_out), emotion, rng, rules
    )
    semantics = [
        Label(0.7 if word.text in rules.keywords else 0.1, word.start, word.end)
        for word in utterance.words
    ]
    emotions = [Label(EMOTIONS.index(emotion), 0, len(utterance.audio) / SAMPLE_RATE)]
    motion = synthesize_motion(utterance, speaker, emotion, rng, rules)
    return Take(utterance.audio, motion, utterance.words, emotions, semantics)


def write_speech(stem: storage.Location, audio: np.ndarray, words: list[Word]) -> None:
    """Write `stem`.wav and `stem`.TextGrid."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, len(audio), "NONE", ""))
        file.writeframes((audio.clip(-1, 1) * 32767).astype("<i2").tobytes())
    storage.write_bytes(f"{stem}.wav", buffer.getvalue())
    storage.write_bytes(f"{stem}.TextGrid", encode_textgrid(words, len(audio) / SAMPLE_RATE))


def write_take(stem: storage.Location, take: Take) -> None:
    """Write `take` in the plain source layout, as `stem`.wav, `stem`.bvh and related files."""
    write_speech(stem, take.audio, take.words)
    write_motion(take.motion, f"{stem}.bvh")
    for label_kind, labels in (("emotion", take.emotions), ("semantic", take.semantics)):
        rows = [
            [label_kind, label.start, label.end, label.end - label.start, label.value]
            for label in labels
        ]
        if rows:
            storage.write_bytes(f"{stem}.{label_kind}.csv", encode_csv(rows))


def write_corpus(
    location: storage.Location,
    repeat_count: int = 4,
    sentence_count: int = 6,
    seed: int = 0,
    rules: Rules = DEFAULT_RULES,
) -> None:
    """Write `repeat_count` training takes per (speaker, emotion), 3 val takes and 3 test takes."""
    root = storage.resolve_path(location)
    pairs = [(speaker, emotion) for speaker in rules.postures for emotion in rules.emotion_styles]
    take_specs = [("train", *pair) for _ in range(repeat_count) for pair in pairs]
    take_specs += [("val", *pair) for pair in pairs[::4]] + [
        ("test", *pair) for pair in pairs[2:7:2]
    ]
    rows = [["id", "type"]]
    for take_index, (split, speaker, emotion) in enumerate(take_specs):
        take_id = f"{speaker}/{emotion}_{take_index:03}"
        rng = np.random.default_rng([seed, take_index])
        take = make_take(speaker, emotion, sentence_count, rng, rules, held_out=split != "train")
        write_take(root / take_id, take)
        rows.append([take_id, split])
    storage.write_bytes(root / plain.SPLIT_FILE, encode_csv(rows))
