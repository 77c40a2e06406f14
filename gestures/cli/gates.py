"""`gestures gates`."""

import math
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from gestures.cli.console import print_message, print_table, show_progress_bars
from gestures.cli.train import DeviceFlag

if TYPE_CHECKING:
    from gestures.evaluation.gates.scoring import GateResult

_DEFAULT_MODELS = ["stargate:base", "stargate:live", "semgest:base"]


def gates(
    out: Annotated[str, Option(metavar="DIR", help="For the corpus, the runs and gates.json.")],
    models: Annotated[
        list[str] | None,
        Argument(metavar="[GENERATOR:PRESET]...", help=f"Default: {' '.join(_DEFAULT_MODELS)}."),
    ] = None,
    minutes: Annotated[float, Option(help="Training time for each model.")] = 10,
    seed: Annotated[int, Option(min=0, help="The training seed.")] = 0,
    rules: Annotated[
        int, Option(min=0, help="Any number but 0 draws other keywords, poses and joints.")
    ] = 0,
    data: Annotated[
        str | None,
        Option(
            metavar="DATA", help="Train on these recordings, and compare with their test takes."
        ),
    ] = None,
    device: DeviceFlag = "auto",
) -> None:
    """Train models, and check that they follow the speech. Exits with 1 if a gate fails."""
    from gestures.jobs.gates import GateOptions, run_gates

    with show_progress_bars() as report_progress:
        results, controls = run_gates(
            models or _DEFAULT_MODELS,
            out,
            GateOptions(minutes, seed, rules),
            data,
            report_progress,
            device,
        )
    columns = {name: {row.gate: row for row in rows} for name, rows in (results | controls).items()}
    longest_column = max(results.values(), key=len)
    print_table(
        [
            ["Recordings" if data else "Synthetic", "Target", *columns],
            *(
                [
                    row.gate,
                    _format_target(row),
                    *(_format_cell(cells.get(row.gate)) for cells in columns.values()),
                ]
                for row in longest_column
            ),
        ]
    )
    failed_names = [name for name, rows in results.items() if not all(row.passed for row in rows)]
    print_message(
        f"Failed: {', '.join(failed_names)}" if failed_names else "Every model passed every gate."
    )
    raise Exit(bool(failed_names))


def _format_target(result: GateResult) -> str:
    if math.isinf(result.most):
        return f"≥ {result.least:.2g}"
    if math.isinf(result.least):
        return f"≤ {result.most:.2g}"
    return f"{result.least:.2g} to {result.most:.2g}"


def _format_cell(result: GateResult | None) -> str:
    return f"{result.value:.2f}{'' if result.passed else ' fail'}" if result else ""
