"""The motion sources that the gates score: a model, or a control with a known expected result."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from gestures.corpus import synthetic
from gestures.corpus.synthetic.rules import Rules
from gestures.corpus.take import EMOTIONS
from gestures.evaluation.gates.prompts import Prompt
from gestures.inference.model import Model
from gestures.motion import rotations
from gestures.motion.clip import Motion, count_frames
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.audio.waveform import Audio

_JITTER_RADIANS = np.radians(2)


@dataclass(frozen=True)
class MotionSource:
    generate_motion: Callable[[Prompt], Motion]  # Unsmoothed, at the source's native frame rate.
    chunk_frames: int = 15  # The default is arbitrary, because controls have no chunks.
    predict_emotions: Callable[[Prompt], list[str]] | None = None  # From audio, one per chunk.


def make_model_source(model: Model) -> MotionSource:
    generator = model.generator
    # A generator opts into the "emotion from audio" gate with these two optional attributes.
    classify_audio = getattr(generator, "predict_emotion", None)
    has_audio_encoder = getattr(generator, "audio_encoder", None) is not None

    def generate_motion(prompt: Prompt) -> Motion:
        audio = Audio(prompt.speech.audio, SAMPLE_RATE)
        return model.generate(audio, prompt.speech.words, speaker=prompt.speaker, smooth=False)

    @torch.no_grad()
    def predict_emotions(prompt: Prompt) -> list[str]:
        assert classify_audio
        chunk_count = int(prompt.seconds * model.fps) // generator.timing.chunk
        window = generator.get_window(chunk_count)
        speech = {
            name: track.compute_rows(prompt.speech.audio, window.get_track_rows(0, track.rate))[
                None
            ]
            for name, track in generator.features.tracks.items()
        } | {"first": torch.zeros(1, dtype=torch.long)}
        speech = {name: values.to(generator.device) for name, values in speech.items()}
        predictions = classify_audio(generator.standardize(speech, None), chunk_count)
        return [EMOTIONS[index] for index in predictions[0]]

    return MotionSource(
        generate_motion,
        generator.timing.chunk,
        predict_emotions if classify_audio and has_audio_encoder else None,
    )


def make_control_sources(rules: Rules) -> dict[str, MotionSource]:
    """Return the controls by name. Only "rules", the ground truth, should pass the gates."""
    speaker, emotion = next(iter(rules.postures)), next(iter(rules.emotion_styles))
    recording = synthetic.make_take(speaker, emotion, 6, np.random.default_rng(0), rules).motion

    def generate_ground_truth(prompt: Prompt) -> Motion:
        rng = np.random.default_rng(len(prompt.speech.audio))
        return synthetic.synthesize_motion(
            prompt.speech, prompt.speaker, prompt.emotion, rng, rules
        )

    def generate_replay(prompt: Prompt, loop_frames: int = len(recording)) -> Motion:
        indices = torch.arange(count_frames(prompt.seconds, recording.fps)) % loop_frames
        return replace(
            recording,
            rotations=recording.rotations[indices],
            translations=recording.translations[indices],
        )

    generate_static = partial(generate_replay, loop_frames=1)

    def generate_jitter(prompt: Prompt) -> Motion:
        static = generate_static(prompt)
        rng = np.random.default_rng(len(prompt.speech.audio))
        noise = torch.from_numpy(rng.normal(0, _JITTER_RADIANS, (*static.rotations.shape[:2], 3)))
        noisy = rotations.multiply(static.rotations, rotations.from_expmap(noise.float()))
        return replace(static, rotations=noisy)

    return {
        "rules": MotionSource(generate_ground_truth),
        "frozen": MotionSource(generate_static),
        "jitter": MotionSource(generate_jitter),
        "replay": MotionSource(generate_replay),
    }
