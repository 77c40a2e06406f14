"""The messages of a stream, as docs/streaming.md describes them."""

import json
import struct
from enum import IntEnum
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from starlette.types import Send

from gestures.common.errors import InputError, add_error_context
from gestures.common.settings import Settings
from gestures.inference.incremental_decoding import SAMPLE_TYPES, Encoding
from gestures.serving.limits import MAX_DETAIL_CHARACTERS

MAX_TEXT_BYTES = 256 << 10
# Per message, and per stream ahead of its audio. This is about half an hour of speech.
MAX_WORDS = 5000
_MAX_CHARACTERS = 10_000
_MAX_WORD_CHARACTERS = 200

_Seconds = Annotated[float, Field(gt=-1e6, lt=1e6)]
_Index = Annotated[int, Field(ge=0, lt=1 << 30)]
_Word = tuple[str, _Seconds, _Seconds]


class CloseCode(IntEnum):
    """WebSocket close codes. Those from 4000 are an HTTP status plus 4000."""

    INTERNAL_ERROR = 1011
    RESTART = 1012
    OVERLOADED = 1013
    MALFORMED = 4400
    UNAUTHORIZED = 4401
    MODEL_NOT_FOUND = 4404
    TIMEOUT = 4408
    TOO_LARGE = 4413


class StreamClosedError(Exception):
    def __init__(self, code: CloseCode, detail: str):
        self.code, self.detail = code, detail


class Start(Settings):
    rate: Annotated[int, Field(ge=4000, le=192_000)] = 16_000
    encoding: Encoding = "s16"
    key: str | None = None
    bones: Literal["model", "vrm"] = "model"
    speaker: str | int | None = None
    seed: int = 0
    intensity: float = 1
    joints: str | tuple[str, ...] | None = None
    in_place: bool = False
    smooth: bool = False
    pose: list[float] | None = None
    utterance: _Index = 0
    frame: _Index = 0

    @property
    def bytes_per_second(self) -> int:
        return self.rate * SAMPLE_TYPES[self.encoding].itemsize


class Words(Settings):
    words: list[_Word] | None = None


class Text(Settings):
    pieces: list[_Word] | None = None
    at: _Seconds | None = None


class Flush(Settings):
    pass


class Interrupt(Settings):
    time: Annotated[float, Field(ge=0, lt=1e6)] | None = None
    utterance: _Index | None = None
    pose: list[float] | None = None


class Ping(Settings):
    pass


_MESSAGE_CLASSES = {
    cls.__name__.lower(): cls for cls in (Start, Words, Text, Flush, Interrupt, Ping)
}


def decode_message(text: str) -> Settings:
    if len(text) > MAX_TEXT_BYTES or len(text.encode()) > MAX_TEXT_BYTES:
        raise StreamClosedError(
            CloseCode.TOO_LARGE, f"a text message is over {MAX_TEXT_BYTES >> 10} KiB"
        )
    try:
        fields = json.loads(text)
    except ValueError, RecursionError:
        raise InputError("a text message must be JSON; send audio as binary") from None
    message_type = fields.pop("type", None) if isinstance(fields, dict) else None
    if not isinstance(message_type, str) or message_type not in _MESSAGE_CLASSES:
        raise InputError(
            f"a message must be an object whose type is one of {', '.join(_MESSAGE_CLASSES)}"
        )
    for name in ("words", "pieces"):  # Before validation, whose cost grows with the count.
        if isinstance(entries := fields.get(name), list) and len(entries) > MAX_WORDS:
            raise StreamClosedError(
                CloseCode.TOO_LARGE, f"{message_type}: has over {MAX_WORDS:,} {name}"
            )
    with add_error_context(message_type):
        message = _MESSAGE_CLASSES[message_type].parse(fields)
    words = message.words if isinstance(message, Words) else None
    if any(len(word[0]) > _MAX_WORD_CHARACTERS for word in words or ()):
        raise StreamClosedError(
            CloseCode.TOO_LARGE, f"words: a word is over {_MAX_WORD_CHARACTERS} characters"
        )
    pieces = message.pieces if isinstance(message, Text) else None
    if sum(len(piece[0]) for piece in pieces or ()) > _MAX_CHARACTERS:
        raise StreamClosedError(
            CloseCode.TOO_LARGE, f"text: is over {_MAX_CHARACTERS:,} characters"
        )
    return message


def encode_event(message_type: str, **fields: Any) -> str:
    return json.dumps({"type": message_type, **fields})


def encode_frames(utterance: int, first_frame: int, poses: np.ndarray) -> bytes:
    return struct.pack("<3I", utterance, first_frame, len(poses)) + poses.astype("<f4").tobytes()


async def send_close(send: Send, close_error: StreamClosedError) -> None:
    """Send the detail in an `error` message first, because a close reason holds only 123 bytes."""
    error = encode_event(
        "error", code=close_error.code, detail=close_error.detail[:MAX_DETAIL_CHARACTERS]
    )
    await send({"type": "websocket.send", "text": error})
    await send({"type": "websocket.close", "code": int(close_error.code), "reason": ""})
