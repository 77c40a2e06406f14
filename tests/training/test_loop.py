"""The training loop and its callbacks, in this process and without Ray."""

import itertools
import subprocess
import sys

import pytest
import torch

from gestures.common import storage
from gestures.training.callbacks import EarlyStoppingCallback, ReportCallback, ValidationCallback
from gestures.training.checkpoints import CheckpointStore
from gestures.training.loop import Schedule, TrainingLoop
from gestures.training.trainer import StageTrainer
from tests.support import build_generator, make_random_batch, make_vocabulary


@pytest.fixture
def run_loop():
    def run(directory, *callbacks):
        generator, store = (
            build_generator("stargate"),
            CheckpointStore(storage.resolve_path(directory)),
        )
        (stage,) = generator.stages()
        batch, trainer = (
            make_random_batch(generator, stage),
            StageTrainer(generator, stage, make_vocabulary(generator)),
        )
        callbacks = [ValidationCallback(batch, batch_size=1), *callbacks]
        loop = TrainingLoop(trainer, Schedule(None, 6, 2), store, callbacks, store.load_latest())
        loop.run(itertools.repeat(batch))
        return store

    return run


def test_a_stopped_loop_resumes_to_the_weights_of_an_uninterrupted_one(run_loop, tmp_path):
    reports = []
    report = ReportCallback(lambda row, is_checkpoint: reports.append(is_checkpoint), print)
    expected = run_loop(tmp_path / "whole", report).load_latest(final=True)
    assert reports == [False, False, True] * 2
    assert [row["step"] for row in expected.metrics if "val_loss" in row] == [3, 6]

    stopping = EarlyStoppingCallback(3, lambda generator: 0.5, lambda metrics: len(metrics) < 4)
    store = run_loop(tmp_path / "stopped", stopping)
    assert store.load_latest(final=True) is None and store.load_latest().step == 4
    scores = [
        (row["step"], row["rung"], row["fgd"])
        for row in store.load_latest().metrics
        if "fgd" in row
    ]
    assert scores == [(2, 1, 0.5), (4, 2, 0.5)]
    actual = run_loop(tmp_path / "stopped").load_latest(final=True)
    torch.testing.assert_close(actual.tensors, expected.tensors, atol=0, rtol=0)


def test_the_loop_does_not_import_ray():
    script = "import sys, gestures.training.callbacks; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
