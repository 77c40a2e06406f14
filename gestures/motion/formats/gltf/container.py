"""The GLB container. The JSON document is kept as parsed, so unknown fields are preserved."""

import json
import struct
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt

from gestures.common.errors import InputError
from gestures.common.settings import Settings

MAGIC = b"glTF"
MAX_JSON_BYTES = 32 << 20
MAX_OBJECTS = 1_000_000  # Arrays and objects in the JSON. A typical character has thousands.
MAX_NODES = 50_000
ARRAY_BUFFER, ELEMENT_ARRAY_BUFFER = 34962, 34963  # Values of `bufferView.target`.

_HEADER, _CHUNK = struct.Struct("<4sII"), struct.Struct("<I4s")
_COMPONENT_DTYPES = {5120: "<i1", 5121: "<u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC3": 3, "VEC4": 4, "MAT4": 16}


class GltfObject(Settings):
    """Base class for glTF JSON objects. Undeclared fields are ignored."""

    model_config = ConfigDict(extra="ignore")


class _Resource(GltfObject):
    uri: str | None = None


class _Document(GltfObject):
    buffers: list[_Resource] = Field(default=[], fail_fast=True)
    images: list[_Resource] = Field(default=[], fail_fast=True)
    nodes: list[dict] = Field(default=[], max_length=MAX_NODES, fail_fast=True)
    bufferViews: list[dict] = Field(default=[], fail_fast=True)
    accessors: list[dict] = Field(default=[], fail_fast=True)
    animations: list[dict] = Field(default=[], fail_fast=True)


class _Accessor(GltfObject):
    bufferView: NonNegativeInt
    byteOffset: NonNegativeInt = 0
    componentType: int
    count: PositiveInt
    type: str
    sparse: None = None


class _BufferView(GltfObject):
    buffer: NonNegativeInt
    byteOffset: NonNegativeInt = 0
    byteLength: PositiveInt
    byteStride: int = Field(default=0, ge=0, le=252)


def get_item(items: list[Any], index: int, item_type: str) -> Any:
    if not 0 <= index < len(items):
        raise InputError(f"refers to {item_type} {index}, which does not exist")
    return items[index]


