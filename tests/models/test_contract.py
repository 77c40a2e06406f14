"""Properties that every generator must have."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from gestures import InputError
from gestures.models.fine_tuning import inherit_statistics
from gestures.models.registry import make_config
from gestures.models.serialization import load_generator
from gestures.training.trainer import StageTrainer
from tests.support import (
    GENERATORS,
    build_generator,
    get_synthetic_take,
    make_random_batch,
    make_vocabulary,
)

WORD_WIDTHS = {"semgest": 512, "stargate": 768}


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("preset", [pytest.param("paper", marks=pytest.mark.slow), "base", "tiny"])
def test_stage_updates_all_of_its_modules_and_no_others(name, preset):
    generator = build_generator(
        name, preset, {"training.weight_decay": 0, "history.dropout": 0, "text.dropout": 0}
    )
    trained_keys = set()
    for stage in generator.stages():
        initial_state = {key: value.clone() for key, value in generator.state_dict().items()}
        trainer = StageTrainer(generator, stage, make_vocabulary(generator))
        for _ in range(2):
            assert trainer.step(make_random_batch(generator, stage), 0.5)
        for key, parameter in generator.named_parameters():
            if key.split(".")[0] in stage.trains:
                assert parameter.grad.abs().max() > 0 and not parameter.equal(initial_state[key]), (
                    key
                )
                trained_keys.add(key)
        for key, value in generator.state_dict().items():
            assert key.split(".")[0] in stage.trains or value.equal(initial_state[key]), key
    assert trained_keys == dict(generator.named_parameters()).keys()


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_batch_without_labels_or_words_gives_every_parameter_a_gradient(name, precision):
    generator = build_generator(name, changes={"training.precision": precision})
    for stage in generator.stages():
        trainer = StageTrainer(generator, stage, make_vocabulary(generator))
        batch = make_random_batch(generator, stage, labelled=False)
        assert (
            trainer.step(batch, 0.5)["loss"].isfinite()
            and trainer.validate(batch)["loss"].isfinite()
        )
        assert all(parameter.grad is not None for parameter in trainer.parameters.values())


@pytest.mark.parametrize("name", GENERATORS)
def test_every_stage_lowers_its_loss(name):
    generator = build_generator(name)
    for stage in generator.stages():
        trainer, batch = (
            StageTrainer(generator, stage, make_vocabulary(generator)),
            make_random_batch(generator, stage),
        )
        initial_loss = trainer.validate(batch)["loss"]
        for _ in range(25):
            trainer.step(batch, 0.1)
        assert trainer.validate(batch)["loss"] < 0.95 * initial_loss, stage.name


@pytest.mark.parametrize("name", GENERATORS)
def test_restored_trainer_takes_an_identical_next_step(name):
    original, restored = (
        StageTrainer(generator, generator.stages()[-1], make_vocabulary(generator))
        for generator in (build_generator(name), build_generator(name))
    )
    batch = make_random_batch(original.generator, original.loss.stage)
    for _ in range(3):
        original.step(batch, 0.2)
    restored.load_state_dict(original.state_dict())
    for trainer in (original, restored):
        trainer.step(batch, 0.3)
    torch.testing.assert_close(restored.state_dict(), original.state_dict(), atol=0, rtol=0)


def test_non_finite_step_leaves_weights_and_buffers_unchanged():
    generator = build_generator("stargate", changes={"graph.norm": "batch"})
    trainer = StageTrainer(generator, generator.stages()[0], make_vocabulary(generator))
    batch, initial_state = (
        make_random_batch(generator, trainer.loss.stage),
        {key: value.clone() for key, value in trainer.get_ema_state_dict().items()},
    )
    batch["poses"][0] = torch.nan
    assert trainer.step(batch, 0.5) is None
    torch.testing.assert_close(trainer.get_ema_state_dict(), initial_state)


@pytest.mark.parametrize(
    ("name", "preset"), [("semgest", "base"), ("stargate", "base"), ("stargate", "live")]
)
def test_default_presets_have_at_least_five_million_parameters(name, preset):
    generator = build_generator(name, preset, word_width=WORD_WIDTHS[name])
    assert sum(parameter.numel() for parameter in generator.parameters()) >= 5e6


def test_fine_tuning_keeps_new_word_statistics_if_the_source_had_no_words():
    source, generator = build_generator("stargate"), build_generator("stargate")
    source.get_scaler("words").set_statistics(torch.zeros(24), torch.zeros(24))
    source.get_scaler("mfcc").mean += 1
    inherit_statistics(generator, source, source_had_words=False)
    assert generator.get_scaler("words").scale.min() > 0.5 and generator.get_scaler(
        "mfcc"
    ).mean.equal(source.get_scaler("mfcc").mean)


@pytest.mark.parametrize(
    ("name", "expected_shapes"),
    [
        ("semgest", {"gestures": (64,), "semantics": (64,)}),
        ("stargate", {"adjacency": (3, 43, 43), "wrist_speed": ()}),
    ],
)
@torch.no_grad()
def test_diagnostics_have_the_documented_shapes_and_need_a_full_window(name, expected_shapes):
    generator, words = build_generator(name).eval(), get_synthetic_take().words
    text_encoder = SimpleNamespace(embed=lambda texts: torch.randn(len(texts), 24))
    poses = torch.randn(100, generator.poses.channels)
    diagnostics = generator.collect_diagnostics(poses, words, text_encoder)
    assert {key: values.shape[1:] for key, values in diagnostics.items()} == expected_shapes
    assert generator.collect_diagnostics(poses[:20], words, text_encoder) == {}


def test_invalid_override_error_names_the_key():
    with pytest.raises(
        InputError, match="unknown setting loss.lambda_jiont; did you mean loss.lambda_joint"
    ):
        make_config("semgest", overrides={"loss": {"lambda_jiont": 1}})
    with pytest.raises(InputError, match="training.learning_rate: Input should be greater than 0"):
        make_config("stargate", overrides={"training.learning_rate": "-1e-3"})


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda metadata, weights_path: metadata.update(format_version=99), "format version 99"),
        (
            lambda metadata, weights_path: metadata["config"]["decoder"].update(width=7),
            "do not match the config",
        ),
        (
            lambda metadata, weights_path: weights_path.write_bytes(
                weights_path.read_bytes()[:-1] + b"x"
            ),
            "checksum",
        ),
        (lambda metadata, weights_path: weights_path.unlink(), "no such file"),
    ],
)
def test_corrupted_model_directory_is_rejected(model_directories, tmp_path, corrupt, message):
    model_directory = shutil.copytree(model_directories["stargate"], tmp_path / "model")
    metadata = json.loads((model_directory / "model.json").read_text())
    corrupt(metadata, model_directory / "weights.safetensors")
    (model_directory / "model.json").write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=message):
        load_generator(model_directory)


@pytest.mark.parametrize(
    ("modules", "blocked_modules"),
    [
        (
            "gestures.models.stargate.generator, gestures.models.semgest.generator, "
            "gestures.training.trainer",
            "ray av librosa open_clip",
        ),
        ("gestures.inference.model", "ray"),
        ("gestures.cli", "torch ray numpy"),
        ("gestures.training.window_sampling, gestures.serving.http.gateway", "torch"),
    ],
)
def test_modules_import_without_unneeded_libraries(modules, blocked_modules):
    script = f"import sys; sys.modules.update(dict.fromkeys({blocked_modules.split()}))"
    script += f"; import {modules}"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
