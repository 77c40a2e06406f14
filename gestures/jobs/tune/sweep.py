"""`gestures tune`: trains one generator many times, and ranks the trials by validation FGD.

To resume, a new Tune run starts, and the completed trials replay their scores to it. That reads
only JSON from the sweep's directory, whereas `Tuner.restore` would unpickle its files.
"""

import logging
import os
import tempfile
from dataclasses import replace
from typing import Any

import optuna
import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError
from gestures.common.output_lock import lock_output_directory
from gestures.corpus.dataset import Dataset, open_dataset
from gestures.evaluation.metrics.fgd import FgdScorer
from gestures.jobs.train.extractor import load_or_train_extractor
from gestures.jobs.train.run import TrainingRun
from gestures.jobs.tune import results
from gestures.jobs.tune.forwarding import forward_metrics
from gestures.jobs.tune.locks import NamedLocks
from gestures.jobs.tune.results import TrialRecord
from gestures.jobs.tune.sweep_file import Dimension, SweepFile
from gestures.jobs.tune.trial import SweepPlan, TrainingTrial
from gestures.models import migrations
from gestures.models.config import GeneratorConfig
from gestures.models.registry import get_generator_class
from gestures.ray_utils import resources
from gestures.ray_utils.resources import Placement
from gestures.training import run_record
from gestures.training.metrics import ProgressCallback
from gestures.training.wandb_sink import WandbSink

_RECORD_FILE = "sweep.json"
_MIN_TIMEOUT_SECONDS = 60  # A trial may start while the previous one is releasing its workers.

logger = logging.getLogger(__name__)


def run_sweep(
    sweep: SweepFile,
    data: storage.Location,
    out: storage.Location,
    placement: Placement | None = None,
    concurrency: int | None = None,
    sink: WandbSink | None = None,
    on_progress: ProgressCallback | None = None,
) -> list[TrialRecord]:
    """Run or resume a sweep in `out`, and return its trials, best first."""
    dataset, directory = open_dataset(data), storage.resolve_path(out)
    with lock_output_directory(directory):
        sweep_id, preset, example = _open_sweep(sweep, dataset, directory, placement or Placement())
        placement, selection = example.placement, example.generator.config.data
        extractor = load_or_train_extractor(
            dataset, selection, sweep.extractor_steps, example.directory, placement, on_progress
        )
        scorer = FgdScorer(extractor, dataset.root, example.spans)
        recorder, locks = _TrialRecorder(directory, sweep), NamedLocks()
        placement = replace(
            placement,
            group_count=concurrency or resources.count_worker_groups(placement),
            timeout=resources.LONG_TIMEOUT_SECONDS
            if placement.timeout is None
            else max(placement.timeout, _MIN_TIMEOUT_SECONDS),
            is_other_trial_active=locks.has_recent_progress,
        )
        completed = {name: r for name, r in recorder.records.items() if r.is_completed}
        if sink:
            sink.group = f"{directory.name}-{sweep_id[:6]}"
        with forward_metrics(sink) as forwarder:
            plan = SweepPlan(
                sweep, preset, dataset, directory, placement, scorer, locks, forwarder, completed
            )
            _run_tuner(plan, recorder)
        records = results.rank_trials(recorder.records)
        results.write_results(directory, sweep, preset, records)
    if records[0].status != "finished":
        cause = next((record.error for record in records if record.error), "it was interrupted")
        raise InputError(f"{out}: no trial finished ({cause})")
    if failed_names := [record.name for record in records if record.status == "failed"]:
        logger.warning("trials %s failed; the same command retries them", ", ".join(failed_names))
    return records


def _open_sweep(
    sweep: SweepFile, dataset: Dataset, directory: UPath, placement: Placement
) -> tuple[str, GeneratorConfig, TrainingRun]:
    """Create or check the record. Return the sweep's id, its preset and an example trial."""
    model_class, record = (
        get_generator_class(sweep.generator),
        run_record.read_record(directory / _RECORD_FILE),
    )
    presets, stored_identity = dict(model_class.presets), None
    if record:
        stored = SweepFile.parse(record["identity"]["sweep"])  # This fills in fields added since.
        stored_identity = record["identity"] | {"sweep": stored.model_dump(mode="json")}
        if stored.generator == sweep.generator:
            presets = presets | migrations.load_stored_presets(sweep.generator, model_class, record)
    preset = presets[sweep.preset]
    # Constructing one trial reports most errors here, once, instead of in every trial.
    config = sweep.build_config(sweep.example_values, preset)
    example = TrainingRun(sweep.generator, config, dataset, directory / "shared", placement)
    identity = {"sweep": sweep.model_dump(mode="json"), "dataset": example.identity["dataset"]}
    if stored_identity:
        run_record.check_identity(directory, stored_identity, identity, "sweep.trials")
    example.check_cluster(record)
    record = record or run_record.create_record(
        directory / _RECORD_FILE,
        identity,
        device=example.placement.device,
        presets=migrations.dump_presets(model_class),
    )
    return record["id"], preset, example


