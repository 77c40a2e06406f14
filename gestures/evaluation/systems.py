"""The systems under evaluation: trained runs, and directories of another system's motion files."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context
from gestures.corpus.dataset import Dataset
from gestures.corpus.splits import Span
from gestures.corpus.take import Take
from gestures.inference.bundle import resolve_text_encoder
from gestures.inference.model import Model
from gestures.models.generator import Tensors
from gestures.models.serialization import (
    METADATA_FILE,
    MODEL_SUBDIRECTORY,
    find_model,
    load_generator,
)
from gestures.motion import smoothing
from gestures.motion.clip import Motion
from gestures.motion.conform import conform_motion
from gestures.motion.formats.files import read_motion
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.audio.waveform import Audio
from gestures.speech.text_encoder.word_embeddings import TextEncoder
from gestures.speech.transcripts.timed_words import Word

type NoteCallback = Callable[[str], None]

_MOTION_SUFFIXES = (".bvh", ".npz")
# EMAGE and the systems derived from it save the ground truth next to each `res_` output file.
_GROUND_TRUTH_PREFIX = "gt_"
_JOB_RECORD_FILES = ("run.json", "sweep.json")
_MAX_DIAGNOSTIC_SECONDS = 60  # Per take.


@dataclass(frozen=True, eq=False)
class GeneratedMotion:
    """A system's output for one take, on the dataset's skeleton. Only runs set optional fields."""

    motion: Motion
    next_seed_motion: Motion | None = None
    shuffled_words_motion: Motion | None = None
    chunk_frames: int | None = None

    def apply_smoothing(self) -> GeneratedMotion:
        next_seed, shuffled_words = (
            None if motion is None else smoothing.smooth_motion(motion)
            for motion in (self.next_seed_motion, self.shuffled_words_motion)
        )
        return GeneratedMotion(
            smoothing.smooth_motion(self.motion), next_seed, shuffled_words, self.chunk_frames
        )


class Run:
    def __init__(self, name: str, root: UPath, dataset: Dataset):
        self.name, self.root = name, root
        self._reference, self._model_directory = dataset.manifest.reference, find_model(root)[0]
        self.generator, self.metadata = load_generator(self._model_directory)
        if differing := set(self.metadata.cast.skeleton.names) ^ set(dataset.skeleton.names):
            raise InputError(
                f"{root}: the model's joints differ from those of the dataset: "
                f"{', '.join(sorted(differing)[:4])}"
            )

    def get_text_encoder(self) -> TextEncoder | None:
        """Resolve the text encoder. Each worker must: a remote bundle is cached on every node."""
        return self.metadata.text_encoder and resolve_text_encoder(
            self._model_directory, self.metadata.text_encoder
        )

    def describe_source(self) -> dict[str, object]:
        return {
            "location": str(self.root),
            "generator": self.metadata.generator,
            "parameters": sum(parameter.numel() for parameter in self.generator.parameters()),
            "weights_sha256": self.metadata.weights_sha256,
        }

    def get_motion(
        self, take: Take, span: Span, seed: int, add_note: NoteCallback
    ) -> GeneratedMotion:
        """Generate `take` with `seed`, with `seed + 1`, and with its words shuffled."""
        # Use eager PyTorch on the CPU: the optimized runtimes round differently across hardware.
        model = Model(self.generator, self.get_text_encoder(), self.metadata.generator)
        speaker = span.speaker if span.speaker in model.speakers else None
        if speaker is None:
            add_note(f"the model has no speaker {span.speaker}, so it used {model.speakers[0]}")

        def generate_motion(words: list[Word], seed: int) -> Motion:
            audio, reference = Audio(take.audio, SAMPLE_RATE), self._reference
            motion = model.generate(audio, words or None, speaker=speaker, seed=seed, smooth=False)
            if not motion.rotations.isfinite().all():
                raise InputError(f"{self.root}: generated non-finite rotations for {span.take}")
            with add_error_context(self.root):
                return conform_motion(motion, reference.skeleton, reference.heading, add_note)

        permutation = np.random.default_rng(seed).permutation(len(take.words))
        shuffled_words = [
            word._replace(text=take.words[index].text)
            for word, index in zip(take.words, permutation, strict=True)
        ]
        return GeneratedMotion(
            generate_motion(take.words, seed),
            generate_motion(take.words, seed + 1),
            generate_motion(shuffled_words, seed) if shuffled_words != take.words else None,
            self.generator.timing.chunk,
        )

    def collect_diagnostics(self, take: Take) -> Tensors:
        """Return the generator's activations on `take`, or nothing if it has another skeleton."""
        generator, space = self.generator, self.generator.poses
        motion = take.motion[: round(_MAX_DIAGNOSTIC_SECONDS * take.motion.fps)]
        if motion.skeleton.names != space.skeleton.names:
            return {}
        angles = space.compute_angles(motion.resample(generator.features.fps).rotations)
        return generator.collect_diagnostics(
            space.standardize(angles), take.words, self.get_text_encoder()
        )


