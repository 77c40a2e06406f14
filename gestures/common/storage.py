"""Local and `s3://` paths behind one type, with atomic writes."""

import errno
import hashlib
import json
import os
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from upath import UPath

from gestures.common.errors import InputError, StorageError

Location = str | os.PathLike[str] | UPath

# s3fs retries on top of this, and the defaults together take minutes to report a wrong endpoint.
_S3_CLIENT_CONFIG = {"connect_timeout": 3, "retries": {"total_max_attempts": 2}}

_OUTAGE_TIMEOUT_SECONDS = 120
_TRANSIENT_ERRNOS = (
    None,
    errno.EIO,
    errno.EBUSY,
    errno.ETIMEDOUT,
    getattr(errno, "EREMOTEIO", errno.EIO),
)
_reachable_buckets: set[str] = set()


def resolve_path(location: Location) -> UPath:
    """Return an absolute path or URL, which does not depend on the working directory."""
    text = str(location)
    if text.startswith("s3://"):
        # Other processes write here too, so a cached listing would be stale.
        return UPath(text.rstrip("/"), use_listings_cache=False, config_kwargs=_S3_CLIENT_CONFIG)
    if "://" in text:
        raise InputError(f"{text}: only local paths and s3:// URLs are supported")
    return UPath(os.path.abspath(os.path.expanduser(text)))


def is_remote(path: UPath) -> bool:
    return path.protocol == "s3"


def is_within(path: UPath, directory: UPath) -> bool:
    """Return whether `path` is `directory` or is inside it, after resolving symbolic links."""
    inner, outer = (str(p) if is_remote(p) else os.path.realpath(str(p)) for p in (path, directory))
    return f"{inner}{os.sep}".startswith(outer.rstrip(os.sep) + os.sep)


def _get_error_types(
    path: UPath,
) -> tuple[tuple[type[Exception], ...], tuple[type[Exception], ...]]:
    """Return the exceptions that an operation on `path` can raise, and the permanent ones."""
    if not is_remote(path):
        return (OSError,), (FileNotFoundError, PermissionError)
    from botocore.exceptions import BotoCoreError, NoCredentialsError  # Slow to import.

    return (OSError, BotoCoreError), (FileNotFoundError, PermissionError, NoCredentialsError)


def _run_with_retries[Result](
    action: str, location: Location, operation: Callable[[UPath], Result]
) -> Result:
    """Raise `StorageError` on failure. Retry transient errors of a bucket that was reachable."""
    path = resolve_path(location)
    deadline = time.monotonic() + (
        _OUTAGE_TIMEOUT_SECONDS if path.drive in _reachable_buckets else 0
    )
    error_types, permanent_types = _get_error_types(path)
    while True:
        try:
            result = operation(path)
        except error_types as error:
            if action == "read" and isinstance(error, FileNotFoundError):
                raise InputError(f"{location}: no such file") from None
            if (
                getattr(error, "errno", None) not in _TRANSIENT_ERRNOS
                or isinstance(error, permanent_types)
                or time.monotonic() >= deadline
            ):
                cause = getattr(error, "strerror", None) or str(error)
                raise StorageError(f"{location}: cannot be {action} ({cause})") from None
            time.sleep(2)
        else:
            if is_remote(path):
                _reachable_buckets.add(path.drive)
            return result


def exists(path: UPath) -> bool:
    """Unlike `path.exists()`, this raises `StorageError` if S3 is unreachable."""

    def query_path(path: UPath) -> bool:
        try:
            return bool(path.fs.info(path.path))
        except FileNotFoundError, NotADirectoryError:
            return False

    return _run_with_retries("reached", path, query_path)


def read_bytes(location: Location) -> bytes:
    return _run_with_retries("read", location, lambda path: path.read_bytes())


def decode_text(data: bytes) -> str:
    """Decode a user-written file as UTF-8, UTF-16 or a Western code page."""
    import ftfy  # Slow to import, and most processes read no text.

    try:
        text = ftfy.guess_bytes(data)[0]
    except UnicodeDecodeError:
        raise InputError("is not a text file") from None
    return text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n").replace("\r", "\n")


