"""Sends metrics to Weights & Biases. A W&B failure never stops training."""

import logging
import os
import threading
from typing import Any

from gestures.training.metrics import MetricRow, RunInfo

_TIMEOUT_SECONDS = 20  # For starting a run, and again for finishing it.

logger = logging.getLogger(__name__)


def _has_credentials() -> bool:
    """Check without a prompt or a request. `wandb.init` would prompt from behind a progress bar."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if wandb.setup(wandb.Settings(silent=True)).settings.mode in ("offline", "disabled", "dryrun"):
        return True
    try:
        return wandb.login(verify=False, prompt=False)
    except wandb.Error:  # A malformed key. The message may quote it.
        return False


class WandbSink:
    """A `MetricsSink` for the driver only, so that the API key never leaves its process."""

    def __init__(self, project: str):
        self._entity, _, self._project = project.rpartition("/")
        self.group: str | None = None
        self._runs: dict[str, Any] = {}
        self._is_enabled = _has_credentials()
        if not self._is_enabled:
            logger.warning(
                "--wandb: no API key is configured, so metrics go only to metrics.jsonl; set "
                "WANDB_API_KEY, run `wandb login`, or set WANDB_MODE=offline"
            )

    def log(self, run: RunInfo, row: MetricRow) -> None:
        if not self._is_enabled:
            return
        stage = row["stage"]
        try:
            if run.id not in self._runs:
                self._runs[run.id] = self._start_run(run)
            # W&B's own step must increase, but each stage, and each restart, repeats step numbers.
            self._runs[run.id].define_metric(f"{stage}/*", step_metric=f"{stage}/step")
            self._runs[run.id].log(
                {f"{stage}/{key}": value for key, value in row.items() if key != "stage"}
            )
        except Exception as error:  # Only its type is logged, because its text may quote the key.
            logger.warning("W&B failed (%s); training continues without it", type(error).__name__)
            self._is_enabled = False

    def finish(self, run: RunInfo, failed: bool) -> None:
        if wandb_run := self._runs.pop(run.id, None):
            thread = threading.Thread(target=wandb_run.finish, args=(int(failed),), daemon=True)
            thread.start()
            thread.join(_TIMEOUT_SECONDS)

    def _start_run(self, run: RunInfo) -> Any:
        import wandb

        # Metadata and console capture would upload the command line and the output.
        privacy: dict[str, Any] = {"console": "off", "x_disable_meta": True, "save_code": False}
        return wandb.init(
            entity=self._entity or None,
            project=self._project,
            group=self.group,
            id=run.id,
            name=run.name,
            config=run.config,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(init_timeout=_TIMEOUT_SECONDS, silent=True, **privacy),
        )
