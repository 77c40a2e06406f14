"""Checks that time scales with the dataset size and memory does not, on two nodes with S3.

    python -m benchmarks.scaling [--takes 12]

It prepares a synthetic corpus and one ten times its size, and trains one epoch on each. The object
stores are much smaller than the large corpus. Ray's startup time is excluded.
"""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from gestures.corpus import synthetic
from tests.harness import BUCKET, Cluster, S3Server

OBJECT_STORE_BYTES = 100 << 20
TRAIN_ARGUMENTS = ["--preset", "tiny", "--set", "audio_only=true", "--set", "training.epochs=1"]
PROCESS_TITLES = {
    "trainer": "ray::RayTrainWorker",
    "sampler": "ray::MapWorker",
    "reader": "ray::Map(",
}


def monitor_command(
    cluster: Cluster, *arguments: object
) -> tuple[dict[str, float], dict[str, float]]:
    """Run a command. Return when each output line appeared, and each role's peak private MB."""
    driver, line_times, peaks = cluster.start_command(*arguments), {}, {}
    while driver.poll() is None:
        for role, processes in [
            ("driver", [driver]),
            *((name, cluster.find_processes(title)) for name, title in PROCESS_TITLES.items()),
        ]:
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_info()
                    peaks[role] = max(peaks.get(role, 0), round((memory.rss - memory.shared) / 1e6))
        for _ in range(10):
            for line in driver.output().splitlines():
                line_times.setdefault(" ".join(line.split()[:2]), time.monotonic())
            time.sleep(0.1)
    assert driver.returncode == 0, driver.output()
    return line_times, peaks


def measure_corpus(
    cluster: Cluster, s3: S3Server, take_paths: list[Path], copy_count: int
) -> dict[str, object]:
    root = f"{BUCKET}/{copy_count}x"
    for copy_index in range(copy_count):
        for path in take_paths:
            content = path.read_bytes()
            # Change the last sample, so that the copy is not skipped as a duplicate.
            if path.suffix == ".wav":
                content = content[:-2] + copy_index.to_bytes(2, "little")
            s3.fs.pipe_file(f"{root}/source/{copy_index}-{path.name}", content)
    uploads: list[tuple[float, str]] = []
    s3.on_upload = lambda key: not uploads.append((time.monotonic(), key))
    _, prepare_peaks = monitor_command(
        cluster, "prepare", f"{root}/source", "--out", f"{root}/data"
    )
    dataset_bytes = s3.fs.du(f"{root}/data")
    shard_times = [upload_time for upload_time, key in uploads if key.endswith(".parquet")]
    # The first upload is the write check of the output directory, and the last is the manifest. The
    # interval from the first shard to the last excludes worker startup.
    prepare_seconds = uploads[-1][0] - uploads[0][0]
    steady_state_seconds = (
        (shard_times[-1] - shard_times[0]) * len(shard_times) / (len(shard_times) - 1)
    )
    line_times, train_peaks = monitor_command(
        cluster,
        "train",
        "stargate",
        "--data",
        f"{root}/data",
        "--out",
        f"{root}/run",
        "--workers",
        2,
        *TRAIN_ARGUMENTS,
    )
    metrics = [
        json.loads(line) for line in s3.fs.cat_file(f"{root}/run/metrics.jsonl").splitlines()
    ]
    return {
        "dataset MB": round(dataset_bytes / 1e6),
        "prepare s": round(prepare_seconds, 1),
        "steady state s": round(steady_state_seconds, 1),
        "features s": round(line_times["features 100%"] - line_times["features 0%"], 1),
        "epoch s": metrics[-1]["seconds"],
        "steps": metrics[-1]["step"],
        "prepare peak MB": prepare_peaks,
        "train peak MB": train_peaks,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--takes", type=int, default=12, help="the number of one-minute takes in the small corpus"
    )
    take_count = parser.parse_args().takes
    with contextlib.ExitStack() as stack:
        source_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for index in range(take_count):
            take = synthetic.make_take("upright", "neutral", 14, np.random.default_rng(index))
            synthetic.write_take(source_directory / f"take{index}", take)
        s3 = stack.enter_context(contextlib.closing(S3Server()))
        cluster = stack.enter_context(
            contextlib.closing(Cluster(s3.environment, 1, OBJECT_STORE_BYTES))
        )
        cluster.add_node()
        small_results, large_results = (
            measure_corpus(cluster, s3, list(source_directory.iterdir()), copy_count)
            for copy_count in (1, 10)
        )
    print(f"two nodes, each with an object store of {OBJECT_STORE_BYTES >> 20} MiB")
    for key, value in small_results.items():
        ratio = (
            f"  ({large_results[key] / value:.1f} times)" if isinstance(value, int | float) else ""
        )
        print(f"{key:16} {value} -> {large_results[key]}{ratio}")


if __name__ == "__main__":
    main()
