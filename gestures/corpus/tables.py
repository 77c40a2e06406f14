"""Reads split and label files, in the dialects that spreadsheets and editors write."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context
from gestures.common.text_files import (
    MAX_TABLE_BYTES,
    Row,
    decode_plain_text,
    parse_number,
    parse_table_rows,
    read_bytes_with_limit,
)
from gestures.corpus.take import EMOTIONS, Label

_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    **{name: name for name in ("additional", "exclude")},
}
_ID_HEADERS = ("id", "take", "take id", "name", "file", "filename", "file name", "recording")
_TYPE_HEADERS = ("split", "type", "set", "subset", "partition")
_LABEL_HEADERS = {
    "start": ("start", "start time", "begin", "onset"),
    "end": ("end", "end time", "stop", "offset"),
    "value": ("value", "score", "emotion", "label"),
}


def _read_rows(location: storage.Location) -> list[Row]:
    data = read_bytes_with_limit(location, MAX_TABLE_BYTES)
    with add_error_context(location):
        rows = parse_table_rows(decode_plain_text(data))
    return [
        (line_number, row)
        for line_number, row in rows
        if not (_is_total_row(row) or row[0] == "sep=")
    ]


def _is_total_row(row: list[str]) -> bool:
    """Return whether `row` is a spreadsheet's total row, and not a take named "total"."""
    has_total_label = bool(re.fullmatch(r"(?:grand |sub)?totals?:?", row[0].lower()))
    return has_total_label and not any(cell.lower() in _SPLIT_NAMES for cell in row)


def _find_header(
    rows: list[Row], headers: Sequence[Sequence[str]]
) -> tuple[list[int], list[Row]] | None:
    """Find the header row. Each item of `headers` lists the accepted aliases of one column.

    Returns the column indices and the rows below the header, or None if there is no header.
    """
    for row_index, (_, row) in enumerate(rows[:50]):
        names = [re.sub(r"[\s_]+", " ", cell.lower()).partition("(")[0].strip() for cell in row]
        matches = [[names.index(name) for name in aliases if name in names] for aliases in headers]
        if all(matches):
            return [columns[0] for columns in matches], [
                numbered_row for numbered_row in rows[row_index:] if numbered_row[1] != row
            ]
    return None


def _get_cells(row: list[str], columns: Sequence[int]) -> list[str]:
    return [row[column] if column < len(row) else "" for column in columns]


def read_split(location: storage.Location) -> dict[str, str]:
    """Map take ids to train, val, test, additional or exclude."""
    rows = _read_rows(location)
    split_name_counts = [
        sum(_get_cells(row, [column])[0].lower() in _SPLIT_NAMES for _, row in rows)
        for column in (0, 1)
    ]
    default_columns = [1, 0] if split_name_counts[0] > split_name_counts[1] else [0, 1]
    columns, rows = _find_header(rows, (_ID_HEADERS, _TYPE_HEADERS)) or (default_columns, rows)
    split_by_id: dict[str, str] = {}
    for line_number, row in rows:
        take_id, type_cell = _get_cells(row, columns)
        split_name = _SPLIT_NAMES.get(type_cell.lower())
        if not take_id or not split_name:
            raise InputError(
                f"{location}: line {line_number} must be id,type with a type of train, val, "
                f"test or exclude, not {','.join(row)[:60]!r}"
            )
        if split_by_id.setdefault(take_id, split_name) != split_name:
            raise InputError(f"{location}: line {line_number} assigns {take_id} to a second split")
    if not split_by_id:
        raise InputError(f"{location}: lists no takes")
    return split_by_id


def read_labels(location: storage.Location, emotions: bool) -> list[Label]:
    """Read BEAT's rows of name, start, end, duration and value, or columns named by a header.

    If `emotions` is true, values are emotion indices or names. Otherwise they are scores in [0, 1].
    """
    rows = _read_rows(location)
    columns, rows = _find_header(rows, list(_LABEL_HEADERS.values())) or ([1, 2, 4], rows)
    labels: list[Label] = []
    for line_number, row in rows:
        cells = _get_cells(row, columns)
        start, end, value = map(parse_number, cells)
        if emotions and cells[2].lower() in EMOTIONS:
            value = EMOTIONS.index(cells[2].lower())
        elif not emotions and cells[2].endswith("%"):
            value = parse_number(cells[2][:-1]) / 100
        if (
            not labels
            and math.isnan(start)
            and all(math.isnan(parse_number(cell)) for cell in row[1:])
        ):
            continue  # A title row, or a header with unrecognized names.
        if len(row) <= max(columns):
            raise InputError(
                f"{location}: line {line_number} must be name, start, end, duration, value, or "
                f"match a header of start, end and value, not {','.join(row)[:60]!r}"
            )
        for name, cell, time in zip(("start", "end"), cells, (start, end), strict=False):
            if math.isnan(time):
                raise InputError(
                    f"{location}: line {line_number} has {cell[:30]!r} for its {name}, which "
                    "is not a time such as 1204.5"
                )
        if end < start:
            raise InputError(
                f"{location}: line {line_number} ends at {end:g}, before its start at {start:g}"
            )
        if not (value in range(len(EMOTIONS)) if emotions else 0 <= value <= 1):
            expected = (
                f"an emotion from 0 to {len(EMOTIONS) - 1}" if emotions else "a score from 0 to 1"
            )
            raise InputError(
                f"{location}: line {line_number} contains {cells[2][:30]!r}, "
                f"which is not {expected}"
            )
        labels.append(Label(value, start, end))
    if not labels:
        raise InputError(f"{location}: contains no rows of name, start, end, duration, value")
    return sorted(labels, key=lambda label: label.start)


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Encode `rows` as CSV, escaping cells that a spreadsheet would evaluate as formulas."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(
        [
            f"'{cell}" if isinstance(cell, str) and cell[:1] in tuple("=+-@\t\r") else cell
            for cell in row
        ]
        for row in rows
    )
    return buffer.getvalue().encode()
