from pathlib import Path

import pytest
import torch

from gestures.inference.model import load
from gestures.jobs.tune.sweep_file import read_sweep
from gestures.speech.audio.waveform import Audio
from gestures.training.trainer import StageTrainer
from tests.support import (
    build_generator,
    get_synthetic_take,
    make_random_batch,
    make_vocabulary,
    save_generator,
)

SWEEP_DIRECTORY = Path(__file__).parents[2] / "tune_configs"
ALL_STAGES = ["audio", "gesture", "semantic", "joint"]
# The generator, its config overrides, its stages, and whether audio and text affect its output.
ABLATIONS = [
    ("semgest", {"ablation.projection": False}, ["audio", "joint"], True, True),
    ("semgest", {"ablation.fusion": "concatenation"}, ALL_STAGES, True, True),
    ("semgest", {"ablation.fusion": "speech"}, ["audio", "joint"], True, False),
    ("semgest", {"ablation.fusion": "semantics"}, ALL_STAGES[1:], False, True),
    ("semgest", {"ablation.audio_encoder": "tcn"}, ALL_STAGES, True, True),
    ("semgest", {"ablation.alignment": "cosine"}, ALL_STAGES, True, True),
    ("stargate", {"audio_only": True}, ["motion"], True, False),
]


@pytest.mark.parametrize(("name", "changes", "stages", "uses_audio", "uses_text"), ABLATIONS)
def test_ablation_trains_every_parameter_and_ignores_removed_inputs(
    name, changes, stages, uses_audio, uses_text, encoders, tmp_path
):
    generator, trained_keys = build_generator(name, changes=changes, encoder=encoders[name]), set()
    assert [stage.name for stage in generator.stages()] == stages
    for stage in generator.stages():
        trainer = StageTrainer(generator, stage, make_vocabulary(generator) if uses_text else None)
        batch = make_random_batch(generator, stage)
        initial_loss = trainer.validate(batch)["loss"]
        for _ in range(4):
            trainer.step(batch, 0.1)
        assert trainer.validate(batch)["loss"] < initial_loss, stage.name
        trained_keys |= {
            key for key, parameter in trainer.parameters.items() if parameter.grad.any()
        }
    assert trained_keys == dict(generator.named_parameters()).keys()

    model = load(save_generator(tmp_path / "model", name, generator))

    def generate_rotations(samples, words):
        return model.generate(Audio(samples, 16_000), words).rotations

    audio, words = get_synthetic_take().audio, get_synthetic_take().words
    assert (
        generate_rotations(audio[::-1], words).equal(generate_rotations(audio, words)) != uses_audio
    )
    assert generate_rotations(audio, None).equal(generate_rotations(audio, words)) != uses_text


def test_concatenation_removes_cross_attention_and_tcn_removes_the_ast():
    changes = {"ablation.fusion": "concatenation", "ablation.audio_encoder": "tcn"}
    full_keys, ablated_keys = (
        " ".join(build_generator("semgest", changes=option).state_dict())
        for option in ({}, changes)
    )
    for name in ("speech_to_semantics", "audio_encoder.ast"):
        assert name in full_keys and name not in ablated_keys


@pytest.mark.parametrize(("alignment", "depends_on_scale"), [("mse", True), ("cosine", False)])
def test_only_cosine_alignment_is_scale_invariant(alignment, depends_on_scale):
    generator = build_generator(
        "semgest", changes={"ablation.alignment": alignment}
    ).requires_grad_(False)
    stage = generator.stages()[2]
    batch = generator.standardize(make_random_batch(generator, stage), make_vocabulary(generator))
    unscaled_loss = stage.loss(batch)["alignment"]
    for parameter in generator.projection.output.parameters():
        parameter *= 3
    assert torch.allclose(stage.loss(batch)["alignment"], unscaled_loss) != depends_on_scale


@pytest.mark.parametrize("name", ["semgest", "stargate"])
def test_ablation_sweep_has_the_full_model_and_every_ablation(name):
    sweep = read_sweep(SWEEP_DIRECTORY / f"{name}-ablations.yaml")
    ((key, dimension),) = sweep.space.items()
    full_config, *ablated_configs = (
        sweep.build_config({key: value}).to_flat_dict() for value in dimension.choices
    )
    assert full_config == sweep.build_config({}).to_flat_dict()
    differences = [
        {key: value for key, value in config.items() if value != full_config[key]}
        for config in ablated_configs
    ]
    assert differences == [changes for generator, changes, *_ in ABLATIONS if generator == name]
