"""`gestures tune`."""

from typing import Annotated

from typer import Argument, Option

from gestures.cli.console import print_message, print_table, show_progress_bars
from gestures.cli.train import (
    DataOption,
    DeviceFlag,
    SetOption,
    WaitOption,
    WandbOption,
    WorkersOption,
)


def tune(
    sweep: Annotated[str, Argument(metavar="SWEEP.yaml", help="What to vary; see tune_configs/.")],
    data: DataOption,
    out: Annotated[
        str, Option(metavar="DIR", help="The sweep's directory. The same command resumes it.")
    ],
    assignments: SetOption = None,
    workers: WorkersOption = 1,
    minutes: Annotated[float | None, Option(help="Training time of each trial.")] = None,
    concurrent: Annotated[
        int | None, Option(min=1, help="Trials at once. Default: as many as fit now.")
    ] = None,
    device: DeviceFlag = "auto",
    wait: WaitOption = None,
    wandb: WandbOption = None,
) -> None:
    """Search for the best settings with Ray Tune."""
    from gestures.common.settings import parse_assignments
    from gestures.jobs.tune.sweep_file import read_sweep

    changes = parse_assignments(assignments or ()) | (
        {} if minutes is None else {"training.minutes": minutes}
    )
    sweep_file = read_sweep(sweep, changes)

    from gestures.jobs.tune import results
    from gestures.jobs.tune.sweep import run_sweep
    from gestures.ray_utils.resources import Placement
    from gestures.training.wandb_sink import WandbSink

    with show_progress_bars() as report_progress:
        records = run_sweep(
            sweep_file,
            data,
            out,
            Placement(workers, device, wait),
            concurrent,
            WandbSink(wandb) if wandb else None,
            report_progress,
        )
    rows = [
        [f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row[:-1]]
        for row in results.build_table(sweep_file, records)
    ]
    print_table(rows)
    out = out.rstrip("/")
    print_message(
        f"The best model is {out}/{results.BEST_MODEL_DIRECTORY}, "
        f"and its settings are in {out}/{results.BEST_CONFIG_FILE}"
    )
