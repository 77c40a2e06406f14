"""A sweep's trial records, and the table, plot and best model that are written from them."""

import io
from typing import Any, Literal

from ruamel.yaml import YAML
from upath import UPath

from gestures.common import storage
from gestures.common.settings import Settings
from gestures.corpus.tables import encode_csv
from gestures.jobs.tune.sweep_file import SweepFile
from gestures.models.config import GeneratorConfig
from gestures.models.serialization import MODEL_SUBDIRECTORY, copy_model

FORMAT_VERSION = 1
TRIALS_DIRECTORY = "trials"
BEST_MODEL_DIRECTORY = "best"
BEST_CONFIG_FILE = "best.yaml"

_RECORDS_FILE = "trials.json"
_PLOT_STYLES: dict[str, dict[str, Any]] = {
    "best": {"color": "tab:red", "marker": "*", "markersize": 13},
    "finished": {"color": "tab:blue", "marker": "o", "markersize": 6},
    "ended early": {"color": "0.55", "marker": "x", "markersize": 6},
}


class TrialRecord(Settings):
    name: str
    values: dict[str, Any]
    status: Literal["running", "finished", "stopped", "failed"] = "running"
    scores: dict[int, float] = {}  # FGD by rung.
    error: str = ""

    @property
    def last_rung(self) -> int:
        return max(self.scores, default=0)

    @property
    def fgd(self) -> float:
        return self.scores.get(self.last_rung, float("inf"))

    @property
    def is_completed(self) -> bool:
        return self.status in ("finished", "stopped")


def read_records(directory: UPath) -> dict[str, TrialRecord]:
    if not storage.exists(directory / _RECORDS_FILE):
        return {}
    content = storage.read_versioned_json(directory / _RECORDS_FILE, FORMAT_VERSION)
    return {record.name: record for record in map(TrialRecord.parse, content["trials"])}


def write_records(directory: UPath, records: dict[str, TrialRecord]) -> None:
    trials = [record.model_dump(mode="json") for _, record in sorted(records.items())]
    content = {"format_version": FORMAT_VERSION, "trials": trials}
    storage.write_json(directory / _RECORDS_FILE, content)


def rank_trials(records: dict[str, TrialRecord]) -> list[TrialRecord]:
    """Sort the best first. Scores are compared only within a rung."""
    return sorted(records.values(), key=lambda r: (r.status == "failed", -r.last_rung, r.fgd))


def build_table(sweep: SweepFile, records: list[TrialRecord]) -> list[list[Any]]:
    rows = [
        [r.name, r.status, r.last_rung, r.fgd if r.scores else ""]
        + [*map(r.values.get, sweep.space), r.error]
        for r in records
    ]
    return [["trial", "status", "rung", "fgd", *sweep.space, "error"], *rows]


def write_results(
    directory: UPath, sweep: SweepFile, preset: GeneratorConfig, records: list[TrialRecord]
) -> None:
    """`records` are ranked. The best model is copied, so that the trials can be deleted."""
    storage.write_bytes(directory / "results.csv", encode_csv(build_table(sweep, records)))
    best = records[0]
    if best.status != "finished":
        return
    plot = _plot_results(sweep, [record for record in records if record.scores])
    storage.write_bytes(directory / "results.png", plot)
    config, output = sweep.build_config(best.values, preset).model_dump(mode="json"), io.BytesIO()
    YAML().dump({"preset": sweep.preset, **config}, output)
    storage.write_bytes(directory / BEST_CONFIG_FILE, output.getvalue())
    copy_model(
        directory / TRIALS_DIRECTORY / best.name / MODEL_SUBDIRECTORY,
        directory / BEST_MODEL_DIRECTORY,
    )


def _plot_results(sweep: SweepFile, records: list[TrialRecord]) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.8 * (1 + len(sweep.space)), 3.6), layout="constrained")
    rung_axes, *panels = figure.subplots(1, 1 + len(sweep.space), sharey=True)
    labels = [
        "best",
        *("finished" if r.status == "finished" else "ended early" for r in records[1:]),
    ]
    for index, (record, label) in enumerate(zip(records, labels, strict=True)):
        style, legend = _PLOT_STYLES[label], label if labels.index(label) == index else None
        rung_axes.plot(list(record.scores), list(record.scores.values()), label=legend, **style)
        for axes, (key, dimension) in zip(panels, sweep.space.items(), strict=True):
            value, choices = record.values[key], dimension.choices
            axes.plot(choices.index(value) if choices else value, record.fgd, **style)
    rung_axes.set(
        xlabel="rung",
        ylabel="validation FGD (lower is better)",
        xticks=range(1, sweep.early_stopping.rungs + 1),
    )
    rung_axes.legend()
    for axes, (key, dimension) in zip(panels, sweep.space.items(), strict=True):
        axes.set(xlabel=key, xscale="log" if dimension.log_uniform else "linear")
        if choices := dimension.choices:
            axes.set_xticks(range(len(choices)), map(str, choices), parse_math=False)
            axes.set_xlim(-0.5, len(choices) - 0.5)
    output = io.BytesIO()
    figure.savefig(output, format="png", dpi=110)
    return output.getvalue()
