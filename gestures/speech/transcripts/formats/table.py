"""Tables with text, start and end columns: CSV, GENEA's TSV and Whisper's TSV."""

import math
import re
import unicodedata
from typing import NamedTuple

from gestures.common.errors import InputError
from gestures.common.text_files import Row, parse_number, parse_table_rows
from gestures.speech.transcripts.cues import Cue, Transcript

_COLUMN_ALIASES = {
    "text": ("word", "words", "text", "token", "label", "transcript", "content", "value"),
    "start": ("start", "begin", "onset", "from", "tmin", "xmin"),
    "end": ("end", "stop", "finish", "offset", "to", "tmax", "xmax"),
    "duration": ("duration", "dur", "length"),
    "tier": ("type", "tier"),
}
_UNIT_ALIASES = {
    **dict.fromkeys(["s", "sec", "secs", "seconds"], "s"),
    **dict.fromkeys(["ms", "msec", "millis", "milliseconds"], "ms"),
    "ticks": "ticks",
}
_MISSING_VALUES = ("", "nan", "na", "n/a", "#n/a", "null", "none", "-")
_GROUPED_INTEGER = re.compile(r"\d{1,3}([,. '’\xa0\u202f])\d{3}(?:\1\d{3})*")
_SAMPLE_ROW_COUNT = 50


class _Layout(NamedTuple):
    columns: dict[str, int]
    first_data_row: int
    unit: str | None = None
    header: list[str] | None = None


def is_table(text: str) -> bool:
    return _detect_layout(_parse_rows(text[:20_000])) is not None


def parse_table(text: str) -> Transcript:
    rows = _parse_rows(text)
    layout = _detect_layout(rows)
    if layout is None:
        raise InputError("is not a table of word, start and end")
    header, rows = layout.header, rows[layout.first_data_row :]
    records = [
        (line_number, {name: row[i] if i < len(row) else "" for name, i in layout.columns.items()})
        for line_number, row in rows
        if row != header
    ]
    is_phrase = not (header and "word" in header[layout.columns["text"]].lower())
    # Extra cells are ignored only after a final column of single words, where they are comments.
    if header and (is_phrase or layout.columns["text"] < len(header) - 1):
        for line_number, row in rows:
            if any(row[len(header) :]):
                raise InputError(
                    f"line {line_number} has more cells than the header; "
                    "quote cells that contain commas"
                )
    tiers = [unicodedata.normalize("NFKC", cells.get("tier", "")).lower() for _, cells in records]
    if {"word", "words"} & set(tiers):
        records = [record for record, tier in zip(records, tiers, strict=True) if "word" in tier]
    if _has_totals_row(records):
        records.pop()
    times = [cells.get(name, "") for _, cells in records for name in ("start", "end", "duration")]
    # In a table that contains "950", "1,200" is 1200. "0,950" or "1,2" implies a decimal comma.
    has_grouping = any(time.isdigit() and len(time) == 3 for time in times) and all(
        time.isdigit() or (_GROUPED_INTEGER.fullmatch(time) and time[0] != "0")
        for time in times
        if time
    )
    cues = [_parse_cue(*record, has_grouping)._replace(is_phrase=is_phrase) for record in records]
    if layout.unit or any(":" in time for time in times):
        return Transcript(cues, (layout.unit or "s",))
    is_whisper = header == ["start", "end", "text"] and all(map(str.isdigit, filter(None, times)))
    return Transcript(cues, ("ms", "s") if is_whisper else ("s", "ms"))


def _parse_rows(text: str) -> list[Row]:
    """Parse delimited rows, and fall back to the space-separated columns that some tools write."""
    rows = parse_table_rows(text)
    if _detect_layout(rows):
        return rows
    rows = list(enumerate(map(str.split, text.split("\n")), start=1))
    return [
        (
            line_number,
            [*row[:2], " ".join(row[2:])] if len(row) > 3 and _has_interval(row, 0) else row,
        )
        for line_number, row in rows
        if row
    ]


