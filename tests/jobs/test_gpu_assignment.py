"""A cluster whose one GPU resource has no device behind it, so every use of that GPU fails."""

import shutil

import pytest
import ray
import torch

from gestures import InputError
from gestures.jobs.prepare import prepare_dataset
from gestures.jobs.train.run import train_generator
from gestures.models.registry import make_config
from gestures.ray_utils import cluster
from gestures.ray_utils.resources import Placement

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU would be usable"),
]


@pytest.fixture(scope="module")
def source(corpus, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
        monkeypatch.setenv("GESTURES_WHISPER", "openai/whisper-tiny")
        cluster.connect_to_ray()
        assert ray.cluster_resources()["GPU"] == 1
        directory = tmp_path_factory.mktemp("source")
        motion_path = next(corpus.glob("upright/*.bvh"))
        for path in (motion_path, motion_path.with_suffix(".wav")):
            shutil.copy(path, directory)
        yield directory
        ray.shutdown()


def test_training_on_an_unusable_gpu_fails_on_its_first_attempt(source, tmp_path, caplog):
    dataset = prepare_dataset(source, tmp_path / "data").dataset
    config = make_config("stargate", "tiny", {"audio_only": True, "training.steps": 2})
    with pytest.raises(InputError, match="^a GPU was requested, but PyTorch .* --device cpu"):
        train_generator("stargate", config, dataset.root, tmp_path / "run", Placement())
    assert "will start again" not in caplog.text


def test_transcription_reserves_the_gpu_that_it_uses(source, tmp_path):
    with pytest.raises(InputError, match="a GPU was requested, but PyTorch .* --device cpu"):
        prepare_dataset(source, tmp_path, transcribe=True)
    (entry,) = prepare_dataset(
        source, tmp_path, transcribe=True, device="cpu"
    ).dataset.usable_entries
    assert entry.words > 0
