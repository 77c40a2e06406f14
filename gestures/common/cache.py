"""A disk cache, shared between processes, for deterministic results that are slow to compute.

An entry is a directory that is created atomically and contains its files' checksums. A corrupt
entry is rebuilt. If the cache is not writable, entries go to a per-process temporary directory.
"""

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import safetensors.numpy
import xxhash

from gestures.common import storage

MAX_BYTES = 4 << 30  # Above this size, the least recently used entries are evicted.

_CHECKSUMS_FILE = "checksums.json"
_PARTIAL_PREFIX = ".partial-"
_PARTIAL_TIMEOUT_SECONDS = 3600  # An older partial entry was left by a process that crashed.
_IMPORT_TIME = time.time()

_get_library_version = cache(version)


def get_root_directory() -> Path:
    parent = os.environ.get("GESTURES_CACHE") or platformdirs.user_cache_dir("gestures")
    # Eviction is limited to this subdirectory, so GESTURES_CACHE may contain other files.
    return Path(parent).expanduser().absolute() / "gestures-built"


def get_or_build_directory(
    name: str, key: Any, libraries: Iterable[str], build: Callable[[Path], object]
) -> Path:
    """Return the entry's directory. On a cache miss, `build` first fills an empty directory.

    `key` is any JSON-serializable value. The versions of `libraries` are added to it.
    """
    versions = [_get_library_version(library) for library in libraries]
    entry = get_root_directory() / f"{name}-{storage.compute_fingerprint([key, versions])}"
    if _is_valid(entry):
        with contextlib.suppress(OSError):
            os.utime(entry)
        return entry
    if not _is_valid(fallback_entry := Path(_get_fallback_directory().name) / entry.name):
        try:
            _build_entry(entry, build)
        except OSError:
            _build_entry(fallback_entry, build)
        else:
            _evict_entries(new_entry=entry)
            return entry
    return fallback_entry


def get_or_compute_arrays(
    name: str, key: Any, libraries: Iterable[str], compute: Callable[[], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Return the cached result of `compute`. The key is as for `get_or_build_directory`."""

    def write_arrays(directory: Path) -> None:
        contiguous = {label: np.ascontiguousarray(array) for label, array in compute().items()}
        (directory / "arrays").write_bytes(safetensors.numpy.save(contiguous))

    path = get_or_build_directory(name, key, libraries, write_arrays) / "arrays"
    return safetensors.numpy.load(path.read_bytes())


def compute_checksum(paths: Iterable[Path]) -> str:
    """Hash the files' contents. XXH3 is fast enough to hash large weights at every start-up."""
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(1 << 18))
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while byte_count := file.readinto(buffer):
                digest.update(buffer[:byte_count])
    return digest.hexdigest()


def compute_source_key(source_paths: Sequence[Path]) -> str:
    """Return a cache key for the code that this process imported from `source_paths`.

    A file that was modified after import may differ from the running code, so in that case the
    key is unique to this process.
    """
    key = compute_checksum(source_paths)
    is_modified = any(_IMPORT_TIME < path.stat().st_mtime <= time.time() for path in source_paths)
    return f"{key} imported at {_IMPORT_TIME}" if is_modified else key


@cache
def _get_fallback_directory() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="gestures-", ignore_cleanup_errors=True)


def _compute_file_checksums(entry: Path) -> dict[str, str]:
    return {
        path.name: compute_checksum([path])
        for path in entry.iterdir()
        if path.name != _CHECKSUMS_FILE
    }


def _is_valid(entry: Path) -> bool:
    try:
        return json.loads((entry / _CHECKSUMS_FILE).read_bytes()) == _compute_file_checksums(entry)
    except OSError, ValueError:
        return False


def _build_entry(entry: Path, build: Callable[[Path], object]) -> None:
    from filelock import FileLock

    entry.parent.mkdir(parents=True, exist_ok=True)
    # Concurrent processes wait for the first one's build. The lock is released if its owner dies.
    with FileLock(entry.with_name(f".{entry.name.rpartition('-')[0]}.lock")):
        if _is_valid(entry):
            return
        with tempfile.TemporaryDirectory(prefix=_PARTIAL_PREFIX, dir=entry.parent) as temporary:
            (staging := Path(temporary) / "staging").mkdir()
            build(staging)
            (staging / _CHECKSUMS_FILE).write_text(json.dumps(_compute_file_checksums(staging)))
            with contextlib.suppress(FileNotFoundError):
                entry.rename(Path(temporary) / "corrupt")
            staging.rename(entry)


def _evict_entries(new_entry: Path) -> None:
    # Other processes evict concurrently, so any path may disappear. The next build retries.
    with contextlib.suppress(OSError):
        mtimes = {
            path: path.stat().st_mtime for path in new_entry.parent.iterdir() if path.is_dir()
        }
        total_bytes = 0
        for path in sorted(mtimes, key=mtimes.__getitem__, reverse=True):
            if path.name.startswith(_PARTIAL_PREFIX):
                should_evict = time.time() - mtimes[path] > _PARTIAL_TIMEOUT_SECONDS
            else:
                total_bytes += sum(file.stat().st_size for file in path.iterdir())
                should_evict = total_bytes > MAX_BYTES and path != new_entry
            if should_evict:
                shutil.rmtree(path, ignore_errors=True)
