"""Computes a generator's features from a data set with Ray Data, once for each set of settings."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import ray.data
import safetensors.torch
import torch
from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError
from gestures.corpus.dataset import Dataset, read_shard, slice_take
from gestures.corpus.splits import Span
from gestures.corpus.take import Split
from gestures.models.config import FeatureConfig
from gestures.models.features import compute_moments, extract_take_features, hash_word
from gestures.models.generator import Generator, Stage, Tensors
from gestures.models.serialization import encode_tensors, read_tensors
from gestures.motion import rotations
from gestures.motion.joint_sets import select_joints
from gestures.motion.pose_space import PoseSpace
from gestures.ray_utils import cluster
from gestures.ray_utils.tasks import create_task_dataset
from gestures.speech.text_encoder.word_embeddings import TextEncoder
from gestures.training.window_sampling import FeatureSegment, WindowSampler

FORMAT_VERSION = 1
_INDEX_FILE = "index.json"
_MAX_SEGMENT_SECONDS = 150
_WORDS_PER_TASK = 4096


@dataclass(frozen=True)
class FeatureCache:
    directory: UPath
    segments: list[dict[str, Any]]  # With the keys file, split, speaker and frames.

    def load_statistics(self) -> Tensors:
        """Return the training split's moments, in the form that `set_statistics` takes."""
        return read_tensors(self.directory / "sums.safetensors")

    @cached_property
    def vocabulary(self) -> Tensors:
        """`keys` (words,), ascending, and `vectors` (words, width) if there is a text encoder."""
        return read_tensors(self.directory / "vocabulary.safetensors")

    def create_sampler(
        self, generator: Generator, stage: Stage, split: Split, seed: int = 0
    ) -> WindowSampler:
        features, speakers = generator.features, generator.dataset_metadata.speakers
        available = ("poses", *(["words"] if features.text else []), *features.tracks)
        fields = tuple(name for name in available if stage.reads is None or name in stage.reads)
        segments = [
            FeatureSegment(
                str(self.directory / row["file"]), speakers.index(row["speaker"]), row["frames"]
            )
            for row in self.segments
            if row["split"] == split and row["speaker"] in speakers
        ]
        rates = {name: track.rate for name, track in features.tracks.items() if name in fields}
        return WindowSampler(segments, generator.get_window(stage.chunks), rates, fields, seed)


def _choose_cache_directory(dataset: Dataset, name: str, fallback_directory: UPath) -> UPath:
    """Features are stored with their data set, unless it is read-only."""
    if not storage.exists(dataset.root / name / _INDEX_FILE):
        try:
            storage.check_writable(dataset.root)
        except InputError:
            return fallback_directory / name
    return dataset.root / name


def load_or_compute_features(
    dataset: Dataset,
    spans: Sequence[Span],
    features: FeatureConfig,
    fallback_directory: UPath,
    pivot: torch.Tensor | None,
) -> FeatureCache:
    """`pivot` is that of the model being fine-tuned. By default it comes from the first take."""
    spans = [span for span in spans if span.split != "test"]
    pivot_values = None if pivot is None else pivot.tolist()
    key = storage.compute_fingerprint(
        [FORMAT_VERSION, features.model_dump(mode="json"), spans, pivot_values]
    )
    directory = _choose_cache_directory(dataset, f"features/{key}", fallback_directory)
    if not storage.exists(directory / _INDEX_FILE):
        with cluster.unwrap_remote_errors():
            _compute_features(dataset, spans, features, directory, pivot)
    index = storage.read_versioned_json(directory / _INDEX_FILE, FORMAT_VERSION)
    return FeatureCache(directory, index["pieces"])