def _has_totals_row(records: list[tuple[int, dict[str, str]]]) -> bool:
    """Whether the last row holds a spreadsheet's column sums, and not the spoken word "total"."""
    if len(records) < 3 or not re.fullmatch(r"(?i)(?:grand )?totals?:?", records[-1][1]["text"]):
        return False
    names = [name for name in ("start", "end", "duration") if records[-1][1].get(name)]
    columns = ([parse_number(cells[name]) for _, cells in records] for name in names)
    return bool(names) and all(abs(sum(values) - total) < 0.01 for *values, total in columns)


def _has_interval(row: list[str], start_column: int) -> bool:
    return len(row) > start_column + 1 and parse_number(row[start_column]) <= parse_number(
        row[start_column + 1]
    )


def _detect_layout(rows: list[Row]) -> _Layout | None:
    sample_rows = [row for _, row in rows[:_SAMPLE_ROW_COUNT]]
    for index, row in enumerate(sample_rows):
        columns, unit = _parse_header(row)
        if not {"text", "start"} <= set(columns) or (len(columns) <= 2 and len(row) != 2):
            continue
        # A sentence can also contain the column names, but has no numbers in the rows below it.
        starts = (cell for row in sample_rows[index + 1 :] for cell in row[columns["start"] :][:1])
        if len(row) == len(columns) > 2 or any(
            not math.isnan(parse_number(cell)) for cell in starts
        ):
            return _Layout(columns, index + 1, unit, row)
    for text_column, start_column in ((2, 0), (0, 1)):
        timed_rows = [r for r in sample_rows if len(r) <= 4 and _has_interval(r, start_column)]
        has_text = any(
            len(row) > 2 and math.isnan(parse_number(row[text_column])) for row in timed_rows
        )
        if has_text and 2 * len(timed_rows) >= len(sample_rows):
            index = next(i for i, row in enumerate(sample_rows) if not _is_title(row, start_column))
            if index and _parse_header(row := sample_rows[index - 1])[0].get("tier") == text_column:
                raise InputError(f"has no column of words; its header is {','.join(row)[:60]!r}")
            columns = {"text": text_column, "start": start_column, "end": start_column + 1}
            return _Layout(columns, index)
    return None


def _is_title(row: list[str], start_column: int) -> bool:
    times = row[start_column : start_column + 2]
    is_untimed_word = (
        len(row) > 2 and any(row[1:]) and all(time.lower() in _MISSING_VALUES for time in times)
    )
    return not is_untimed_word and all(math.isnan(parse_number(time)) for time in times)


def _parse_header(row: list[str]) -> tuple[dict[str, int], str | None]:
    """Return the column index of each field, and the unit in a name like `start_ms`."""
    names, unit = [], None
    for cell in row[:100]:
        parts = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell[:60]).lower())
        terms = [part for part in parts if part not in _UNIT_ALIASES and part not in ("time", "in")]
        names.append(
            terms[-1].removesuffix("time") if terms and terms[:-1] in ([], ["word"]) else ""
        )
        if names[-1] in _COLUMN_ALIASES["start"]:
            unit = next((_UNIT_ALIASES[part] for part in parts if part in _UNIT_ALIASES), None)
    columns = {
        field: indices[0]
        for field, aliases in _COLUMN_ALIASES.items()
        if (indices := [names.index(alias) for alias in aliases if alias in names])
    }
    return columns, unit


def _parse_cue(line_number: int, cells: dict[str, str], has_grouping: bool) -> Cue:
    def parse_time(field: str) -> float | None:
        cell = cells.get(field, "")
        if cell.lower() in _MISSING_VALUES:
            return None
        value = parse_number(re.sub(r"\D", "", cell) if has_grouping else cell)
        if math.isnan(value):
            raise InputError(
                f"line {line_number} has '{cell[:30]}' for its {field}, which is not a time"
            )
        return value

    start, end = parse_time("start"), parse_time("end")
    if end is None and start is not None and (duration := parse_time("duration")) is not None:
        end = start + duration
    if start is not None and end is not None and end < start:
        raise InputError(f"line {line_number} ends at {end:g}, before its start at {start:g}")
    return Cue(cells["text"], start, end)
