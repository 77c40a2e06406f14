"""Checkpoint storage for one stage. Each file name contains the file's SHA-256.

Rank 0 writes directly to the run's storage. Ray Train registers its own checkpoints some time after
their upload, and loses one if a worker dies in between.
"""

import hashlib
import json
import logging
import re
from dataclasses import dataclass

import torch
from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError
from gestures.models.generator import Tensors
from gestures.models.serialization import decode_tensors, encode_tensors

FORMAT_VERSION = 1

_RETAINED_CHECKPOINT_COUNT = 3
_FILE_NAME_PATTERN = re.compile(r"(step|final)-(\d+)-([0-9a-f]{64})\.safetensors")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    tensors: Tensors
    step: int
    seconds: float  # Training time in this stage.
    metrics: list[dict]  # The stage's rows of `metrics.jsonl` so far.


@dataclass(frozen=True)
class CheckpointStore:
    """File names hold the step and the checksum, so one atomic write completes a checkpoint."""

    path: UPath

    def _list_files(self, prefix: str) -> list[tuple[UPath, str]]:
        """Return (path, checksum) for the `step` or `final` files, newest first."""
        matches = filter(None, map(_FILE_NAME_PATTERN.fullmatch, storage.list_files(self.path)))
        return [
            (self.path / match[0], match[3])
            for match in sorted(matches, key=lambda match: -int(match[2]))
            if match[1] == prefix
        ]

    def save(self, checkpoint: Checkpoint, final: bool = False) -> None:
        metadata = {
            "format_version": FORMAT_VERSION,
            "seconds": checkpoint.seconds,
            "step": checkpoint.step,
            "metrics": checkpoint.metrics,
        }
        encoded = torch.frombuffer(bytearray(json.dumps(metadata).encode()), dtype=torch.uint8)
        data = encode_tensors(checkpoint.tensors | {"notes": encoded})
        checksum = hashlib.sha256(data).hexdigest()
        name = f"{'final' if final else 'step'}-{checkpoint.step:09}-{checksum}.safetensors"
        storage.write_bytes(self.path / name, data)
        for path, _ in self._list_files("step")[1 if final else _RETAINED_CHECKPOINT_COUNT :]:
            storage.remove_file(path)

    def load_latest(self, final: bool = False) -> Checkpoint | None:
        """Load the newest intact checkpoint, or the stage's result. Corrupt files are deleted."""
        for path, checksum in self._list_files("final" if final else "step"):
            data = storage.read_bytes(path)
            try:
                tensors = decode_tensors(data, checksum)
            except InputError:
                logger.warning("%s is damaged; falling back to the previous checkpoint", path)
                storage.remove_file(path)
                continue
            metadata = json.loads(tensors.pop("notes").numpy().tobytes())
            storage.check_version(path, metadata["format_version"], FORMAT_VERSION)
            return Checkpoint(tensors, metadata["step"], metadata["seconds"], metadata["metrics"])
        return None
