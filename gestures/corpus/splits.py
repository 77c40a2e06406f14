"""Assignment of time spans of takes to the training, validation and test splits."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import NonNegativeInt, field_validator

from gestures.common import storage
from gestures.common.settings import Settings
from gestures.corpus.dataset import ManifestEntry
from gestures.corpus.speakers import match_speaker
from gestures.corpus.take import Split

_VALIDATION_FRACTION = 0.05
_MIN_TAKES_FOR_WHOLE_TAKE_HOLDOUT = 10


class Selection(Settings):
    """The subset of a dataset that a run uses."""

    speakers: tuple[str | int, ...] = ()  # Empty selects all speakers.
    # Percentages for train, validation and test, which override the dataset's own split.
    split: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None

    @field_validator("speakers", mode="before")
    @classmethod
    def _parse_speakers(cls, value: object) -> object:
        """Accept a comma-separated string, and keep names such as 007 or 1.10 as typed."""
        if not isinstance(value, list | tuple):
            return str(value).split(",") if isinstance(value, str | int | float) else value
        # `str()` of a YAML number is its source text. Plain integers stay integers, because
        # stored configs contain them and must compare equal on resume.
        return [
            str(name)
            if isinstance(name, float) or (isinstance(name, int) and str(name) != str(int(name)))
            else name
            for name in value
        ]

    @field_validator("split")
    @classmethod
    def _check_split_total(cls, value: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if value and sum(value) != 100:
            raise ValueError(f"the three percentages must add up to 100, not {sum(value)}")
        return value


class Span(NamedTuple):
    take: str
    speaker: str
    shard: str
    split: Split
    start: float  # Seconds.
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


def choose_spans(entries: Sequence[ManifestEntry], selection: Selection) -> list[Span]:
    """Split the usable takes. If there is no validation span, hold out some training data."""
    entries = [entry for entry in entries if entry.shard]
    available_speakers = {entry.speaker for entry in entries}
    speakers = {
        match_speaker(name, available_speakers) for name in selection.speakers
    } or available_speakers
    # Sorting by hash is a shuffle that is identical on every machine.
    entries = sorted(
        (entry for entry in entries if entry.speaker in speakers),
        key=lambda entry: storage.compute_fingerprint(entry.id),
    )
    spans = []
    for index, entry in enumerate(entries):
        full_span = Span(
            entry.id, entry.speaker, str(entry.shard), entry.split or "train", 0, entry.seconds
        )
        if selection.split:
            train, val, _ = selection.split
            percentile = 100 * (index + 0.5) / len(entries)
            held_out_split: Split = "val" if percentile < train + val else "test"
            spans.append(
                full_span._replace(split="train" if percentile < train else held_out_split)
            )
        elif entry.cut and entry.cut < entry.seconds - 1:
            spans += [
                full_span._replace(end=entry.cut),
                full_span._replace(split="val", start=entry.cut),
            ]
        else:
            spans.append(full_span)
    if not any(span.split == "val" for span in spans):
        spans = _hold_out_validation(spans)
    return sorted(spans)


def _hold_out_validation(spans: list[Span]) -> list[Span]:
    train_spans = [span for span in spans if span.split == "train"]
    other_spans = [span for span in spans if span.split != "train"]
    total_seconds = sum(span.seconds for span in train_spans)
    remaining_seconds = min(max(_VALIDATION_FRACTION * total_seconds, 5), 0.3 * total_seconds)
    has_only_short_takes = len(train_spans) >= 3 and all(span.seconds < 10 for span in train_spans)
    if has_only_short_takes or len(train_spans) >= _MIN_TAKES_FOR_WHOLE_TAKE_HOLDOUT:
        for span in list(train_spans):
            has_other_take = sum(other.speaker == span.speaker for other in train_spans) > 1
            if has_other_take and span.seconds < 3 * remaining_seconds:
                train_spans.remove(span)
                other_spans.append(span._replace(split="val"))
                remaining_seconds -= span.seconds
            if remaining_seconds <= 0:
                break
    if train_spans and not any(span.split == "val" for span in other_spans):
        longest_span = max(train_spans, key=lambda span: span.seconds)
        split_time = round(longest_span.end - min(remaining_seconds, 0.3 * longest_span.seconds), 1)
        train_spans.remove(longest_span)
        other_spans += [
            longest_span._replace(end=split_time),
            longest_span._replace(split="val", start=split_time),
        ]
    return train_spans + other_spans
