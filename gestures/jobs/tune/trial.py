"""One trial of a sweep, as a Ray Tune `Trainable`."""

import queue
import threading
from dataclasses import dataclass
from typing import Any

from ray import tune
from upath import UPath

from gestures.common.errors import InputError
from gestures.corpus.dataset import Dataset
from gestures.evaluation.metrics.fgd import FgdScorer
from gestures.jobs.train.run import SweepContext, TrainingRun
from gestures.jobs.train.stage import EarlyStoppingPolicy
from gestures.jobs.tune.forwarding import MetricsForwarder
from gestures.jobs.tune.locks import NamedLocks
from gestures.jobs.tune.results import TRIALS_DIRECTORY, TrialRecord
from gestures.jobs.tune.sweep_file import ConfigValues, SweepFile
from gestures.models.config import GeneratorConfig
from gestures.ray_utils import cluster
from gestures.ray_utils.resources import Placement
from gestures.training.metrics import MetricRow, read_metrics


@dataclass(frozen=True)
class SweepPlan:
    """The inputs that all trials share."""

    sweep: SweepFile
    preset: GeneratorConfig  # As it was when the sweep started.
    dataset: Dataset
    directory: UPath
    placement: Placement
    scorer: FgdScorer
    locks: NamedLocks
    forwarder: MetricsForwarder
    completed_trials: dict[str, TrialRecord]  # From before the sweep was interrupted.


class TrainingTrial(tune.Trainable):
    """Trains in a thread, which blocks after each score until Tune's scheduler has decided.

    The workers of a stopped trial then exit normally. Tune kills a function trainable instead,
    which would leave their resources reserved and the next trial waiting forever.
    """

    def setup(self, config: ConfigValues, plan: SweepPlan) -> None:  # type: ignore[override]
        self._plan, self._values = plan, plan.sweep.decode_values(config)
        self._results: queue.Queue[dict[str, Any] | Exception] = queue.Queue()
        self._scheduler_decisions: queue.Queue[bool] = queue.Queue()
        self._reported_rung, self._is_waiting, self._is_stopped = 0, False, False
        self._thread = threading.Thread(target=self._run_trial, daemon=True)
        self._thread.start()

    def step(self) -> dict[str, Any]:
        if self._is_waiting:
            self._is_waiting = False
            self._scheduler_decisions.put(True)
        result = self._results.get()
        if isinstance(result, Exception):
            raise result
        self._is_waiting = not result["done"]
        return result

    def cleanup(self) -> None:
        if self._is_waiting:
            self._scheduler_decisions.put(False)
            self._thread.join()

    def _report_scores(self, metrics: list[MetricRow], is_final: bool = False) -> bool:
        """Report new scores to Tune, and return whether to continue.

        The last rung is reported only if `is_final`, which is after the model has been saved.
        """
        rows = [row for row in metrics if row.get("rung", 0) > self._reported_rung]
        for row in rows:
            is_last_rung = row["rung"] == self._plan.sweep.early_stopping.rungs
            if self._is_stopped or (is_last_rung and not is_final):
                break
            is_done = is_final and row is rows[-1]
            self._reported_rung = row["rung"]
            self._results.put({"rung": row["rung"], "fgd": row["fgd"], "done": is_done})
            self._is_stopped = not is_done and not self._scheduler_decisions.get()
        return not self._is_stopped

    def _run_trial(self) -> None:
        plan, rung_count = self._plan, self._plan.sweep.early_stopping.rungs
        try:
            if record := plan.completed_trials.get(self.trial_name):
                rows = [{"rung": rung, "fgd": fgd} for rung, fgd in record.scores.items()]
                self._report_scores(rows, is_final=True)
                return
            cluster.connect_to_ray()
            plan.forwarder.forward_warnings(self.trial_name)
            directory = plan.directory / TRIALS_DIRECTORY / self.trial_name
            config = plan.sweep.build_config(self._values, plan.preset)
            run = TrainingRun(plan.sweep.generator, config, plan.dataset, directory, plan.placement)
            if not run.is_finished:
                run.check_cluster()
                policy = EarlyStoppingPolicy(plan.scorer, rung_count, self._report_scores)
                context = SweepContext(plan.directory / "shared", plan.locks, policy)
                run.fit(plan.forwarder, plan.locks.record_progress, context)
            self._report_scores(read_metrics(directory), is_final=True)
            if not self._is_stopped and self._reported_rung < rung_count:
                raise InputError(f"{directory}: its metrics have no final score")
        except Exception as error:
            self._results.put(error)
