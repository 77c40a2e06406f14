"""Samples training windows from cached feature segments.

This runs in Ray Data processes, which start seconds sooner because it does not import PyTorch.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from gestures.common import storage
from gestures.models.windows import Window

type Arrays = dict[str, np.ndarray]

GROUPS_PER_TASK = 128  # Ray Data plans every task in advance, and a run has millions of groups.
_SEGMENTS_PER_GROUP = 16
_MIN_WINDOWS_PER_GROUP = 256
_WINDOWS_PER_BLOCK = 32


class FeatureSegment(NamedTuple):
    """One feature file, with up to a few minutes of one take. No window crosses its ends."""

    path: str
    speaker: int
    frame_count: int


@dataclass(frozen=True)
class WindowSampler:
    segments: Sequence[FeatureSegment]
    window: Window
    track_rates: dict[str, int]  # Rows per second of each requested track.
    fields: tuple[str, ...]  # Whichever of `poses` and `words` are requested.
    seed: int

    def count_windows(self, segment: FeatureSegment) -> int:
        return max(1, round(segment.frame_count / self.window.frames))

    @property
    def windows_per_epoch(self) -> int:
        """The window count that covers every frame once, on average."""
        return sum(map(self.count_windows, self.segments))

    @property
    def groups_per_epoch(self) -> int:
        return math.ceil(len(self.segments) / _SEGMENTS_PER_GROUP)

    def sample_group(self, group_index: int) -> Iterator[Arrays]:
        """Yield blocks of shuffled windows from one group of segments. Each epoch regroups them."""
        epoch, offset = divmod(group_index, self.groups_per_epoch)
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.segments))
        segments = [self.segments[index] for index in order[offset :: self.groups_per_epoch]]
        rng = np.random.default_rng([self.seed, epoch, offset])
        # A small data set is sampled several times over, to amortize loading its segments.
        repeat_count = math.ceil(
            _MIN_WINDOWS_PER_GROUP * self.groups_per_epoch / self.windows_per_epoch
        )
        samples, margin = [], self.window.frames // 2
        for segment in segments:
            max_start = max(segment.frame_count - self.window.frames, 0)
            # Starts beyond the ends are clipped, so the ends are sampled as often as the middle.
            count = repeat_count * self.count_windows(segment)
            starts = rng.integers(-margin, max_start + margin + 1, count).clip(0, max_start)
            samples += [(segment, int(start)) for start in starts]
        samples = [samples[index] for index in rng.permutation(len(samples))]
        arrays = {segment: _load_segment(segment) for segment in segments}
        for block in itertools.batched(samples, _WINDOWS_PER_BLOCK, strict=False):
            yield _stack_windows([self._slice_window(arrays[s], s, start) for s, start in block])

    def sample_evenly(self, max_count: int) -> Arrays:
        """Return up to `max_count` evenly spaced, disjoint windows, the same at every call."""
        segments = self.segments[:: math.ceil(len(self.segments) / max_count)]
        windows, length = [], self.window.frames
        for segment in segments:
            arrays = _load_segment(segment)
            starts = range(0, max(segment.frame_count - length, 0) + 1, length)
            stride = math.ceil(len(starts) / (max_count // len(segments)))
            windows += [self._slice_window(arrays, segment, start) for start in starts[::stride]]
        return _stack_windows(windows)

    def _slice_window(self, arrays: Arrays, segment: FeatureSegment, start: int) -> Arrays:
        """Pad beyond the ends of `segment` with silence, word -1 and the nearest pose."""
        window = {
            name: arrays[name].take(
                np.array(self.window.get_track_rows(start, rate)) + arrays[f"{name}/margin"],
                0,
                mode="clip",
            )
            for name, rate in self.track_rates.items()
        }
        if "poses" in self.fields:
            window["poses"] = arrays["poses"].take(
                self.window.get_pose_frames(start), 0, mode="clip"
            )
        if "words" in self.fields:
            frames = np.array(self.window.get_speech_frames(start))
            is_inside = (frames >= 0) & (frames < segment.frame_count)
            window["words"] = np.where(is_inside, arrays["words"].take(frames, mode="clip"), -1)
        return window | {
            "first": np.array(start),
            "speaker": np.array(segment.speaker),
            "emotion": arrays["emotion"].take(start + self.window.frames // 2, mode="clip"),
        }


@dataclass
class SamplerActor:
    """The Ray Data callable. It is a class, because Ray stops an idle task's process."""

    sampler: WindowSampler

    def __call__(self, batch: Arrays) -> Iterator[Arrays]:
        for task_index in batch["item"]:
            for offset in range(GROUPS_PER_TASK):
                yield from self.sampler.sample_group(task_index * GROUPS_PER_TASK + offset)


def _load_segment(segment: FeatureSegment) -> Arrays:
    return safetensors.numpy.load(storage.read_bytes(segment.path))


def _stack_windows(windows: list[Arrays]) -> Arrays:
    return {name: np.stack([window[name] for window in windows]) for name in windows[0]}