def _compute_features(
    dataset: Dataset,
    spans: list[Span],
    features: FeatureConfig,
    directory: UPath,
    pivot: torch.Tensor | None,
) -> None:
    joints = select_joints(dataset.skeleton, features.joints)
    space = PoseSpace(dataset.skeleton, joints, features.representation)
    if pivot is None:
        motion = dataset.read_take(
            next(span.take for span in spans if span.split == "train")
        ).motion
        pivot = rotations.average(rotations.compute_scatter_matrices(motion.rotations))[joints]
    space.pivot.copy_(pivot)

    root = dataset.root  # The closure must not capture the manifest.
    items = [{"index": index, "span": json.dumps(span)} for index, span in enumerate(spans)]
    tasks = create_task_dataset(items, preserve_order=True)  # Makes the sums' rounding repeatable.
    results = tasks.map(lambda item: _write_span_features(item, root, features, space, directory))
    sums: Tensors = {}
    segments: list[dict[str, Any]] = []
    training_words: set[str] = set()
    all_words: set[str] = set()
    for row in results.iter_rows():
        segments += json.loads(row["segments"])
        all_words.update(json.loads(row["words"]))
        if spans[row["index"]].split == "train":
            training_words.update(json.loads(row["words"]))
            _accumulate_sums(sums, safetensors.torch.load(row["sums"]))

    words = sorted(all_words, key=hash_word)
    vocabulary = {"keys": torch.tensor(list(map(hash_word, words)), dtype=torch.long)}
    if features.text:
        vocabulary["vectors"] = _embed_words(words, features.text)
        training_rows = [index for index, word in enumerate(words) if word in training_words]
        sums["words"] = compute_moments(vocabulary["vectors"][training_rows])
    sums["pivot"] = space.pivot
    storage.write_bytes(directory / "vocabulary.safetensors", encode_tensors(vocabulary))
    storage.write_bytes(directory / "sums.safetensors", encode_tensors(sums))
    index = {
        "format_version": FORMAT_VERSION,
        "features": features.model_dump(mode="json"),
        "pieces": segments,
    }
    storage.write_json(directory / _INDEX_FILE, index)


def _write_span_features(
    item: dict[str, Any], root: UPath, features: FeatureConfig, space: PoseSpace, directory: UPath
) -> dict[str, Any]:
    span = Span(*json.loads(item["span"]))
    take = read_shard(root / span.shard, space.skeleton)
    bounds = np.linspace(span.start, span.end, math.ceil(span.seconds / _MAX_SEGMENT_SECONDS) + 1)
    sums: Tensors = {}
    segments = []
    words: set[str] = set()
    for segment_index, (start, end) in enumerate(itertools.pairwise(bounds.tolist())):
        segment = slice_take(take, start, end)
        arrays, segment_sums = extract_take_features(segment, features, space)
        name = f"{item['index']}-{segment_index}.safetensors"
        storage.write_bytes(directory / name, encode_tensors(arrays))
        _accumulate_sums(sums, segment_sums)
        words.update(word.text for word in segment.words)
        frame_count = len(arrays["poses"])
        segments.append(
            {"file": name, "split": span.split, "speaker": span.speaker, "frames": frame_count}
        )
    return {
        "index": item["index"],
        "segments": json.dumps(segments),
        "words": json.dumps(sorted(words)),
        "sums": encode_tensors(sums),
    }


def _accumulate_sums(totals: Tensors, sums: Tensors) -> None:
    for name, values in sums.items():
        totals[name] = totals.get(name, 0) + values


def _embed_words(words: list[str], encoder: TextEncoder) -> torch.Tensor:
    if len(words) <= _WORDS_PER_TASK:  # Loading the encoder in another process would take longer.
        return encoder.embed(words)
    tasks = ray.data.from_items(words, override_num_blocks=math.ceil(len(words) / _WORDS_PER_TASK))
    tasks.context.execution_options.preserve_order = True
    results = tasks.map_batches(
        lambda batch: {"vectors": encoder.embed(list(batch["item"])).numpy()}, batch_size=None
    )
    return torch.cat([torch.tensor(batch["vectors"]) for batch in results.iter_batches()])