@dataclass
class Glb:
    document: dict[str, Any] = field(
        default_factory=lambda: {"asset": {"version": "2.0", "generator": "gestures"}}
    )
    binary_parts: list[bytes] = field(default_factory=list)  # Concatenated to form the BIN chunk.

    @classmethod
    def decode(cls, data: bytes) -> Self:
        if data[:4] != MAGIC or len(data) < _HEADER.size:
            raise InputError("is not a binary glTF file (.glb, .vrm or .vrma)")
        _, version, length = _HEADER.unpack_from(data)
        if version != 2:
            raise InputError(f"is glTF {version}; only version 2 is supported")
        if length > len(data):
            raise InputError(f"is truncated: it has {len(data):,} of its {length:,} bytes")
        text, remainder = _split_chunk(memoryview(data)[_HEADER.size : length], b"JSON")
        if len(text) > MAX_JSON_BYTES or sum(map(bytes(text).count, b"[{")) > MAX_OBJECTS:
            raise InputError(
                f"the JSON chunk is over {MAX_JSON_BYTES >> 20} MB or {MAX_OBJECTS:,} items"
            )
        try:
            document = json.loads(bytes(text))
            # Python's parser accepts NaN, but glTF loaders do not.
            json.dumps(document, allow_nan=False)
        except ValueError, RecursionError:
            raise InputError("is corrupt: the JSON chunk cannot be parsed") from None
        parsed = _Document.parse(document)
        for resource in parsed.buffers + parsed.images:
            if resource.uri is not None and not resource.uri.startswith("data:"):
                raise InputError(
                    f"refers to another file ({resource.uri[:60]}); embed all resources"
                )
        if not parsed.buffers:
            return cls(document)
        if parsed.buffers[0].uri is not None:
            raise InputError("stores buffer 0 in a data URI; export it again as binary glTF")
        return cls(document, [bytes(_split_chunk(remainder, b"BIN\0")[0])])

    def encode(self) -> bytes:
        size = sum(map(len, self.binary_parts))
        buffers = self.document.setdefault("buffers", [])
        buffers[:1] = [(buffers[0] if buffers else {}) | {"byteLength": size}]
        text = json.dumps(self.document, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 4)
        padded_size = size + -size % 4
        length = _HEADER.size + 2 * _CHUNK.size + len(text) + padded_size
        if length >= 1 << 32:
            raise InputError("would exceed the GLB size limit of 4 GiB")
        return b"".join(
            [
                _HEADER.pack(MAGIC, 2, length),
                _CHUNK.pack(len(text), b"JSON"),
                text,
                _CHUNK.pack(padded_size, b"BIN\0"),
                *self.binary_parts,
                bytes(padded_size - size),
            ]
        )

    def add_object(self, collection: str, entry: dict[str, Any]) -> int:
        """Append `entry` to the top-level array `collection`, and return its index."""
        self.document.setdefault(collection, []).append(entry)
        return len(self.document[collection]) - 1

    def add_array(
        self, values: np.ndarray, target: int | None = None, with_bounds: bool = False
    ) -> int:
        """Append (count, components) `values` to the buffer, and return the accessor index."""
        start = sum(map(len, self.binary_parts))
        self.binary_parts += [bytes(-start % 4), values.tobytes()]
        view = {"buffer": 0, "byteOffset": start + -start % 4, "byteLength": values.nbytes}
        accessor = {
            "bufferView": self.add_object(
                "bufferViews", view | ({"target": target} if target else {})
            ),
            "componentType": next(
                code for code, dtype in _COMPONENT_DTYPES.items() if values.dtype == dtype
            ),
            "count": len(values),
            "type": next(
                name
                for name, component_count in _COMPONENT_COUNTS.items()
                if component_count == values.shape[1]
            ),
        }
        if with_bounds:
            accessor |= {"min": values.min(0).tolist(), "max": values.max(0).tolist()}
        return self.add_object("accessors", accessor)

    def read_accessor(self, index: int, component_count: int) -> np.ndarray:
        """Read accessor `index` as (count, `component_count`) floats. Integers are normalized."""
        accessor = _Accessor.parse(get_item(self.document.get("accessors", []), index, "accessor"))
        views = self.document.get("bufferViews", [])
        view = _BufferView.parse(get_item(views, accessor.bufferView, "buffer view"))
        if view.buffer or not self.binary_parts:
            raise InputError(f"accessor {index} is compressed or stored outside the BIN chunk")
        try:
            dtype = np.dtype(_COMPONENT_DTYPES[accessor.componentType])
            data = memoryview(self.binary_parts[0])[
                view.byteOffset : view.byteOffset + view.byteLength
            ]
            strides = (view.byteStride or component_count * dtype.itemsize, dtype.itemsize)
            if _COMPONENT_COUNTS[accessor.type] != component_count or not len(data):
                raise ValueError
            values = np.ndarray(
                (accessor.count, component_count), dtype, data, accessor.byteOffset, strides
            )
        except KeyError, TypeError, ValueError, OverflowError:
            raise InputError(
                f"is corrupt: accessor {index} does not match its buffer view"
            ) from None
        if dtype.kind != "f":
            return (values / np.iinfo(dtype).max).clip(-1).astype(np.float32)
        if not np.isfinite(values).all():
            raise InputError(f"accessor {index} contains a value that is not a finite number")
        return values.copy()


def _split_chunk(data: memoryview, expected_type: bytes) -> tuple[memoryview, memoryview]:
    length, actual_type = _CHUNK.unpack_from(data) if len(data) >= _CHUNK.size else (0, b"")
    end = _CHUNK.size + length
    if actual_type != expected_type or end > len(data):
        raise InputError(
            f"is corrupt: the {expected_type.decode().strip(chr(0))} chunk is missing or truncated"
        )
    return data[_CHUNK.size : end], data[end:]