class MotionDirectory:
    """A directory of motion files that another system generated, one per take."""

    def __init__(self, name: str, root: UPath, dataset: Dataset, files: Sequence[str]):
        self.name, self.root, self._reference = name, root, dataset.manifest.reference
        self._durations = {entry.id: entry.seconds for entry in dataset.usable_entries}
        with add_error_context(root):
            self.files = match_files(files, list(self._durations))
        if not self.files:
            raise InputError(
                f"{root}: no file is named after a take; expected a name such as "
                f"{dataset.usable_entries[0].id}{PurePosixPath(files[0]).suffix}, got {files[0]}"
            )

    def describe_source(self) -> dict[str, object]:
        return {"location": str(self.root)}

    def get_motion(
        self, take: Take, span: Span, seed: int, add_note: NoteCallback
    ) -> GeneratedMotion:
        """Read the take's file, which contains either the full take or only `span`."""
        path, take_seconds = self.root / self.files[span.take], self._durations[span.take]
        motion = read_motion(path, add_note)
        with add_error_context(path):
            motion = conform_motion(
                motion, self._reference.skeleton, self._reference.heading, add_note
            )
        is_full_take = abs(motion.seconds - take_seconds) <= abs(motion.seconds - span.seconds)
        expected_seconds, start = (take_seconds, span.start) if is_full_take else (span.seconds, 0)
        trimmed = motion[round(start * motion.fps) :]
        # Systems drop their last partial chunk. A larger difference means a wrong rate or file.
        tolerance = min(0.1 * expected_seconds + 2.5, 0.4 * expected_seconds)
        if abs(motion.seconds - expected_seconds) > tolerance or trimmed.seconds < 1:
            raise InputError(
                f"{path}: the duration is {motion.seconds:.1f} s at {motion.fps:g} fps, expected "
                f"{expected_seconds:.1f} s; check the frame rate"
            )
        return GeneratedMotion(trimmed)


type System = Run | MotionDirectory


def open_systems(locations: Sequence[storage.Location], dataset: Dataset) -> list[System]:
    roots = list({str(root): root for root in map(storage.resolve_path, locations)}.values())
    if not roots:
        raise InputError("specify at least one run or motion directory to evaluate")
    return [
        _open_system(name, root, dataset)
        for name, root in zip(_make_unique_names(roots), roots, strict=True)
    ]


def _open_system(name: str, root: UPath, dataset: Dataset) -> System:
    if any(
        storage.exists(directory / METADATA_FILE) for directory in (root, root / MODEL_SUBDIRECTORY)
    ):
        return Run(name, root, dataset)
    if any(storage.exists(root / file_name) for file_name in _JOB_RECORD_FILES):
        raise InputError(f"{root} contains no finished model; for a sweep, use its best/ directory")
    if files := [f for f in storage.list_files(root) if f.lower().endswith(_MOTION_SUFFIXES)]:
        return MotionDirectory(name, root, dataset, files)
    raise InputError(f"{root} is neither a run nor a directory of .bvh or .npz files")


def _make_unique_names(roots: Sequence[UPath]) -> list[str]:
    """Return the shortest path suffix that identifies each of `roots`."""
    paths = [str(root).removesuffix(f"/{MODEL_SUBDIRECTORY}").split("/") for root in roots]

    def find_unique_suffix(path: list[str]) -> list[str]:
        suffixes = (path[-length:] for length in range(1, len(path)))
        return next((s for s in suffixes if sum(p[-len(s) :] == s for p in paths) == 1), path)

    return ["/".join(find_unique_suffix(path)) for path in paths]


def match_files(files: Sequence[str], take_ids: Sequence[str]) -> dict[str, str]:
    """Map each take ID to the file whose path contains it, as in `res_NAME_output.npz`."""
    takes_by_tokens: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for take_id in take_ids:
        for tokens in {_tokenize_name(take_id), _tokenize_name(take_id.rpartition("/")[2])}:
            takes_by_tokens[tokens].append(take_id)
    files_by_take: dict[str, list[str]] = defaultdict(list)
    for file in files:
        path = PurePosixPath(file)
        matches = next(filter(None, map(takes_by_tokens.get, _iter_token_ngrams(path))), [])
        if len(matches) > 1:
            raise InputError(
                f"{file} matches both {matches[0]} and {matches[1]}; move it to a subdirectory "
                "that identifies the take"
            )
        if matches and (
            matches[0].startswith(_GROUND_TRUTH_PREFIX)
            or not path.name.startswith(_GROUND_TRUTH_PREFIX)
        ):
            files_by_take[matches[0]].append(file)
    for take_id, (first, *duplicates) in files_by_take.items():
        if duplicates:
            raise InputError(
                f"{first} and {duplicates[0]} both match take {take_id}; use a separate directory "
                "for each system"
            )
    return {take_id: first for take_id, (first, *_) in files_by_take.items()}


def _tokenize_name(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", name.casefold()))


def _iter_token_ngrams(path: PurePosixPath) -> Iterator[tuple[str, ...]]:
    """Yield every n-gram of the tokens in `path`: longest first, and then rightmost first."""
    tokens = _tokenize_name(str(path.with_suffix("")))
    return (
        tokens[start : start + length]
        for length in range(len(tokens), 0, -1)
        for start in range(len(tokens) - length, -1, -1)
    )
