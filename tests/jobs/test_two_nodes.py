"""`gestures train` on two nodes, with its run on S3, while a worker is killed."""

import contextlib
import json
import re

import pytest

from tests.harness import BUCKET, Cluster, kill_process_trees
from tests.support import wait_until


@pytest.mark.slow
def test_a_run_on_two_nodes_resumes_after_a_worker_is_killed(s3, corpus, tmp_path):
    run_directory, data_directory = f"{BUCKET}/run", tmp_path / "data"
    settings = ["audio_only=true", "training.batch_size=4", "training.steps=36"]
    command = ["train", "stargate", "--preset=tiny", "--data", data_directory, "--workers=2"]
    command += ["--out", run_directory, *(f"--set={setting}" for setting in settings)]
    with contextlib.closing(Cluster(s3.environment, head_cpus=1)) as cluster:
        node = cluster.add_node()
        cluster.run_command("prepare", corpus, "--out", data_directory, "--speakers=upright")

        def kill_worker_at_third_checkpoint(key):
            if "/step-000000009-" not in key:
                return True
            s3.on_upload = lambda key: True
            assert len(cluster.find_processes("ray::RayTrainWorker", [node])) == 1
            kill_process_trees(*cluster.find_processes("ray::RayTrainWorker", [node]))
            return True

        s3.on_upload = kill_worker_at_third_checkpoint
        driver = cluster.start_command(*command)
        wait_until(lambda: driver.poll() is not None or "training on" in driver.output())
        assert "is locked by another gestures command" in cluster.run_command(*command, status=1)
        assert driver.wait(400) == 0, driver.output()
        (resumed_step,) = re.findall(r"resumes from step (\d+)", driver.output())

    assert int(resumed_step) in (6, 9)  # Rank 0 may be stopped before its upload completes.
    metrics = map(json.loads, s3.fs.cat_file(f"{run_directory}/metrics.jsonl").splitlines())
    assert [row["step"] for row in metrics] == list(range(1, 37))
    assert s3.fs.exists(f"{run_directory}/model/model.json")