def write_bytes(location: Location, data: bytes) -> None:
    """Write a file atomically."""

    def write_atomically(path: UPath) -> None:
        if is_remote(path):
            path.fs.pipe_file(path.path, data)  # S3 uploads are atomic.
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            temporary_path.write_bytes(data)
            os.replace(str(temporary_path), str(path))
        finally:
            temporary_path.unlink(missing_ok=True)

    _run_with_retries("written", location, write_atomically)


def remove_file(path: UPath) -> None:
    def delete_file(path: UPath) -> None:
        # On S3, `unlink` sends a batch request and ignores the errors in its response.
        with suppress(FileNotFoundError):
            path.fs.rm_file(path.path)

    _run_with_retries("deleted", path, delete_file)


def check_writable(directory: UPath) -> None:
    """Raise `InputError` unless files can be written and deleted in `directory`."""
    probe = directory / f".probe-{uuid.uuid4().hex}"
    try:
        write_bytes(probe, b"")
    except InputError as error:
        raise InputError(str(error).replace(str(probe), str(directory))) from None
    try:
        remove_file(probe)
    except InputError as error:
        raise InputError(
            f"{error}; removing old checkpoints and locks needs delete permission "
            "(s3:DeleteObject on S3)"
        ) from None


def write_json(location: Location, value: Any) -> None:
    write_bytes(location, json.dumps(value, indent=1, ensure_ascii=False).encode() + b"\n")


def read_versioned_json(location: Location, version: int) -> dict[str, Any]:
    """Read a JSON file that gestures wrote, and check that its `format_version` is `version`."""
    try:
        content = json.loads(read_bytes(location))
        stored_version = content["format_version"]
    except json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError:
        raise InputError(f"{location}: is damaged, or was not written by gestures") from None
    check_version(location, stored_version, version)
    return content


def check_version(location: Location, stored_version: object, version: int) -> None:
    if stored_version != version:
        raise InputError(
            f"{location}: has format version {stored_version}, and this release reads version "
            f"{version}; upgrade gestures"
        )


def list_files(directory: UPath) -> dict[str, str]:
    """Map the relative path of each non-hidden file to its size and its mtime or ETag."""
    if is_remote(directory):
        stamps = {
            name[len(directory.path) :].lstrip("/"): f"{info['size']}-{info.get('ETag')}"
            for name, info in _list_objects(directory).items()
        }
    else:
        stamps = {
            name: f"{status.st_size}-{status.st_mtime_ns}"
            for name, status in _walk_files(directory.path)
        }
    return {name: stamps[name] for name in sorted(stamps) if "/." not in f"/{name}"}


def _list_objects(directory: UPath) -> dict[str, Any]:
    return _run_with_retries("listed", directory, lambda path: path.fs.find(path.path, detail=True))


def _walk_files(root: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each file's relative path and status, through symbolic links.

    Data sets are often assembled from links, which fsspec does not follow. Each link is followed
    once, and never to a directory that contains it, so the walk ends whatever cycles there are.
    """
    pending, followed_links = deque([root]), set()
    while pending:
        for parent, directory_names, file_names in os.walk(pending.popleft()):
            directory_names[:] = sorted(name for name in directory_names if name[0] != ".")
            for path in filter(os.path.isfile, (os.path.join(parent, n) for n in file_names)):
                yield os.path.relpath(path, root).replace(os.sep, "/"), os.stat(path)
            for path in filter(os.path.islink, (os.path.join(parent, n) for n in directory_names)):
                link = os.path.realpath(parent), os.path.basename(path)
                is_cycle = any(is_within(ancestor, UPath(path)) for ancestor in UPath(path).parents)
                if link not in followed_links and not is_cycle:
                    followed_links.add(link)
                    pending.append(path)


def list_modification_times(directory: UPath) -> dict[str, float]:
    """Map the name of each object in an S3 `directory` to its POSIX time by the server's clock."""
    return {
        key.rpartition("/")[2]: info["LastModified"].timestamp()
        for key, info in _list_objects(directory).items()
    }


def compute_fingerprint(value: Any) -> str:
    """Return a stable 64-bit hash of a JSON-serializable `value`, in hexadecimal."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
