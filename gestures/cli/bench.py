"""`gestures bench`."""

from typing import Annotated

from typer import Option

from gestures.cli.console import print_message
from gestures.cli.train import DeviceFlag
from gestures.common.errors import InputError


def bench(
    out: Annotated[str, Option(metavar="FILE", help="The JSON output file.")] = "bench.json",
    only: Annotated[
        str,
        Option(
            metavar="SECTIONS",
            help="Some of python, hour, command, http, websocket, export, step, prepare, feed, "
            "workers and evaluate, with commas between.",
            show_default=False,
        ),
    ] = "",
    models: Annotated[
        str,
        Option(
            metavar="NAMES",
            help="Generators, presets or both, as in base or semgest-paper,stargate-live. "
            "Default: base and paper.",
            show_default=False,
        ),
    ] = "",
    seconds: Annotated[str, Option(metavar="N,N", help="Lengths of speech.")] = "5,60,600",
    full: Annotated[
        bool, Option("--full", help="Add the slowest runs, such as ten minutes in plain PyTorch.")
    ] = False,
    threads: Annotated[int, Option(min=1, help="For PyTorch. The targets are for two.")] = 2,
    device: DeviceFlag = "auto",
) -> None:
    """Time every feature on this machine, against its target. It needs no model or data."""
    import tempfile

    from gestures.bench import tables
    from gestures.bench.plan import SECTIONS, BenchmarkPlan, choose_cases
    from gestures.bench.runner import run_benchmark
    from gestures.common import storage
    from gestures.common.devices import resolve_device

    def split_names(text: str) -> list[str]:
        return list(dict.fromkeys(text.replace(",", " ").split()))

    if unknown := [name for name in split_names(only) if name not in SECTIONS]:
        raise InputError(f"--only: there is no {unknown[0]}; choose from {', '.join(SECTIONS)}")
    values = {
        "sections": split_names(only) or SECTIONS,
        "cases": choose_cases(split_names(models)),
        "lengths": split_names(seconds),
        "full": full,
        "threads": threads,
        "device": "gpu" if resolve_device(device).type == "cuda" else "cpu",
    }
    with tempfile.TemporaryDirectory(prefix="gestures-bench-") as directory:
        plan = BenchmarkPlan.parse(values | {"work_directory": directory})
        if storage.exists(path := storage.resolve_path(out)) and path.is_dir():
            raise InputError(f"--out must be a file path, but '{out}' is a directory")
        storage.check_writable(path.parent)
        results = run_benchmark(plan, lambda text: print_message(text, error=True))
    print_message(tables.format_results(results))
    storage.write_json(out, results)
    print_message(f"\nThe figures are in {out}")
    if failures := results["failures"]:
        raise InputError(f"not everything could be measured. {'; '.join(failures)}")
