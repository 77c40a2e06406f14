"""`gestures evaluate`."""

import logging
from typing import Annotated, Literal

from typer import Argument, Option

from gestures.cli.console import print_message, show_progress_bars
from gestures.cli.train import DataOption, DeviceFlag, WaitOption

_PRINTED_METRICS = (
    "synchrony",
    "transcript_effect",
    "wrist_speed",
    "jerk",
    "fgd",
    "beat_alignment",
)

logger = logging.getLogger(__name__)


def evaluate(
    systems: Annotated[
        list[str],
        Argument(
            metavar="RUN_OR_MOTION_DIRECTORY...",
            help="Runs, and directories of .bvh or .npz files that are named after the takes.",
        ),
    ],
    data: DataOption,
    out: Annotated[str, Option(metavar="DIR", help="For report.html, .json and .csv.")],
    split: Annotated[
        Literal["test", "val", "train", "all"], Option(help="The takes to score.")
    ] = "test",
    speakers: Annotated[
        str | None, Option(metavar="2,4|all", help="Default: those that the runs were trained on.")
    ] = None,
    percentages: Annotated[
        str | None, Option(metavar="90,5,5", help="Another split. Default: the runs' own.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="For generation, the controls and the intervals.")] = 0,
    official: Annotated[
        Literal["beat", "beat2", "evaltools"] | None,
        Option(help="Whose formulas to use. Default: beat2 for SMPL-X, and otherwise beat."),
    ] = None,
    fgd_checkpoint: Annotated[
        str | None,
        Option(metavar="FILE", help="ae_300.bin or AESKConv_240_100.bin, for the official FGD."),
    ] = None,
    smplx_model: Annotated[
        str | None, Option(metavar="FILE", help="SMPLX_NEUTRAL_2020.npz, for BEAT2's positions.")
    ] = None,
    lower_body: Annotated[
        Literal["own", "real", "still"],
        Option(help="Each system's own hips, legs and face, or the same ones for all."),
    ] = "own",
    extractor_speakers: Annotated[
        str | None,
        Option(metavar="2,4|all", help="Whose motion trains the extractor, or scales ae_300.bin."),
    ] = None,
    extractor_steps: Annotated[
        int, Option(min=1, help="Training steps of the data set's own extractor.")
    ] = 2000,
    resamples: Annotated[int, Option(help="For the bootstrap intervals.")] = 1000,
    device: DeviceFlag = "auto",
    wait: WaitOption = None,
) -> None:
    """Score runs and other systems' motion beside control rows."""
    from gestures.evaluation.options import Options

    options = Options.parse(
        {
            "split": split,
            "speakers": speakers,
            "percentages": percentages.strip("[]").split(",") if percentages else None,
            "seed": seed,
            "official": official,
            "fgd_checkpoint": fgd_checkpoint,
            "smplx_model": smplx_model,
            "lower_body": lower_body,
            "extractor_speakers": extractor_speakers,
            "extractor_steps": extractor_steps,
            "resamples": resamples,
        }
    )

    from gestures.evaluation.report import files, tables
    from gestures.jobs.evaluate import evaluate as run_evaluation
    from gestures.ray_utils.resources import Placement

    with show_progress_bars() as report_progress:
        content = run_evaluation(
            systems, data, out, options, Placement(1, device, wait), report_progress
        )
    columns = [["", *map(tables.format_row_label, content["rows"])]] + [
        [measure["title"], *(cell.value for cell in tables.format_cells(content, measure["key"]))]
        for measure in content["measures"]
        if measure["key"] in _PRINTED_METRICS
    ]
    name_width, *widths = (max(map(len, column)) for column in columns)
    for name, *values in zip(*columns, strict=True):
        print_message(
            "  ".join([name.ljust(name_width), *map(str.rjust, values, widths, strict=True)])
        )
    for text in (*content["findings"], content["protocol"]["official"]["caveat"]):
        if text:
            print_message(text)
    for note in content["notes"]:
        logger.warning(note)
    for warning in content["too_few_samples"]:
        logger.warning("too few samples: %s", warning)
    print_message(f"The report is {out.rstrip('/')}/{files.HTML_FILE}")
