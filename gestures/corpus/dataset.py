"""The prepared dataset format: a manifest, an audit file, and one Parquet shard per take."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context
from gestures.common.settings import Settings
from gestures.corpus.take import Label, Split, Take
from gestures.motion.clip import Motion
from gestures.motion.skeleton import Skeleton
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.transcripts.timed_words import Word

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
AUDIT_FILE = "audit.csv"
SHARD_DIRECTORY = "takes"

_TIME_FIELDS = [("start", pa.float64()), ("end", pa.float64())]
_LABEL_LIST_TYPE = pa.list_(pa.struct([("value", pa.float64()), *_TIME_FIELDS]))
_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("speaker", pa.string()),
        ("fps", pa.float64()),
        ("frames", pa.int64()),
        # Stored as raw float32 bytes, because Parquet lists of this length are several times slower
        # to write and read.
        *((name, pa.large_binary()) for name in ("audio", "rotations", "translations")),
        ("betas", pa.list_(pa.float64())),
        ("words", pa.list_(pa.struct([("text", pa.string()), *_TIME_FIELDS]))),
        ("emotions", _LABEL_LIST_TYPE),
        ("semantics", _LABEL_LIST_TYPE),
    ]
)


class ReferenceTake(Settings):
    """The take whose skeleton and heading every other take is converted to."""

    take: str
    stamp: str  # Changes when the take's motion file changes.
    skeleton: Skeleton
    heading: float  # Radians about the Y axis.


class ManifestEntry(Settings):
    """One take's record in the manifest and the audit file."""

    id: str
    speaker: str
    status: Literal["ok", "repaired", "skipped"]
    notes: tuple[str, ...] = ()
    split: Split | None = None
    cut: float | None = None
    offset: float = 0
    shard: str | None = None
    seconds: float = 0
    words: int = 0
    has_emotions: bool = False
    has_semantics: bool = False
    content_hash: str | None = None  # Optional in format version 1.


class Manifest(Settings):
    format_version: int = FORMAT_VERSION
    kind: str
    reference: ReferenceTake
    takes: tuple[ManifestEntry, ...]


@dataclass(frozen=True)
class Dataset:
    root: UPath
    manifest: Manifest

    @property
    def skeleton(self) -> Skeleton:
        return self.manifest.reference.skeleton

    @property
    def usable_entries(self) -> list[ManifestEntry]:
        return [entry for entry in self.manifest.takes if entry.shard]

    def read_take(self, take_id: str) -> Take:
        entry = next((entry for entry in self.usable_entries if entry.id == take_id), None)
        if entry is None:
            raise InputError(f"{self.root}: has no take named {take_id}")
        return read_shard(self.root / str(entry.shard), self.skeleton)


def open_dataset(location: storage.Location) -> Dataset:
    root = storage.resolve_path(location)
    if not storage.exists(root / MANIFEST_FILE):
        raise InputError(
            f"{location}: is not a prepared dataset; create one with `gestures prepare`"
        )
    content = storage.read_versioned_json(root / MANIFEST_FILE, FORMAT_VERSION)
    with add_error_context(root / MANIFEST_FILE):
        return Dataset(root, Manifest.parse(content))


def write_shard(path: UPath, entry: ManifestEntry, take: Take) -> None:
    """Write `take` with `entry` in its metadata, so that an interrupted `prepare` can reuse it."""
    row = {
        "id": entry.id,
        "speaker": entry.speaker,
        "fps": take.motion.fps,
        "frames": len(take.motion),
        "audio": _get_byte_view(take.audio),
        "rotations": _get_byte_view(take.motion.rotations.numpy()),
        "translations": _get_byte_view(take.motion.translations.numpy()),
        "betas": take.motion.skeleton.betas,
        "words": [word._asdict() for word in take.words],
        "emotions": [label._asdict() for label in take.emotions],
        "semantics": [label._asdict() for label in take.semantics],
    }
    metadata = {"format_version": str(FORMAT_VERSION), "entry": entry.model_dump_json()}
    buffer = pa.BufferOutputStream()
    table = pa.Table.from_pylist([row], _SCHEMA.with_metadata(metadata))
    pq.write_table(
        table, buffer, use_dictionary=False, write_statistics=False, write_page_checksum=True
    )
    storage.write_bytes(path, buffer.getvalue().to_pybytes())


def _get_byte_view(values: np.ndarray) -> memoryview:
    """Return the bytes of `values`, without the copy that `tobytes` makes."""
    return values.ravel().view(np.uint8).data


def read_shard_entry(path: UPath) -> ManifestEntry | None:
    """Return the entry in a shard's metadata, or None if the shard is missing or incomplete."""
    try:
        with path.open("rb") as file:
            return ManifestEntry.model_validate_json(pq.read_schema(file).metadata[b"entry"])
    except OSError, pa.ArrowInvalid:
        return None


def read_shard(path: UPath, skeleton: Skeleton) -> Take:
    data = pa.BufferReader(storage.read_bytes(path))
    try:
        row = pq.ParquetFile(data, page_checksum_verification=True).read().to_pylist()[0]
    except OSError, pa.ArrowInvalid:
        raise InputError(
            f"{path}: is damaged; delete it and run `gestures prepare` again"
        ) from None
    audio, rotations, translations = (
        np.frombuffer(row[name], np.float32).copy()
        for name in ("audio", "rotations", "translations")
    )
    motion = Motion(
        skeleton.model_copy(update={"betas": tuple(row["betas"])}),
        torch.from_numpy(rotations).reshape(row["frames"], -1, 4),
        torch.from_numpy(translations).reshape(row["frames"], -1, 3),
        row["fps"],
    )
    emotions, semantics = (
        [Label(**label) for label in row[key]] for key in ("emotions", "semantics")
    )
    return Take(audio, motion, [Word(**word) for word in row["words"]], emotions, semantics)


def slice_take(take: Take, start: float, end: float) -> Take:
    """Return `take` from `start` to `end` seconds, with times relative to `start`."""
    start_frame = round(start * take.motion.fps)
    # Round `start` to a frame boundary, so that audio and motion stay synchronized.
    start = start_frame / take.motion.fps

    def clip_entries(entries: list) -> list:
        return [
            entry._replace(start=max(entry.start - start, 0), end=min(entry.end, end) - start)
            for entry in entries
            if entry.end > start and entry.start < end
        ]

    return Take(
        take.audio[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)],
        take.motion[start_frame : round(end * take.motion.fps)],
        clip_entries(take.words),
        clip_entries(take.emotions),
        clip_entries(take.semantics),
    )
