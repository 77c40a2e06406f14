"""The SemGest paper's gesture emotion classifier, which predicts one emotion per motion clip."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from gestures.common.errors import InputError
from gestures.corpus.take import EMOTIONS, Label
from gestures.motion import rotations
from gestures.motion.clip import Motion
from gestures.motion.joint_sets import select_joints

_ROTATION_FEATURE_FPS = 15


def compute_rotation_features(motion: Motion) -> Tensor:
    """(frames, 9 × joints) upper-body rotation matrices, used without an official FGD encoder."""
    upper_body = motion.resample(_ROTATION_FEATURE_FPS).rotations[
        :, select_joints(motion.skeleton, "upper")
    ]
    return rotations.to_matrix(upper_body).flatten(1)


def pool_features(windows: Tensor) -> np.ndarray:
    """(windows, features) -> (2 × features,): the mean and standard deviation over time."""
    return torch.cat([windows.mean(0), windows.std(0, correction=0)]).double().numpy()


def find_dominant_emotion(labels: Iterable[Label]) -> int | None:
    """Return the emotion with the longest total duration, or None if `labels` is empty."""
    durations: Counter[int] = Counter()
    for label in labels:
        durations.update({int(label.value): label.end - label.start})
    return durations.most_common(1)[0][0] if durations else None


def compute_confusion_matrix(targets: Sequence[int], predictions: Sequence[int]) -> list[list[int]]:
    """Count clips by target emotion (rows) and predicted emotion, in `EMOTIONS` order."""
    counts, classes = Counter(zip(targets, predictions, strict=True)), range(len(EMOTIONS))
    return [[counts[row, column] for column in classes] for row in classes]


@dataclass(frozen=True, eq=False)
class EmotionClassifier:
    """Logistic regression on a clip's pooled features. Emotions are indices into `EMOTIONS`."""

    classes: np.ndarray  # (classes,)
    weights: np.ndarray  # (classes, 2 × features)
    bias: np.ndarray  # (classes,)

    @classmethod
    def fit(cls, examples: Sequence[tuple[np.ndarray, int]]) -> Self:
        """Fit to (pooled features, emotion) pairs."""
        from sklearn.linear_model import LogisticRegression  # Slow to import.

        labels = [label for _, label in examples]
        if (class_count := len(set(labels))) < 2:
            raise InputError(
                f"the emotion classifier needs clips of at least two emotions, got {class_count}"
            )
        features = np.stack([pooled for pooled, _ in examples])
        # All features use one scale. With per-feature scales, a feature that is nearly constant
        # in the recordings would dominate the prediction for generated motion.
        mean, scale = features.mean(0), max(np.sqrt(features.var(0).mean()), 1e-9)
        regression = LogisticRegression(max_iter=2000).fit((features - mean) / scale, labels)
        weights, bias = regression.coef_ / scale, regression.intercept_
        if len(weights) == 1:  # For two classes, scikit-learn stores only the second one's logit.
            weights, bias = np.concatenate([-weights, weights]), np.concatenate([-bias, bias])
        return cls(regression.classes_, weights, bias - weights @ mean)

    def predict(self, features: np.ndarray) -> int:
        return int(self.classes[(self.weights @ features + self.bias).argmax()])
