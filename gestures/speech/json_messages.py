"""JSON responses of speech services: a single value, JSON Lines or server-sent events."""

import base64
import json
import re
from typing import Any

from gestures.common.errors import InputError

_MAX_VALUES = 2_000_000  # A parsed value needs up to 100 times the memory of its text.
_SEPARATOR = re.compile(r"(?:\s++|data:|\[DONE\])*+")


def is_json_like(prefix: str) -> bool:
    """Distinguish JSON from plain text that starts with a bracket, as in "[laughs] Well"."""
    return bool(re.match(r"""\s*(?:data:\s*)?(?:\{|\[\s*(?:[\[\]{"']|$))""", prefix))


def parse_messages(text: str) -> list[Any]:
    """Parse consecutive JSON values. Top-level lists are flattened into the result."""
    if sum(map(text.count, ",[{")) > _MAX_VALUES:
        raise InputError(f"contains over {_MAX_VALUES:,} JSON values")
    decoder, offset = json.JSONDecoder(), 0
    values: list[Any] = []
    try:
        while (separator := _SEPARATOR.match(text, offset)) and separator.end() < len(text):
            value, offset = decoder.raw_decode(text, separator.end())
            if not isinstance(value, dict | list):
                raise json.JSONDecodeError("Expecting an object or a list", text, separator.end())
            values += value if isinstance(value, list) else [value]
    except json.JSONDecodeError as error:
        raise InputError(f"is not valid JSON: line {error.lineno}: {error.msg}") from None
    except RecursionError, ValueError:
        raise InputError("is JSON with too deep a nesting, or too long a number") from None
    return values


def extract_audio(message: Any) -> bytes:
    """Decode the base64 audio chunk of an ElevenLabs message. Return b"" if it has none."""
    encoded = isinstance(message, dict) and (message.get("audio_base64") or message.get("audio"))
    try:
        return base64.b64decode(encoded, validate=True) if isinstance(encoded, str) else b""
    except ValueError:
        return b""
