"""Jobs that commit 420cad2 started resume on Ray, and reuse the results that it cached."""

import shutil

import huggingface_hub.constants
import pytest

import gestures
from gestures.corpus.dataset import open_dataset
from tests.stored.support import (
    VERSION_1,
    invoke_cli,
    read_json,
    read_metric_rows,
    snapshot_files,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _cluster_with_text_encoders(request, tmp_path_factory):
    """Rebuild the Hugging Face cache that the jobs read, and then start Ray, which inherits it."""
    cache_directory = tmp_path_factory.mktemp("hub")
    for encoder_directory in VERSION_1.glob("bundles/*/text_encoder"):
        encoder = read_json(encoder_directory / "bundle.json")["encoder"]
        repository = cache_directory / f"models--{encoder['name'].replace('/', '--')}"
        shutil.copytree(encoder_directory, repository / "snapshots" / encoder["revision"])
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(encoder["revision"])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("HF_HUB_CACHE", str(cache_directory))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache_directory))
        request.getfixturevalue("ray_cluster")
        yield


def assert_resumed(run_directory, stored_rows, remaining_steps):
    """Each row holds wall-clock timings, so a repeated step would not reproduce its stored row."""
    rows = read_metric_rows(run_directory)
    assert rows[: len(stored_rows)] == stored_rows
    new_steps = [(row["stage"], row["step"]) for row in rows[len(stored_rows) :]]
    assert new_steps == [("joint", step) for step in remaining_steps]


def assert_generates_motion(model_directory, data_directory):
    recording = open_dataset(data_directory).read_take("upright/val")
    model = gestures.load(model_directory)
    motion = model.generate(gestures.Audio(recording.audio, 16_000), recording.words)
    assert len(motion) == len(recording.motion)
    assert motion.positions().isfinite().all()


def test_interrupted_run_resumes_from_its_checkpoint_and_reuses_the_feature_cache(stored):
    run_directory, data_directory = stored / "interrupted-run", stored / "dataset"
    stored_rows = read_metric_rows(run_directory)
    run_id = read_json(run_directory / "run.json")["id"]
    finished_stages = [run_directory / "stages" / name for name in ("audio", "gesture", "semantic")]
    reused_directories = [data_directory, *finished_stages]
    files_before = list(map(snapshot_files, reused_directories))

    config = stored / "configs/semgest.yaml"
    invoke_cli(
        "train", "semgest", "--config", config, "--data", data_directory, "--out", run_directory
    )

    assert_resumed(run_directory, stored_rows, remaining_steps=[3, 4])
    assert read_json(run_directory / "run.json")["id"] == run_id
    assert list(map(snapshot_files, reused_directories)) == files_before
    assert not (run_directory / "features").exists()
    assert_generates_motion(run_directory, data_directory)


def test_interrupted_sweep_resumes_and_reuses_its_finished_trial_and_shared_stages(stored):
    sweep_directory, data_directory = stored / "sweep", stored / "dataset"
    finished, interrupted = read_json(sweep_directory / "trials.json")["trials"]
    assert (finished["status"], interrupted["status"]) == ("finished", "running")
    stored_rows = read_metric_rows(sweep_directory / "trials/0001")
    reused_directories = [
        data_directory,
        sweep_directory / "shared",
        sweep_directory / "trials/0000",
    ]
    files_before = list(map(snapshot_files, reused_directories))

    config = stored / "configs/sweep.yaml"
    invoke_cli("tune", config, "--data", data_directory, "--out", sweep_directory)

    replayed, resumed = read_json(sweep_directory / "trials.json")["trials"]
    assert replayed == finished
    assert (resumed["status"], resumed["values"]) == ("finished", interrupted["values"])
    assert list(resumed["scores"]) == ["1", "2"]
    assert resumed["scores"]["1"] == interrupted["scores"]["1"]
    assert_resumed(sweep_directory / "trials/0001", stored_rows, remaining_steps=[2])
    assert list(map(snapshot_files, reused_directories)) == files_before
    assert_generates_motion(sweep_directory / "best", data_directory)


def test_evaluation_of_the_finished_run_reuses_the_extractor(stored, tmp_path):
    data_directory, report_directory = stored / "dataset", tmp_path / "report"
    (metadata_path,) = data_directory.glob("extractors/*/*/model.json")
    files_before = snapshot_files(data_directory)

    paths = [stored / "finished-run", "--data", data_directory, "--out", report_directory]
    invoke_cli("evaluate", *paths, "--split", "val", "--extractor-steps", 2, "--resamples", 50)

    extractor = read_json(report_directory / "report.json")["protocol"]["extractor"]
    assert extractor["sha256"] == read_json(metadata_path)["weights_sha256"]
    assert snapshot_files(data_directory) == files_before
    assert not list(report_directory.rglob("stages"))  # Training would have written checkpoints.
