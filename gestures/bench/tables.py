"""Formats benchmark results as Markdown tables that are also readable as plain text."""

from collections.abc import Sequence
from typing import Any

_BASELINES = {"python": "plain", "step": "plain step"}


def format_results(results: dict[str, Any]) -> str:
    machine, measurements = results["machine"], results["measurements"]
    heading = (
        f"{machine['processor']} ({', '.join(machine['features'])}), {machine['cores']} cores, "
        f"{machine['threads']} threads, {machine['gpu'] or 'no GPU'}."
    )
    if yardsticks := [row["yardstick"] for row in measurements]:
        heading += f" Y, the yardstick, took {min(yardsticks):.3f} to {max(yardsticks):.3f} s."
    return "\n\n".join(
        filter(
            None, [heading, _format_measurements(measurements), _format_targets(results["targets"])]
        )
    )


def _format_measurements(measurements: list[dict[str, Any]]) -> str:
    by_key = {(row["what"], row["subject"], row["speech"]): row for row in measurements}
    table_rows = []
    for row in (row for row in measurements if row["what"] not in _BASELINES.values()):
        baseline = by_key.get((_BASELINES.get(row["what"]), row["subject"], row["speech"]), {})
        table_rows.append(
            [
                row["what"],
                row["subject"],
                _format_quantity(row["speech"], "s"),
                _format_quantity(row["value"], row["unit"]),
                _format_quantity(row["value"] / row["yardstick"] if row["unit"] == "s" else None),
                _format_quantity(row["peak_mb"]),
                _format_quantity(baseline.get("value"), row["unit"]),
                _format_quantity(baseline.get("peak_mb")),
            ]
        )
    headers = [
        "Operation",
        "Subject",
        "Speech",
        "Measured",
        "Y",
        "Peak MB",
        "Plain float32",
        "Plain MB",
    ]
    return _format_table(headers, table_rows, label_column_count=2)


def _format_targets(target_results: list[dict[str, Any]]) -> str:
    rows = [
        [
            result["what"],
            _format_quantity(result["measured"], result["unit"]),
            ("≥ " if result["at_least"] else "≤ ")
            + _format_quantity(result["target"], result["unit"]),
            "met" if result["met"] else "MISSED",
        ]
        for result in target_results
    ]
    return _format_table(["Target", "Measured", "Required", ""], rows, label_column_count=1)


def _format_quantity(value: float | None, unit: str = "") -> str:
    if value is None:
        return ""
    return f"{value:{',.0f' if abs(value) >= 100 else '.3g'}} {unit}".rstrip()


def _format_table(headers: Sequence[str], rows: list[list[str]], label_column_count: int) -> str:
    """Left-align the first `label_column_count` columns, and right-align the others."""
    if not rows:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(headers, *rows, strict=True)]
    separator = [
        "-" * (width - 1) + "-:"[index >= label_column_count] for index, width in enumerate(widths)
    ]

    def format_row(cells: Sequence[str]) -> str:
        padded = (
            cell.ljust(width) if index < label_column_count else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(format_row, [headers, separator, *rows]))
