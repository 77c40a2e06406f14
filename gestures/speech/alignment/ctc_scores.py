"""Per-frame letter scores from a CTC acoustic model such as wav2vec 2.0."""

import json
import string
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gestures.common.errors import StorageError
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.pretrained import ALIGNER, load_speech_model

ALPHABET = string.ascii_lowercase
BLANK, SPACE = len(ALPHABET), len(ALPHABET) + 1  # The score columns after the letters.
HOP_SAMPLES = 320
FRAME_SECONDS = HOP_SAMPLES / SAMPLE_RATE

# The cost of attention is quadratic in the window length, and a frame needs little context.
_WINDOW_FRAMES, _CONTEXT_FRAMES = 600, 50
_RECEPTIVE_FIELD_SAMPLES = 400
_MIN_SCORE = -10.0  # Prevents a single frame from dominating the score of a path.


def score_letters(samples: np.ndarray, device: str) -> np.ndarray:
    """16 kHz audio -> (frames, 28) logits, relative to each frame's maximum."""
    model, columns = _load_model(ALIGNER.get_directory(), device)
    frame_count = len(samples) // HOP_SAMPLES
    scores = np.empty((frame_count, len(columns)), np.float32)
    for start in range(0, frame_count, _WINDOW_FRAMES):
        input_start, end = max(start - _CONTEXT_FRAMES, 0), min(start + _WINDOW_FRAMES, frame_count)
        window = torch.tensor(
            samples[input_start * HOP_SAMPLES : (end + _CONTEXT_FRAMES) * HOP_SAMPLES]
        )
        window = (window - window.mean()) / (window.var() + 1e-7).sqrt()
        window = torch.nn.functional.pad(window, (0, _RECEPTIVE_FIELD_SAMPLES))
        with torch.inference_mode():
            logits = model(window[None].to(model.device)).logits[0]
        scores[start:end] = logits[start - input_start : end - input_start, columns].cpu().numpy()
    scores -= scores.max(1, keepdims=True)
    return scores.clip(_MIN_SCORE, out=scores)


def load_aligner(device: str) -> torch.nn.Module:
    """Return the cached model that `score_letters` runs on `device`."""
    return _load_model(ALIGNER.get_directory(), device)[0]


@cache
def _load_model(directory: Path, device: str) -> tuple[Any, list[int]]:
    """Return the model, and its logit indices for `ALPHABET`, `BLANK` and `SPACE`."""
    model = load_speech_model("AutoModelForCTC", directory, device)
    vocabulary = json.loads((directory / "vocab.json").read_bytes())
    columns = {symbol.lower(): column for symbol, column in vocabulary.items()}
    if not {*ALPHABET, "|"} <= set(columns) or model.config.inputs_to_logits_ratio != HOP_SAMPLES:
        raise StorageError(f"{directory}: an aligner must score the letters a to z at 50 Hz")
    letter_columns = [columns[letter] for letter in ALPHABET]
    return model, [*letter_columns, model.config.pad_token_id, columns["|"]]
