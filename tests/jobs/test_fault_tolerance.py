"""Commands on a three-node cluster with storage on S3, under injected failures."""

import csv
import io
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.harness import BUCKET, RAY, Cluster, S3Server, kill_process_trees
from tests.support import connect_to_server, find_free_port, wait_until

pytestmark = pytest.mark.long

DATA_URL = f"{BUCKET}/data"
WORKER_TITLE = "ray::RayTrainWorker"
TINY_OPTIONS = ["--preset", "tiny", "--set", "audio_only=true", "--set", "training.batch_size=4"]


@pytest.fixture(scope="module")
def s3():
    server = S3Server()
    yield server
    server.close()


@pytest.fixture(scope="module")
def cluster(s3, corpus, tmp_path_factory):
    plugin = tmp_path_factory.mktemp("plugin")
    (plugin / "third-1.dist-info").mkdir()
    (plugin / "third-1.dist-info/METADATA").write_text("Name: third\nVersion: 1\n")
    (plugin / "third-1.dist-info/entry_points.txt").write_text(
        "[gestures.generators]\nthird = tests.jobs.third:Third\n"
    )
    path = os.pathsep.join([str(plugin), str(Path(__file__).parents[2])])
    cluster = Cluster(s3.environment | {"PYTHONPATH": path}, head_cpus=1)
    try:
        cluster.add_node(), cluster.add_node()
        s3.fs.put(f"{corpus}/", f"{BUCKET}/source", recursive=True)
        submit_command = [
            RAY,
            "job",
            "submit",
            "--address",
            cluster.dashboard,
            "--runtime-env-json",
            json.dumps({"env_vars": s3.environment}),
            "--",
            "gestures",
            "prepare",
            f"{BUCKET}/source",
            "--out",
            DATA_URL,
        ]
        cluster.submitted = subprocess.run(
            submit_command, env=cluster.environment, capture_output=True, text=True, timeout=300
        )
        yield cluster
    finally:
        cluster.close()


def assert_nothing_is_reserved(cluster):
    script = """
import time
for _ in range(60):
    if ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]:
        break
    time.sleep(0.5)
print(ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0))
"""
    assert float(cluster.run_python(script)) == 0


def test_a_submitted_job_runs_the_installed_command(cluster, s3):
    assert cluster.submitted.returncode == 0, cluster.submitted.stdout + cluster.submitted.stderr
    assert "15 ok, 0 repaired, 0 skipped" in cluster.submitted.stdout
    assert len(s3.fs.ls(f"{DATA_URL}/takes")) == 15


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (
            ["--out", f"{BUCKET}/early", "--workers", "4"],
            "4 workers need 4 CPU, and the cluster has 3 CPU",
        ),
        (["--out", "s3://no-such-bucket/run"], "s3://no-such-bucket/run: cannot be written"),
        # This path is a different directory in every process, like a node's local disk.
        (["--out", "/proc/self/cwd/run"], "cannot access this directory"),
    ],
)
def test_an_unsatisfiable_command_fails_with_one_line(cluster, tmp_path, options, cause):
    output = cluster.run_command(
        "train", "stargate", "--data", DATA_URL, *TINY_OPTIONS, *options, cwd=tmp_path, status=1
    )
    assert cause in output and len(output.splitlines()) == 1, output


