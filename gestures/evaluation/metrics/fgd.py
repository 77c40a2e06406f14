"""The Fréchet gesture distance (FGD) between generated and real motion for the same speech."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from upath import UPath

from gestures.common.errors import InputError
from gestures.corpus.dataset import read_shard, slice_take
from gestures.corpus.splits import Span
from gestures.corpus.take import Take
from gestures.evaluation.metrics.extractor import Extractor
from gestures.inference.model import Model
from gestures.models.features import find_vocabulary_rows, hash_word
from gestures.models.generator import Generator, Tensors
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.audio.waveform import Audio

_MAX_SPAN_COUNT, _MAX_SPAN_SECONDS = 64, 60


def compute_frechet_distance(first: Tensor, second: Tensor) -> float:
    """Return the distance between Gaussians fitted to two (samples, features) tensors."""
    if not (first.isfinite().all() and second.isfinite().all()):
        return math.nan
    return compute_frechet_from_totals(
        compute_feature_totals(first), compute_feature_totals(second)
    )


def compute_feature_totals(features: Tensor) -> Tensor:
    """(samples, width) -> ((width + 1)²,) additive statistics: count, sums and cross products."""
    augmented = torch.nn.functional.pad(features.double(), (1, 0), value=1)
    return (augmented.T @ augmented).flatten()


def compute_frechet_from_totals(first: Tensor, second: Tensor, ridge: float = 0) -> float:
    """`ridge` is added to both covariances' diagonals inside the matrix square root only."""
    if min(first[0], second[0]) < 2:
        return math.nan
    (first_mean, first_cov), (second_mean, second_cov) = map(_fit_gaussian, (first, second))
    regularizer = ridge * torch.eye(len(first_mean), dtype=torch.float64)
    # Compute trace(sqrt(A @ B)) from a symmetric matrix with the same eigenvalues as A @ B.
    eigenvalues, eigenvectors = torch.linalg.eigh(first_cov + regularizer)
    factor = eigenvectors * eigenvalues.clamp_min(0).sqrt()
    cross_term = (
        torch.linalg.eigvalsh(factor.T @ (second_cov + regularizer) @ factor)
        .clamp_min(0)
        .sqrt()
        .sum()
    )
    mean_term = (first_mean - second_mean).square().sum()
    return float(mean_term + first_cov.trace() + second_cov.trace() - 2 * cross_term)


def _fit_gaussian(totals: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and covariance, given the result of `compute_feature_totals`."""
    sums = totals.reshape(math.isqrt(len(totals)), -1)
    count, mean = sums[0, 0], sums[0, 1:] / sums[0, 0]
    return mean, (sums[1:, 1:] - count * mean.outer(mean)) / (count - 1)


@dataclass(frozen=True)
class _CachedTextEncoder:
    """Looks up the dataset's cached word embeddings, so that no text model is loaded."""

    vocabulary: Tensors

    def embed(self, words: Sequence[str]) -> Tensor:
        keys = torch.tensor([hash_word(word) for word in words])
        return self.vocabulary["vectors"][find_vocabulary_rows(self.vocabulary, keys)]


class FgdScorer:
    """Scores any generator on the same validation speech, with the same extractor and seed."""

    def __init__(self, extractor: Extractor, root: UPath, spans: Sequence[Span]):
        self.extractor, self.root = extractor, root
        validation_spans = [span for span in spans if span.split == "val"]
        self.spans = validation_spans[:: math.ceil(len(validation_spans) / _MAX_SPAN_COUNT)]
        self.real_features = torch.cat(
            [extractor.embed(self._read_span(span).motion) for span in self.spans]
        )
        if len(self.real_features) < 2:
            raise InputError(
                f"{root}: the validation takes are too short to rank trials by FGD: they give "
                f"{len(self.real_features)} windows, and at least 2 are required"
            )

    def _read_span(self, span: Span) -> Take:
        take = read_shard(self.root / span.shard, self.extractor.dataset_metadata.skeleton)
        return slice_take(take, span.start, min(span.end, span.start + _MAX_SPAN_SECONDS))

    def generate_features(
        self, generator: Generator, vocabulary: Tensors, span_slice: slice
    ) -> list[Tensor]:
        """Generate motion for `spans[span_slice]`, and return (windows, latent) per span."""
        text_encoder = _CachedTextEncoder(vocabulary) if "vectors" in vocabulary else None
        model, features = Model(generator, text_encoder), []
        for span in self.spans[span_slice]:
            take = self._read_span(span)
            speaker = span.speaker if span.speaker in model.speakers else None
            motion = model.generate(Audio(take.audio, SAMPLE_RATE), take.words, speaker=speaker)
            features.append(self.extractor.embed(motion))
        return features

    def compute_distance(self, features: list[Tensor]) -> float:
        return compute_frechet_distance(self.real_features, torch.cat(features))
