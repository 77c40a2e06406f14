"""Formats a report's scores as table cells, for the CSV file, the HTML page and the terminal."""

import math
from dataclasses import dataclass
from typing import Any

type ReportContent = dict[str, Any]  # The content of report.json.


@dataclass(frozen=True)
class Cell:
    value: str
    interval: str = ""
    has_too_few_samples: bool = False


def format_row_label(row: dict[str, Any]) -> str:
    return f"{row['name']}, smoothed" if row["smoothed"] else row["name"]


def format_cells(content: ReportContent, key: str) -> list[Cell]:
    """Format metric `key` for every row, with the same number of decimals."""
    scores = [row["scores"].get(key) for row in content["rows"]]
    magnitudes = (abs(score["value"]) for score in scores if score)
    min_magnitude = min((magnitude for magnitude in magnitudes if magnitude > 1e-4), default=1)
    decimals = min(max(2 - math.floor(math.log10(min_magnitude)), 0), 3)

    def format_cell(score: dict[str, Any]) -> Cell:
        value, low, high = (score[name] for name in ("value", "low", "high"))
        interval = "" if low == high else f"{low:z.{decimals}f} to {high:z.{decimals}f}"
        return Cell(f"{value:z.{decimals}f}", interval, score["too_few"])

    return [format_cell(score) if score else Cell("–") for score in scores]


def make_csv_rows(content: ReportContent) -> list[list[object]]:
    """Every row includes the protocol, so that rows from different reports are distinguishable."""
    protocol, keys = content["protocol"], [metric["key"] for metric in content["measures"]]
    protocol_columns = {
        **{name: protocol[name] for name in ("split", "take_count", "seconds", "seed")},
        "official": protocol["official"]["name"],
        "approximate": bool(protocol["official"]["caveat"]),
        "lower_body": protocol["official"]["lower_body"],
        "extractor_sha256": (protocol["extractor"] or {}).get("sha256", ""),
    }
    suffixes = {"value": "", "low": "_low", "high": "_high"}
    score_columns = [key + suffix for key in keys for suffix in suffixes.values()]
    table: list[list[object]] = [
        ["name", "kind", "smoothed", *score_columns, "too_few", *protocol_columns]
    ]
    for row in content["rows"]:
        scores, identifiers = row["scores"], (row["name"], row["kind"], row["smoothed"])
        values = [scores.get(key, {}).get(field) for key in keys for field in suffixes]
        flagged_keys = " ".join(key for key, score in scores.items() if score["too_few"])
        table.append([*identifiers, *values, flagged_keys, *protocol_columns.values()])
    return table
