"""`gestures train`."""

from typing import Annotated, Literal

from typer import Argument, Option

from gestures.cli.console import print_message, show_progress_bars

DataOption = Annotated[str, Option(metavar="DATA", help="A prepared data set.")]
WorkersOption = Annotated[
    int, Option(min=1, help="Data-parallel workers: one GPU each, or an equal part of the CPUs.")
]
DeviceFlag = Annotated[
    Literal["auto", "cpu", "gpu"],
    Option(
        envvar="GESTURES_DEVICE", help="auto uses a GPU if this machine or cluster has one now."
    ),
]
WaitOption = Annotated[
    float | None, Option(min=0, metavar="SECONDS", help="How long to wait for resources.")
]
WandbOption = Annotated[
    str | None, Option(metavar="[ENTITY/]PROJECT", help="Also log to Weights & Biases.")
]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one setting. Repeatable.")
]


def train(
    generator: Annotated[str, Argument(help="semgest or stargate.")],
    data: DataOption,
    out: Annotated[
        str, Option(metavar="RUN", help="The run directory. The same command resumes it.")
    ],
    preset: Annotated[
        str | None,
        Option(metavar="NAME", help="base (the default), paper, tiny, or STARGATE's live."),
    ] = None,
    config: Annotated[
        str | None, Option(metavar="FILE", help="YAML settings, applied over the preset.")
    ] = None,
    assignments: SetOption = None,
    workers: WorkersOption = 1,
    minutes: Annotated[float | None, Option(help="Training time for all stages together.")] = None,
    init: Annotated[
        str | None, Option(metavar="RUN", help="Fine-tune this model, starting from its settings.")
    ] = None,
    device: DeviceFlag = "auto",
    wait: WaitOption = None,
    wandb: WandbOption = None,
) -> None:
    """Train a generator on Ray."""
    from gestures.common.settings import flatten_mapping, parse_assignments, read_settings_file
    from gestures.models.registry import make_config, merge_overrides
    from gestures.models.serialization import find_model

    changes = flatten_mapping(read_settings_file(config)) if config else {}
    file_preset = changes.pop("preset", None)
    preset = preset or (file_preset and str(file_preset))
    changes = merge_overrides(changes, parse_assignments(assignments or ()))
    changes |= {} if minutes is None else {"training.minutes": minutes}
    initial_config = (
        find_model(init)[1].get_fine_tuning_config(generator) if init and not preset else None
    )
    settings = make_config(generator, initial_config or preset or "base", changes)

    from gestures.jobs.train.run import train_generator as run_training
    from gestures.ray_utils.resources import Placement
    from gestures.training.wandb_sink import WandbSink

    with show_progress_bars() as report_progress:
        run_training(
            generator,
            settings,
            data,
            out,
            Placement(workers, device, wait),
            init,
            WandbSink(wandb) if wandb else None,
            report_progress,
        )
    print_message(f"The model is ready: gestures generate {out} AUDIO -o motion.bvh")