def test_a_run_survives_losing_a_worker_an_upload_a_node_its_driver_and_a_checkpoint(
    cluster, s3, tmp_path
):
    run, key = f"{BUCKET}/chaos", "k" * 40
    command = [
        "train",
        "stargate",
        "--data",
        DATA_URL,
        "--out",
        run,
        *TINY_OPTIONS,
        "--set",
        "training.steps=180",
        "--set=history.inertia_seconds=0",
        "--set=loss.acceleration=0",
        "--wandb",
        "tests",
    ]
    wandb_environment = {"WANDB_DIR": str(tmp_path), "WANDB_API_KEY": key}
    driver = cluster.start_command(*command, "--workers", 2, **wandb_environment)

    def list_checkpoint_steps():
        assert driver.poll() in (None, -9, 0), driver.output()
        return [
            int(step)
            for step in re.findall(r"chaos/stages/motion/step-(\d+)", " ".join(s3.uploads))
        ]

    def get_resumed_step(restart_count):
        list_checkpoint_steps()
        steps = re.findall(r"resumes from step (\d+)", driver.output())
        return len(steps) >= restart_count and int(steps[restart_count - 1])

    def run_after_next_checkpoint(action):
        count = len(list_checkpoint_steps())
        wait_until(lambda: len(list_checkpoint_steps()) > count)
        action()

    run_after_next_checkpoint(lambda: kill_process_trees(cluster.find_processes(WORKER_TITLE)[0]))
    assert wait_until(lambda: get_resumed_step(1)) == list_checkpoint_steps()[-1]

    def interrupt_upload(key):
        if "/step-" not in key:
            return True
        kill_process_trees(*cluster.find_processes(WORKER_TITLE))
        s3.on_upload = lambda key: True
        return False

    run_after_next_checkpoint(lambda: setattr(s3, "on_upload", interrupt_upload))
    assert wait_until(lambda: get_resumed_step(2)) == list_checkpoint_steps()[-1]

    run_after_next_checkpoint(
        lambda: kill_process_trees(
            next(node for node in cluster.nodes[1:] if cluster.find_processes(WORKER_TITLE, [node]))
        )
    )
    assert wait_until(lambda: get_resumed_step(3)) == list_checkpoint_steps()[-1]

    run_after_next_checkpoint(lambda: kill_process_trees(driver))
    assert_nothing_is_reserved(cluster)
    first_output, (*_, previous_step, newest_step) = driver.output(), list_checkpoint_steps()
    corrupt_key = s3.fs.glob(f"{run}/stages/motion/step-{newest_step:09}-*")[0]
    s3.fs.pipe_file(corrupt_key, s3.fs.cat_file(corrupt_key)[:-100])
    driver = cluster.start_command(*command, "--workers", 1, **wandb_environment)
    assert driver.wait(300) == 0, driver.output()
    assert "is damaged" in driver.output() and get_resumed_step(1) == previous_step

    assert sorted(set(list_checkpoint_steps())) == list(range(15, 181, 15))
    assert len(s3.fs.glob(f"{run}/stages/motion/step-*")) == 1
    rows = [json.loads(line) for line in s3.fs.cat_file(f"{run}/metrics.jsonl").splitlines()]
    steps, learning_rates = (
        [row["step"] for row in rows],
        [row["learning_rate"] for row in rows[20:]],
    )
    assert (
        steps == sorted(set(steps))
        and steps[-1] == 180
        and learning_rates == sorted(learning_rates, reverse=True)
    )
    assert rows[-1]["val_loss"] < 0.8 * next(row["val_loss"] for row in rows if "val_loss" in row)

    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert len(logs) == 2 and logs[0].name == logs[1].name  # One run, from two drivers.
    assert (
        b"motion/val_loss" in logs[1].read_bytes()
        and b"motion/windows_per_second" in logs[1].read_bytes()
    )
    outputs = [
        first_output.encode(),
        driver.output().encode(),
        *map(s3.fs.cat_file, s3.fs.find(run)),
    ]
    outputs += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    for secret in (key, s3.environment["AWS_SECRET_ACCESS_KEY"]):
        assert not any(secret.encode() in content for content in outputs)


@pytest.mark.timeout(1200)
def test_a_third_generator_is_swept_with_early_stopping_through_a_kill_and_then_served(
    cluster, s3, corpus, tmp_path
):
    out = f"{BUCKET}/sweep"
    sweep = {
        "generator": "third",
        "space": {"shake": [3, 0, 6, 9]},
        "search": "grid",
        "early_stopping": {"rungs": 2},
        "extractor_steps": 10,
    }
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    for node in [node for node in cluster.nodes[1:] if node.poll() is None][1:]:
        kill_process_trees(node)  # Two CPUs remain, which fit one trial of two workers.
    wait_until(lambda: cluster.run_python("print(ray.cluster_resources()['CPU'])") == "2.0")
    command = [
        "tune",
        tmp_path / "sweep.yaml",
        "--data",
        DATA_URL,
        "--out",
        out,
        "--workers",
        2,
        "--wandb",
        "tests",
    ]
    driver = cluster.start_command(*command, WANDB_DIR=str(tmp_path))
    wait_until(
        lambda: (
            driver.poll() is not None
            or any("trials/0001/stages" in key and "/step-" in key for key in s3.uploads)
        ),
        400,
    )
    assert driver.poll() is None, driver.output()
    kill_process_trees(driver)
    assert_nothing_is_reserved(cluster)
    cluster.run_command(*command, WANDB_DIR=str(tmp_path))
    assert_nothing_is_reserved(cluster)

    table = list(csv.DictReader(io.StringIO(s3.fs.cat_file(f"{out}/results.csv").decode())))
    assert [(row["shake"], row["status"]) for row in table] == [
        ("0", "finished"),
        ("3", "finished"),
        ("6", "stopped"),
        ("9", "stopped"),
    ]
    assert yaml.safe_load(s3.fs.cat_file(f"{out}/best.yaml"))["shake"] == 0
    assert s3.fs.cat_file(f"{out}/results.png").startswith(b"\x89PNG")
    for pattern in (
        "stages/extractor/final-",
        "shared/posture-[^ ]*/final-",
        "trials/0000/stages/mapping/final-",
    ):
        assert len(re.findall(pattern, " ".join(s3.uploads))) == 1, pattern
    group = f"sweep-{json.loads(s3.fs.cat_file(f'{out}/sweep.json'))['id'][:6]}".encode()
    assert (
        len({log.name for log in tmp_path.glob("wandb/*/*.wandb") if group in log.read_bytes()})
        == 4
    )

    audio, port = next(corpus.glob("*/*.wav")), find_free_port()
    server = cluster.start_command("serve", f"{out}/best", "--port", port)
    response = connect_to_server(server, port).post(
        "/v1/models/best/generate", files={"audio": audio.read_bytes()}
    )
    cluster.run_command("generate", f"{out}/best", audio, "-o", f"{BUCKET}/motion.bvh")
    assert response.content == s3.fs.cat_file(f"{BUCKET}/motion.bvh")
