import json

import pytest

from gestures.evaluation.metrics.extractor import Extractor
from gestures.evaluation.options import Options
from gestures.evaluation.suite import Evaluation
from gestures.models.serialization import load_generator
from tests.harness import BUCKET, S3Server
from tests.support import build_generator, run_command, save_generator

pytestmark = pytest.mark.slow


@pytest.fixture
def s3():
    server = S3Server()
    yield server
    server.close()


def test_command_on_ray_and_s3_matches_in_process_evaluation(
    dataset_path, oracle_directory, s3, tmp_path
):
    run = save_generator(
        tmp_path / "run", "stargate", build_generator("stargate", changes={"audio_only": True})
    )
    for name, directory in {"data": dataset_path, "oracle": oracle_directory, "run": run}.items():
        s3.fs.put(str(directory), f"{BUCKET}/{name}", recursive=True)
    result = run_command(
        *("evaluate", f"{BUCKET}/run", f"{BUCKET}/oracle", "--data", f"{BUCKET}/data"),
        *("--out", f"{BUCKET}/out", "--extractor-steps", 5, "--resamples", 50),
        **s3.environment,
    )
    assert result.returncode == 0, result.stderr
    assert "Mismatched audio" in result.stdout and "too few samples" in result.stderr
    remote = json.loads(s3.fs.cat_file(f"{BUCKET}/out/report.json"))
    assert b"Dynamic adjacency" in s3.fs.cat_file(f"{BUCKET}/out/report.html")

    (metadata_path,) = s3.fs.glob(f"{BUCKET}/data/extractors/*/*/model.json")
    s3.fs.get(metadata_path.rpartition("/")[0], str(tmp_path / "extractor"), recursive=True)
    extractor, metadata = load_generator(tmp_path / "extractor", Extractor)
    assert remote["protocol"]["extractor"]["sha256"] == metadata.weights_sha256
    local = (
        Evaluation([run, oracle_directory], dataset_path, Options(resamples=50))
        .run(extractor)
        .content
    )
    assert [row["scores"] for row in remote["rows"]] == [row["scores"] for row in local["rows"]]
