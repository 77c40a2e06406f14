"""The record of what a run or sweep trains, which decides whether a command may resume it."""

import json
import uuid
from typing import Any

from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError
from gestures.common.settings import flatten_mapping

FORMAT_VERSION = 1
RUN_RECORD_FILE = "run.json"

type Record = dict[str, Any]  # Keys: format_version, id, identity, device, and optionally presets.


def read_record(path: UPath) -> Record | None:
    return storage.read_versioned_json(path, FORMAT_VERSION) if storage.exists(path) else None


def create_record(path: UPath, identity: dict[str, Any], **fields: object) -> Record:
    record = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex[:16], "identity": identity}
    storage.write_json(path, record | fields)
    return record | fields


def check_identity(
    directory: UPath, stored: dict[str, Any], requested: dict[str, Any], mutable_key: str
) -> None:
    """Raise `InputError` with the differences between two identities, ignoring `mutable_key`."""
    old, new = flatten_mapping(stored), flatten_mapping(json.loads(json.dumps(requested)))
    if keys := [key for key in old | new if old.get(key) != new.get(key) and key != mutable_key]:
        # Another generator or initial model explains every other difference.
        differences = "; ".join(
            f"{key.removeprefix('config.')} was {old.get(key)} and is now {new.get(key)}"
            for key in [key for key in keys if key in ("generator", "init")] or keys[:4]
        )
        raise InputError(
            f"{directory}: holds a different run ({differences}); choose another --out"
        )