def _create_domain(dimension: Dimension, is_grid: bool) -> Any:
    if dimension.choices:
        choices = list(map(dimension.to_search_value, dimension.choices))
        return tune.grid_search(choices) if is_grid else tune.choice(choices)
    low, high = dimension.example_values
    if dimension.integer:
        return tune.randint(low, high + 1)
    return (tune.loguniform if dimension.log_uniform else tune.uniform)(low, high)


def _run_tuner(plan: SweepPlan, recorder: _TrialRecorder) -> None:
    sweep, early_stopping = plan.sweep, plan.sweep.early_stopping
    is_grid = sweep.search == "grid"
    started_points = [
        {
            key: dimension.to_search_value(record.values[key])
            for key, dimension in sweep.space.items()
        }
        for record in recorder.records.values()
    ]
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    # Replayed points draw no random numbers, so with the same seed new points would repeat them.
    seed = sweep.seed + len(started_points)
    searcher = None if is_grid else OptunaSearch(points_to_evaluate=started_points, seed=seed)
    trial_indices: dict[str, int] = {}  # By Tune's trial id, in order of creation.

    def create_trial_name(trial: Trial) -> str:
        return f"{trial_indices.setdefault(trial.trial_id, len(trial_indices)):04}"

    os.environ.update(
        TUNE_DISABLE_SIGINT_HANDLER="1",
        TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
        RAY_AIR_NEW_OUTPUT="0",
    )
    # A trial only coordinates its workers. It runs on the driver's node, which is not preempted.
    trainable = tune.with_resources(
        tune.with_parameters(TrainingTrial, plan=plan),
        {f"node:{ray.util.get_node_ip_address()}": 0.001},
    )
    with tempfile.TemporaryDirectory() as scratch_directory:
        tune.Tuner(
            trainable,
            param_space={key: _create_domain(d, is_grid) for key, d in sweep.space.items()},
            tune_config=tune.TuneConfig(
                metric="fgd",
                mode="min",
                search_alg=searcher,
                scheduler=ASHAScheduler(
                    time_attr="rung",
                    max_t=max(early_stopping.rungs, early_stopping.grace) + 1,
                    grace_period=early_stopping.grace,
                    reduction_factor=early_stopping.reduction,
                ),
                num_samples=1 if is_grid else max(sweep.trials, len(started_points)),
                max_concurrent_trials=plan.placement.group_count,
                trial_name_creator=create_trial_name,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="sweep",
                storage_path=scratch_directory,
                verbose=0,
                callbacks=[recorder],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


class _TrialRecorder(tune.Callback):
    """Updates `trials.json`. The record of a trial that completed earlier does not change."""

    def __init__(self, directory: UPath, sweep: SweepFile):
        self.directory, self.sweep = directory, sweep
        self.records = results.read_records(directory)

    def _update_record(self, trial: Trial, **changes: Any) -> None:
        record = self.records.get(str(trial)) or TrialRecord(
            name=str(trial), values=self.sweep.decode_values(trial.config)
        )
        if not record.is_completed:
            record = self.records[record.name] = record.model_copy(update=changes)
            results.write_records(self.directory, self.records)
            score = f", FGD {record.fgd:.4g} at rung {record.last_rung}" if record.scores else ""
            values = ", ".join(f"{key}={value}" for key, value in record.values.items())
            cause = record.error and f": {record.error}"
            logger.info("trial %s (%s) %s%s%s", record.name, values, record.status, score, cause)

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        # Trials can start out of order, and resuming needs the values of every earlier one.
        for earlier_trial in trials[: trials.index(trial)]:
            if str(earlier_trial) not in self.records:
                self._update_record(earlier_trial)
        self._update_record(trial, status="running", error="")

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict, **_: Any
    ) -> None:
        scores = self.records[str(trial)].scores | {result["rung"]: result["fgd"]}
        self._update_record(trial, scores=scores)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **_: Any
    ) -> None:
        is_finished = trial.last_result.get("rung") == self.sweep.early_stopping.rungs
        self._update_record(trial, status="finished" if is_finished else "stopped")

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        error = trial.get_pickled_error()
        summary, _separator, traceback = str(getattr(error, "cause", error)).strip().partition("\n")
        self._update_record(trial, status="failed", error=summary)
        if traceback:
            logger.error("trial %s: %s", trial, traceback)
