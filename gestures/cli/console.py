"""Messages and progress bars."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

_METRIC_FORMATS = {"step": "d", "loss": ".4g", "val_loss": ".4g"}


def print_message(text: str, error: bool = False) -> None:
    print(text, file=sys.stderr if error else sys.stdout, flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print_message("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_message(
            f"{'warning: ' * (record.levelno >= logging.WARNING)}{record.getMessage()}", error=True
        )


@contextmanager
def show_progress_bars() -> Iterator[Callable[[str, float, Mapping[str, Any]], None]]:
    """Yield `report_progress(name, fraction, metrics)`. Without a terminal, it logs every 10%."""
    from rich.console import Console
    from rich.progress import (
        BarColumn,
        Progress,
        TaskID,
        TaskProgressColumn,
        TextColumn,
        TimeElapsedColumn,
    )

    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description:9}"),
        BarColumn(24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    progress = Progress(
        *columns,
        TextColumn("{task.fields[summary]}"),
        console=console,
        disable=not console.is_terminal,
        refresh_per_second=2,
    )
    task_ids: dict[str, TaskID] = {}
    logged_deciles: dict[str, int] = {}

    def report_progress(name: str, fraction: float, metrics: Mapping[str, Any]) -> None:
        summary = "  ".join(
            f"{key} {metrics[key]:{spec}}"
            for key, spec in _METRIC_FORMATS.items()
            if key in metrics
        )
        if name not in task_ids:
            task_ids[name] = progress.add_task(name, total=1, summary=summary)
        progress.update(task_ids[name], completed=fraction, summary=summary)
        if not console.is_terminal and int(10 * fraction) > logged_deciles.get(name, -1):
            logged_deciles[name] = int(10 * fraction)
            print_message(f"{name:9} {fraction:4.0%}  {summary}".rstrip(), error=True)

    with progress:
        yield report_progress
