"""`gestures gates`: trains on the synthetic corpus, and scores each model beside the controls."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from upath import UPath

from gestures.common import storage
from gestures.common.devices import DeviceOption
from gestures.common.errors import InputError
from gestures.corpus import synthetic
from gestures.corpus.dataset import Dataset, open_dataset, slice_take
from gestures.corpus.sources import plain
from gestures.corpus.splits import Selection, choose_spans
from gestures.corpus.synthetic.rules import make_rules
from gestures.corpus.take import Take
from gestures.evaluation.gates import motion_sources
from gestures.evaluation.gates.scoring import GateResult, Gates, score_on_recordings
from gestures.inference.model import load
from gestures.jobs.prepare import prepare_dataset
from gestures.jobs.train.run import train_generator
from gestures.models.registry import make_config
from gestures.ray_utils.resources import Placement
from gestures.training.metrics import ProgressCallback

_REPORT_FILE = "gates.json"

_TAKES_PER_STYLE = 6  # Training takes for each speaker and emotion: about half an hour in all.


@dataclass(frozen=True)
class GateOptions:
    minutes: float  # Training time of each model.
    seed: int = 0
    rules: int = 0


def run_gates(
    models: Sequence[str],
    out: storage.Location,
    options: GateOptions,
    recordings: storage.Location | None = None,
    on_progress: ProgressCallback | None = None,
    device: DeviceOption = "auto",
) -> tuple[dict[str, list[GateResult]], dict[str, list[GateResult]]]:
    """Return results for `models`, each `generator` or `generator:preset`, and for the controls.

    With `recordings`, a prepared data set, the models are trained on that instead, and scored on
    the gates for real motion, which have no controls. Finished training is not repeated.
    """
    root, rules = storage.resolve_path(out), make_rules(options.rules)
    changes = {"training.minutes": options.minutes, "training.seed": options.seed}
    configs = {}
    for model in models:
        name, _, preset = model.partition(":")
        configs[name, preset or "base"] = make_config(name, preset or "base", changes)
    dataset = (
        open_dataset(recordings) if recordings else _prepare_synthetic_dataset(root, options.rules)
    )
    if recordings and not any(_iterate_test_takes(dataset)):
        raise InputError(f"{recordings}: has no test take by a speaker that it trains on")

    gates, results = None if recordings else Gates(rules), {}
    label = "recordings" if recordings else f"rules-{options.rules}"
    runs_directory = root / label / f"{options.minutes:g}-minutes-seed-{options.seed}"
    for (name, preset), config in configs.items():
        run = train_generator(
            name,
            config,
            dataset.root,
            runs_directory / f"{name}-{preset}",
            Placement(device=device),
            on_progress=on_progress,
        )
        # The driver may have no GPU, even if the workers do.
        trained_model = load(run, "cpu" if device == "cpu" else "auto")
        results[f"{name}:{preset}"] = (
            gates.score_source(motion_sources.make_model_source(trained_model))
            if gates
            else score_on_recordings(trained_model, _iterate_test_takes(dataset))
        )
    controls = (
        {
            name: gates.score_source(control)
            for name, control in motion_sources.make_control_sources(rules).items()
        }
        if gates
        else {}
    )
    report = {"corpus": str(recordings or "synthetic"), **asdict(options)}
    report |= {"models": _to_json(results), "controls": _to_json(controls)}
    storage.write_json(runs_directory / _REPORT_FILE, report)
    return results, controls


def _prepare_synthetic_dataset(root: UPath, rules: int) -> Dataset:
    corpus, data = (root / f"rules-{rules}" / name for name in ("corpus", "data"))
    if not storage.exists(corpus / plain.SPLIT_FILE):
        synthetic.write_corpus(corpus, _TAKES_PER_STYLE, rules=make_rules(rules))
    return prepare_dataset(corpus, data).dataset


def _iterate_test_takes(dataset: Dataset) -> Iterator[tuple[str, Take]]:
    spans = choose_spans(dataset.manifest.takes, Selection())
    trained_speakers = {span.speaker for span in spans if span.split == "train"}
    for span in spans:
        if span.split == "test" and span.speaker in trained_speakers:
            yield span.speaker, slice_take(dataset.read_take(span.take), span.start, span.end)


def _to_json(results: dict[str, list[GateResult]]) -> dict[str, Any]:
    """Replace NaN and infinity, which JSON lacks, with None."""

    content = {
        name: [asdict(row) | {"passed": row.passed} for row in rows]
        for name, rows in results.items()
    }
    return json.loads(json.dumps(content), parse_constant=lambda _: None)
