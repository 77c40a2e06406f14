"""Shared parsing for user-written text files: size limits, table rows and numbers."""

import csv
import io
import math
import re

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context

MAX_TABLE_BYTES = 8 << 20

type Row = tuple[int, list[str]]  # (line number, cells)

_MAX_ROWS, _MAX_CELLS = 500_000, 2_000_000
_TIMESTAMP = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):(\d{1,2}(?:\.\d+)?)")


def check_size(size: int, limit: int) -> None:
    if size > limit:
        limit_text = f"{limit >> 20} MB" if limit >> 20 else f"{limit >> 10} KB"
        raise InputError(f"is larger than the limit of {limit_text}")


def read_bytes_with_limit(location: storage.Location, limit: int) -> bytes:
    """Read a file's bytes. A file of more than `limit` bytes is rejected before it is read."""
    path = storage.resolve_path(location)
    if storage.exists(path):
        with add_error_context(location):
            check_size(path.fs.size(path.path), limit)
    try:
        return storage.read_bytes(location)
    except MemoryError:
        raise InputError(f"{location}: does not fit in this machine's memory") from None


def decode_plain_text(data: bytes) -> str:
    """Decode a plain text file. Office documents, PDF, RTF and binary data are rejected."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF", b"{\\rtf")):
        raise InputError("is a document or a workbook; save it as plain text or CSV")
    text = storage.decode_text(data).rstrip("\0\x1a")
    if re.search(r"[\0-\x08]", text):
        raise InputError("is not a text file, or is UTF-16 without a byte order mark")
    return text


def parse_table_rows(text: str) -> list[Row]:
    """Parse delimited text, dropping comments, empty rows and empty columns."""
    check_size(len(text), MAX_TABLE_BYTES)
    if text.count("\n") > _MAX_ROWS:
        raise InputError(f"has over {_MAX_ROWS:,} lines")
    lines = [line for line in text.split("\n") if line.strip() and line[0] != "#"][:1000] or [""]
    # A comma may be a decimal separator, so any other delimiter on most lines takes precedence.
    line_counts = {symbol: sum(symbol in line for line in lines) for symbol in "\t;|,"}
    delimiter = max(line_counts, key=lambda symbol: min(line_counts[symbol], len(lines) // 2 + 1))
    if text.count(delimiter) > _MAX_CELLS:
        raise InputError(f"has over {_MAX_CELLS:,} cells")
    rows = _split_rows(text, delimiter, csv.QUOTE_MINIMAL)
    if any("\n" in cell and delimiter in cell for _, row in rows for cell in row):
        # A literal quotation mark was parsed as CSV quoting, and merged several rows into a cell.
        rows = _split_rows(text, delimiter, csv.QUOTE_NONE)
    rows = [(line_number, [cell.strip() for cell in row]) for line_number, row in rows]
    rows = [(line_number, row) for line_number, row in rows if any(row) and not _is_comment(row)]
    used_columns = {index for _, row in rows for index, cell in enumerate(row) if cell}
    return [
        (line_number, [cell for index, cell in enumerate(row) if index in used_columns])
        for line_number, row in rows
    ]


def _split_rows(text: str, delimiter: str, quoting: int) -> list[Row]:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=quoting,  # type: ignore[arg-type]
    )
    try:
        return [(reader.line_num, row) for row in reader]
    except csv.Error as error:
        if quoting != csv.QUOTE_NONE:
            return _split_rows(text, delimiter, csv.QUOTE_NONE)
        raise InputError(f"is not a table: {error}") from None


def _is_comment(row: list[str]) -> bool:
    """A data cell may also start with `#`, as in a row number header or the word "#1"."""
    return row[0].startswith("#") and (row[0].startswith("# ") or not any(row[1:]))


def parse_number(cell: str) -> float:
    """Parse a number with a decimal point or comma, or `[h:]m:s` as seconds. NaN if invalid."""
    cell = cell.strip().removeprefix("'").replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if match := _TIMESTAMP.fullmatch(cell):
        return round(3600 * int(match[1] or 0) + 60 * int(match[2]) + float(match[3]), 9)
    try:
        value = float(cell)
    except ValueError:
        return math.nan
    return value if math.isfinite(value) and "_" not in cell else math.nan
