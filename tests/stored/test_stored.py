"""Files written by commit 420cad2 load completely and give the same outputs. Starts no Ray."""

import sys

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file

import gestures
from gestures.common import storage
from gestures.corpus.dataset import open_dataset
from gestures.evaluation.metrics.extractor import Extractor
from gestures.models.serialization import load_generator
from gestures.training.checkpoints import CheckpointStore
from gestures.training.trainer import StageTrainer
from tests.stored.support import invoke_cli, snapshot_files
from tests.support import (
    GENERATORS,
    build_generator,
    get_synthetic_take,
    make_random_batch,
    make_vocabulary,
    save_generator,
)

MOTION_TOLERANCE = 1e-3  # Metres.


class CharacterEmbedder:
    """The text encoder with which `make.py` generated `expected.safetensors`."""

    def embed(self, words):
        return torch.tensor([[ord(c) / 10 - 11 for c in (word * 4)[:4]] for word in words])


def test_dataset_loads_audio_motion_words_and_labels(stored):
    expected = load_file(stored / "expected.safetensors")
    recording = open_dataset(stored / "data").read_take("take")
    intervals = [*recording.words, *recording.emotions, *recording.semantics]
    actual = {
        "audio": torch.from_numpy(recording.audio[::100].copy()),
        "positions": recording.motion.positions()[::10],
        "times": torch.tensor([interval[1:] for interval in intervals]),
    }
    torch.testing.assert_close(actual, {name: expected[name] for name in actual})


@pytest.mark.parametrize("name", GENERATORS)
def test_model_generates_the_stored_rotations(stored, name):
    generator = load_generator(stored / name)[0]
    recording = open_dataset(stored / "data").read_take("take")
    model = gestures.Model(generator, CharacterEmbedder())
    motion = model.generate(gestures.Audio(recording.audio, 16_000), recording.words)
    actual = motion.rotations[:, generator.poses.joints]
    expected = load_file(stored / "expected.safetensors")[name]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", GENERATORS)
def test_checkpoint_restores_trainer_state_and_step_count(stored, name):
    generator = load_generator(stored / name)[0]
    stage = generator.stages()[-1]
    checkpoint = CheckpointStore(storage.resolve_path(stored / name / "stage")).load_latest()
    trainer = StageTrainer(generator, stage, make_vocabulary(generator))
    trainer.load_state_dict(checkpoint.tensors)
    torch.testing.assert_close(trainer.state_dict(), checkpoint.tensors)
    assert trainer.step(make_random_batch(generator, stage), 0.5)
    assert trainer.step_count == checkpoint.step + 1


@pytest.mark.parametrize("name", GENERATORS)
def test_bundle_generates_the_stored_motion_offline(stored, tmp_path, monkeypatch, name):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    recording = open_dataset(stored / "dataset").read_take("upright/val")
    model = gestures.load(stored / "bundles" / name, device="cpu")
    expected = load_file(stored / "outputs.safetensors")[name]

    def compute_error(words):
        motion = model.generate(gestures.Audio(recording.audio, 16_000), words, seed=1)
        return (motion.positions()[::4] - expected).norm(dim=-1).max()

    assert compute_error(recording.words) < MOTION_TOLERANCE
    # The tolerance is tight enough to detect wrong word embeddings.
    other_words = [("other", start, end) for _, start, end in recording.words]
    assert compute_error(other_words) > MOTION_TOLERANCE


def test_extractor_computes_the_stored_features(stored):
    (metadata_path,) = stored.glob("dataset/extractors/*/*/model.json")
    extractor = load_generator(metadata_path.parent, Extractor)[0]
    actual = extractor.embed(open_dataset(stored / "dataset").read_take("upright/val").motion)
    torch.testing.assert_close(actual, load_file(stored / "outputs.safetensors")["extractor"])


def rerun_finished_training(stored, *options):
    paths = ["--data", stored / "dataset", "--out", stored / "finished-run"]
    invoke_cli("train", "stargate", "--config", stored / "configs/stargate.yaml", *paths, *options)


def test_finished_run_is_accepted_and_not_modified(stored):
    files_before = snapshot_files(stored)
    rerun_finished_training(stored)
    assert snapshot_files(stored) == files_before


def test_finished_run_rejects_a_changed_setting(stored):
    with pytest.raises(gestures.InputError, match=r"training\.seed"):
        rerun_finished_training(stored, "--set", "training.seed=1")


@pytest.fixture
def installed_plugin(stored, monkeypatch):
    """Register `plugin.py` through an entry point, as an installed distribution does."""
    metadata_directory = stored / "plugin-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[gestures.generators]\nreleased = plugin:Third\n"
    )
    monkeypatch.syspath_prepend(stored)
    yield "released"
    sys.modules.pop("plugin", None)


def test_released_plugin_builds_trains_and_generates(installed_plugin, tmp_path):
    generator = build_generator(installed_plugin, "base")
    assert [stage.name for stage in generator.stages()] == ["posture", "mapping"]
    for stage in generator.stages():
        module = generator.get_submodule(stage.name)
        weight_before = module.weight.detach().clone()
        assert StageTrainer(generator, stage, None).step(make_random_batch(generator, stage), 0.5)
        assert not torch.equal(module.weight, weight_before)

    model = gestures.load(save_generator(tmp_path / "model", installed_plugin, generator))
    motion = model.generate(gestures.Audio(get_synthetic_take().audio, 16_000))
    assert len(motion) == len(get_synthetic_take().motion)
    assert motion.positions().isfinite().all()
