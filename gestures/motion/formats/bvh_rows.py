"""Block-wise parser and writer for the frame rows of a BVH file."""

import io
from collections.abc import Callable

import numpy as np

from gestures.common.errors import InputError
from gestures.motion.clip import MAX_FRAMES, MAX_JOINT_FRAMES

_MAX_VALUE = 1e9
_BLOCK_BYTES = 1 << 20
_VALUES_PER_BLOCK = 1 << 15
_PADDING = b" \t\r\n\0\x1a"


def parse_rows(
    data: bytes,
    start: int,
    column_count: int,
    joint_count: int,
    decimal_comma: bool,
    notify: Callable[[str], None],
) -> np.ndarray:
    """Parse `data[start:]` into a (frames, column_count) float32 array.

    With `decimal_comma`, commas are decimal separators.
    """
    end = len(data)
    while end > start and not (
        stripped := data[max(end - _BLOCK_BYTES, start) : end].rstrip(_PADDING)
    ):
        end = max(end - _BLOCK_BYTES, start)
    if end == start:
        return np.empty((0, column_count), np.float32)
    end = max(end - _BLOCK_BYTES, start) + len(stripped)
    last_newline = data.rfind(b"\n", start, end)
    if (
        last_newline >= 0
        and end - last_newline < _BLOCK_BYTES
        and len(data[last_newline:end].split()) < column_count
    ):
        notify("the last row is truncated and was dropped")
        end = last_newline

    max_rows = min(data.count(b"\n", start, end) + 1, (end - start + 1) // (2 * column_count))
    # A joint without channels uses no bytes in a row but the same memory as any other joint.
    if max_rows > MAX_FRAMES or max_rows * joint_count > min(
        MAX_JOINT_FRAMES, max(end - start, MAX_JOINT_FRAMES // 20)
    ):
        raise InputError(f"is too large: it has {max_rows:,} frames of {joint_count} joints")
    values, row_count = np.empty((max_rows, column_count), np.float32), 0
    while start < end:
        stop = data.find(b"\n", start + _BLOCK_BYTES, end)
        stop = end if stop < 0 else stop + 1
        if stop - start > 3 * _BLOCK_BYTES:
            raise InputError("the MOTION data is not one frame per line")
        block = data[start:stop].replace(b",", b".") if decimal_comma else data[start:stop]
        if not block.isspace():
            rows = _parse_block(block, column_count)
            if rows is None:
                raise _make_row_error(block, column_count, data.count(b"\n", 0, start) + 1)
            values[row_count : row_count + len(rows)] = rows
            row_count += len(rows)
        start = stop
    return values[:row_count]


def _parse_block(block: bytes, column_count: int) -> np.ndarray | None:
    """Parse rows into a (rows, column_count) array, or return None if any row is invalid.

    Arrow takes two thirds of the time of `numpy.loadtxt`, and releases the GIL.
    """
    import pyarrow as pa  # Imported lazily: generation only writes BVH.
    import pyarrow.compute as pc

    lines = [line for line in map(bytes.strip, block.splitlines()) if line]
    # `pa.array` and `to_numpy` would import pandas, which takes longer than reading most files.
    line_offsets = np.cumsum([0, *map(len, lines)], dtype=np.int32)
    rows = pa.StringArray.from_buffers(
        len(lines), *map(pa.py_buffer, (line_offsets, b"".join(lines)))
    )
    tokens = pc.ascii_split_whitespace(rows)
    try:
        numbers = np.from_dlpack(tokens.values.cast(pa.float64()))
    except pa.ArrowInvalid, UnicodeDecodeError:
        return None
    rows_complete = (np.diff(np.from_dlpack(tokens.offsets)) == column_count).all()
    in_range = numbers.min() > -_MAX_VALUE and numbers.max() < _MAX_VALUE
    return numbers.reshape(-1, column_count) if rows_complete and in_range else None


def _make_row_error(block: bytes, column_count: int, first_line: int) -> InputError:
    for line_number, line in enumerate(block.split(b"\n"), start=first_line):
        tokens = line.split()
        if tokens and len(tokens) != column_count:
            return InputError(
                f"line {line_number} has {len(tokens)} values, "
                f"but the skeleton has {column_count} channels"
            )
        if invalid_tokens := [token for token in tokens if not _is_number(token)]:
            excerpt = invalid_tokens[0][:20].decode(errors="replace")
            return InputError(
                f"line {line_number} contains {excerpt}, which is not a number below {_MAX_VALUE:g}"
            )
    return InputError("the MOTION section must contain only rows of numbers")


def _is_number(token: bytes) -> bool:
    try:
        return abs(float(token)) < _MAX_VALUE and b"_" not in token
    except ValueError:
        return False


def _make_digit_table(template: str, count: int = 1000) -> np.ndarray:
    """Format `range(count)` as four ASCII bytes per uint32. `~` marks padding, removed later."""
    text = "".join(template.format(value) for value in range(count))
    return np.frombuffer(text.replace("~", "\0").encode(), np.uint32)


_LEADING_DIGITS, _INNER_DIGITS, _FIRST_DECIMALS = (
    _make_digit_table("{:~>4}"),
    _make_digit_table("~{:03}"),
    _make_digit_table(".{:03}"),
)
_LAST_DECIMALS, _ROW_END = _make_digit_table("{:02} ~", 100), _make_digit_table("{:02}\n~", 100)
_MINUS = np.frombuffer(b"-\0\0\0", np.uint32)[0]


def encode_rows(header: bytes, values: np.ndarray) -> bytes:
    """Return `header` followed by (frames, columns) `values` as text with five decimals.

    Looking up three-digit groups in tables is ten times faster than formatting each number.
    """
    max_magnitude = np.maximum(values.max(initial=0), -values.min(initial=0))
    if not max_magnitude < _MAX_VALUE:
        raise InputError(f"the motion contains a value that is not a number below {_MAX_VALUE:g}")
    group_count = (len(str(int(max_magnitude) + 1)) + 2) // 3
    output = io.BytesIO()
    output.write(header)
    rows_per_block = max(_VALUES_PER_BLOCK // values.shape[1], 1)
    for start in range(0, len(values), rows_per_block):
        scaled = np.rint(values[start : start + rows_per_block].astype(np.float64) * 1e5).astype(
            np.int64
        )
        integer_part, decimals = np.divmod(abs(scaled), 100_000)
        first_decimals, last_decimals = np.divmod(decimals, 100)
        packed_text = np.empty((*scaled.shape, group_count + 2), np.uint32)
        packed_text[..., -2], packed_text[..., -1] = (
            _FIRST_DECIMALS[first_decimals],
            _LAST_DECIMALS[last_decimals],
        )
        packed_text[:, -1, -1] = _ROW_END[last_decimals[:, -1]]
        for group in reversed(range(group_count)):
            has_digits = (integer_part > 0) | (group == group_count - 1)
            integer_part, digits = np.divmod(integer_part, 1000)
            packed_text[..., group] = np.where(
                integer_part > 0, _INNER_DIGITS[digits], _LEADING_DIGITS[digits] * has_digits
            )
        packed_text[..., 0] |= _MINUS * (scaled < 0)
        output.write(packed_text.tobytes().translate(None, b"\0"))
    return output.getvalue()
