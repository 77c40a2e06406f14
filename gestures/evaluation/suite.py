"""Runs a complete evaluation. The caller supplies the parallel map, so no Ray import is needed."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from gestures.common import storage
from gestures.common.errors import add_error_context
from gestures.corpus.dataset import Dataset, open_dataset
from gestures.corpus.splits import Span, choose_spans
from gestures.evaluation.controls import JITTER_DEGREES
from gestures.evaluation.metrics.aggregation import CONFIDENCE_LEVEL
from gestures.evaluation.metrics.emotion import EmotionClassifier
from gestures.evaluation.metrics.extractor import Extractor
from gestures.evaluation.metrics.official.beat import compute_euler_degrees
from gestures.evaluation.metrics.official.beat2 import Beat2Protocol
from gestures.evaluation.metrics.official.encoders import BeatEncoder
from gestures.evaluation.options import Options
from gestures.evaluation.report.summary import MIN_TAKE_COUNT, Report, build_report
from gestures.evaluation.scoring import (
    SEGMENT_SECONDS,
    FgdEncoder,
    Scorer,
    ScoringTask,
    deterministic_mode,
    read_span,
)
from gestures.evaluation.selection import (
    replace_speakers,
    resolve_selection,
    select_protocol,
    select_takes,
)
from gestures.evaluation.systems import open_systems
from gestures.models.features import compute_moments
from gestures.motion.joint_sets import select_joints

# An order-preserving `map` whose first argument is a label for the progress bar.
type Mapper = Callable[[str, Callable[[Any], Any], Sequence[Any]], Iterable[Any]]

_MAX_FPS = 30  # The project metrics use the lower of this and the recordings' frame rate.
_BEAT_ENCODER_SPEAKERS = "2,4,6,8"
_MAX_EMOTION_TAKES, _MAX_DIAGNOSTIC_TAKES = 2000, 8


def map_in_process(
    label: str, function: Callable[[Any], Any], items: Sequence[Any]
) -> Iterable[Any]:
    return map(function, items)


class Evaluation:
    """An evaluation of the runs and motion directories in `locations` on the dataset in `data`.

    The constructor performs every check that does not require scoring a take.
    """

    def __init__(
        self,
        locations: Sequence[storage.Location],
        data: storage.Location,
        options: Options | None = None,
    ):
        self.dataset = dataset = open_dataset(data)
        self.options = options = options or Options()
        self.notes: list[str] = []
        self.systems = open_systems(locations, dataset)
        self.selection = resolve_selection(self.systems, dataset, options)
        self.spans = choose_spans(dataset.usable_entries, self.selection)
        self.takes = select_takes(
            self.spans, self.selection, self.systems, dataset, options.split, self.notes.append
        )
        # With too few takes, the bootstrap resamples segments instead of whole takes.
        self._use_segments = len(self.takes) < MIN_TAKE_COUNT
        self.protocol, self.official_encoder = select_protocol(dataset, options)
        speakers = options.extractor_speakers
        if isinstance(self.official_encoder, BeatEncoder):
            speakers = speakers or _BEAT_ENCODER_SPEAKERS
        self.extractor_selection = (
            replace_speakers(self.selection, speakers) if speakers else self.selection
        )
        with add_error_context(f"--extractor-speakers {speakers}"):
            self._extractor_spans = choose_spans(dataset.usable_entries, self.extractor_selection)

    @property
    def needs_extractor(self) -> bool:
        """Whether `run` should be given an `Extractor` trained on `extractor_selection`."""
        return not self.official_encoder and any(s.split == "train" for s in self._extractor_spans)

    def run(self, extractor: Extractor | None = None, mapper: Mapper = map_in_process) -> Report:
        """Score every take. FGD needs either `extractor` or `options.fgd_checkpoint`."""
        encoder: FgdEncoder | None = self.official_encoder or extractor
        if isinstance(encoder, BeatEncoder):
            # As in the official code, the statistics include the test takes.
            take_moments = mapper(
                "statistics", partial(_compute_euler_moments, self.dataset), self._extractor_spans
            )
            encoder = encoder.replace_statistics(sum(take_moments, torch.zeros(1)))
        notes = list(self.notes)
        if not encoder:
            notes.append("FGD is omitted: it requires training takes or --fgd-checkpoint")
        fps = min(_MAX_FPS, read_span(self.dataset, self.takes[0]).motion.fps)
        scorer = Scorer(self.dataset, (), self.options, self.protocol, fps, encoder)
        classifier, classifier_takes = self._fit_classifier(scorer, mapper)
        if not classifier:
            notes.append("Emotion accuracy is omitted: it requires training takes of two emotions")
        elif leaked := classifier_takes & {span.take for span in self.takes}:
            notes.append(
                f"The emotion classifier was fitted to {len(leaked)} of these takes, which "
                "inflates its accuracy"
            )
        scorer = replace(scorer, systems=self.systems, classifier=classifier)
        scores = list(mapper("scoring", scorer.score_take, self._make_tasks()))

        seconds = sum(take.seconds for take in scores)
        if (excluded := sum(span.seconds for span in self.takes) - seconds) > 0.1 * len(scores):
            notes.append(f"Some files end early, so every row excludes {excluded:.1f} s in total")
        with deterministic_mode():
            return build_report(
                scorer,
                scores,
                self._describe_protocol(scorer, seconds, len(classifier_takes)),
                notes,
            )

    def _fit_classifier(
        self, scorer: Scorer, mapper: Mapper
    ) -> tuple[EmotionClassifier | None, set[str]]:
        """Return the emotion classifier, and the IDs of the takes that it was fitted to."""
        labeled_ids = {entry.id for entry in self.dataset.usable_entries if entry.has_emotions}
        spans = [span for span in self.spans if span.split == "train" and span.take in labeled_ids]
        if len(spans) < 2:
            return None, set()
        spans = spans[:: math.ceil(len(spans) / _MAX_EMOTION_TAKES)]
        results = zip(spans, mapper("emotions", scorer.make_emotion_example, spans), strict=True)
        examples = {span.take: example for span, example in results if example}
        if len({emotion for _, emotion in examples.values()}) < 2:
            return None, set()
        return EmotionClassifier.fit([*examples.values()]), set(examples)

    def _make_tasks(self) -> list[ScoringTask]:
        takes, diagnostics_stride = self.takes, math.ceil(len(self.takes) / _MAX_DIAGNOSTIC_TAKES)
        # A single take uses the audio of another take in any split, if there is one.
        mismatched_spans: list[Span | None] = (
            [*takes[1:], takes[0]]
            if len(takes) > 1
            else [next((span for span in self.spans if span.take != takes[0].take), None)]
        )
        return [
            ScoringTask(
                span,
                index,
                mismatched_spans[index],
                self._use_segments,
                include_diagnostics=index % diagnostics_stride == 0,
            )
            for index, span in enumerate(takes)
        ]

    def _describe_protocol(
        self, scorer: Scorer, seconds: float, emotion_take_count: int
    ) -> dict[str, Any]:
        """Return the `protocol` section of report.json."""
        options, protocol, skeleton = self.options, self.protocol, self.dataset.skeleton
        body_model = protocol.body_model if isinstance(protocol, Beat2Protocol) else None
        return {
            "data": str(self.dataset.root),
            "split": options.split,
            "percentages": self.selection.split,
            "speakers": sorted({span.speaker for span in self.takes}),
            "take_count": len(self.takes),
            "seconds": round(seconds, 2),
            "takes": [[span.take, span.start, span.end] for span in self.takes],
            "seed": options.seed,
            "fps": scorer.fps,
            "joints": [skeleton.names[joint] for joint in select_joints(skeleton, "upper")],
            "jitter_degrees": JITTER_DEGREES,
            "official": {
                "name": protocol.title,
                "caveat": protocol.caveat,
                "fps": protocol.fps,
                "joints": [skeleton.names[joint] for joint in protocol.joints],
                "lower_body": options.lower_body,
                "smplx_model_sha256": body_model and body_model.sha256,
            },
            "extractor": scorer.encoder and self._describe_encoder(scorer.encoder),
            "emotion_classifier": {
                "features": (
                    "the extractor's features" if self.official_encoder else "joint rotations"
                ),
                "training_takes": emotion_take_count,
            },
            "bootstrap": {
                "confidence": CONFIDENCE_LEVEL,
                "resamples": options.resamples,
                "unit": f"segments of about {SEGMENT_SECONDS} s" if self._use_segments else "takes",
            },
            "versions": {name: version(name) for name in ("gestures", "torch", "librosa")},
        }

    def _describe_encoder(self, encoder: FgdEncoder) -> dict[str, Any]:
        is_extractor = isinstance(encoder, Extractor)
        speakers = sorted({span.speaker for span in self._extractor_spans})
        return {
            "name": "an autoencoder trained on the dataset"
            if is_extractor
            else "the user's checkpoint",
            "sha256": encoder.sha256,
            "speakers": speakers if is_extractor or isinstance(encoder, BeatEncoder) else None,
        }


@deterministic_mode()
def _compute_euler_moments(dataset: Dataset, span: Span) -> Tensor:
    motion = read_span(dataset, span).motion
    return compute_moments(compute_euler_degrees(motion).flatten(1)) / motion.fps
