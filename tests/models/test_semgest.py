import copy
import json

import pytest
import torch
from diffusers import DDIMScheduler
from torch.nn import functional as F
from transformers import ASTConfig, ASTModel

from gestures import InputError
from gestures.models.layers import select_chunk
from gestures.models.registry import make_config
from gestures.models.semgest.diffusion import Diffusion
from gestures.models.serialization import load_generator
from gestures.motion.formats.smplx import SKELETON
from gestures.training.trainer import StageLoss, StageTrainer
from tests.support import build_generator, make_random_batch, make_vocabulary, save_generator

PAPER_LOSS = {"loss": make_config("semgest", "paper").loss.model_dump(), "sequence_chunks": 1}
RECONSTRUCTION_MODULES = {"prior_encoder", "prior_decoder", "refiner", "cues"}
GENERATION_MODULES = {"fusion", "denoiser", "prior_decoder", "refiner", "cues"}
MODULES_BY_LOSS_TERM = {
    "filterbank": {"audio_encoder", "audio_tasks"},
    "power": {"audio_encoder", "audio_tasks"},
    "emotion": {"audio_encoder", "audio_tasks"},
    "reconstruction": {"gesture_space"},
    "alignment": {"projection"},
    "ldm": {"fusion", "denoiser"},
    **dict.fromkeys(["rec", "rec_vel", "joint_rec", "joint_rec_vel"], RECONSTRUCTION_MODULES),
    **dict.fromkeys(
        ["gen", "gen_vel", "joint_gen", "joint_gen_vel", "acceleration"], GENERATION_MODULES
    ),
}


def prepare_stage(stage_name, changes=None, **options):
    generator = build_generator("semgest", changes=changes).eval()
    stage = next(stage for stage in generator.stages() if stage.name == stage_name)
    return (
        generator,
        stage,
        generator.standardize(
            make_random_batch(generator, stage, **options), make_vocabulary(generator)
        ),
    )


def test_each_loss_term_has_gradients_in_the_expected_modules():
    """This also shows that the generation loss backpropagates through sampling."""
    generator, modules_by_term = build_generator("semgest"), {}
    for stage in generator.stages():
        StageTrainer(generator, stage, None)
        terms = stage.loss(
            generator.standardize(make_random_batch(generator, stage), make_vocabulary(generator))
        )
        for name, term in terms.items():
            generator.zero_grad()
            term.backward(retain_graph=True)
            modules_by_term[name] = {
                key.split(".")[0]
                for key, parameter in generator.named_parameters()
                if parameter.grad is not None and parameter.grad.any()
            }
    assert modules_by_term == MODULES_BY_LOSS_TERM


def test_nine_loss_terms_and_their_sum_match_the_paper(monkeypatch):
    generator, stage, batch = prepare_stage("joint", PAPER_LOSS)
    decoded, decode = [], generator._decode_poses
    monkeypatch.setattr(
        generator, "_decode_poses", lambda *inputs: decoded.append(decode(*inputs)) or decoded[-1]
    )
    terms = StageLoss(generator, stage)(batch)
    elbows = [
        3 * generator.poses.joints.index(j) + axis
        for j in SKELETON.get_joint_indices(["left_elbow", "right_elbow"])
        for axis in range(3)
    ]
    total, target = terms["ldm"], batch["poses"]
    for name, poses in zip(("rec", "gen"), decoded[0].chunk(2), strict=True):
        for suffix, (actual, expected) in (
            ("", (poses, target)),
            ("_vel", (poses.diff(dim=1), target.diff(dim=1))),
        ):
            pose_loss, elbow_loss = (
                F.huber_loss(actual, expected),
                F.huber_loss(actual[..., elbows], expected[..., elbows]),
            )
            torch.testing.assert_close(
                (terms[name + suffix], terms[f"joint_{name}{suffix}"]), (pose_loss, elbow_loss)
            )
            total = total + pose_loss + 100 * elbow_loss
    assert len(terms) == 10
    torch.testing.assert_close(terms["loss"], total)


def test_frozen_modules_stay_in_eval_mode_during_the_joint_stage():
    generator, stage, _ = prepare_stage("joint")
    StageTrainer(generator, stage, make_vocabulary(generator)).step(
        make_random_batch(generator, stage), 0.5
    )
    assert {name for name, module in generator.named_children() if module.training} == set(
        stage.trains
    )


def test_unlabelled_takes_add_nothing_to_the_emotion_and_alignment_losses():
    for stage_name, term in (("audio", "emotion"), ("semantic", "alignment")):
        for labelled in (True, False):
            _, stage, batch = prepare_stage(stage_name, labelled=labelled)
            assert bool(stage.loss(batch)[term]) == labelled


def test_audio_stage_reconstructs_the_clean_filterbank_from_a_noisy_one(monkeypatch):
    generator, stage, batch = prepare_stage("audio")
    captured = {}
    generator.audio_encoder.register_forward_pre_hook(
        lambda _, inputs: captured.update(noisy=inputs[0])
    )
    monkeypatch.setattr(
        generator.audio_tasks,
        "compute_losses",
        lambda _, clean, *rest: captured.update(clean=clean),
    )
    generator.train()
    stage.loss(batch)
    assert captured["clean"].shape[1:] == (113, 128)
    assert float((captured["noisy"] - captured["clean"]).std()) == pytest.approx(0.3, rel=0.05)


@pytest.mark.parametrize(
    "input_name", ["filterbank", "words", "onset", "speaker", "history", "noise"]
)
def test_every_input_affects_the_poses_without_frame_conditioning(input_name):
    generator, _, batch = prepare_stage(
        "joint", {"frames.channels": [], "history.inertia_seconds": 0}
    )
    inputs = batch | {"history": batch["poses"][:, :4], "noise": torch.randn(2, 64)}

    def generate_poses(inputs):
        state = generator.start(inputs["speaker"]) | {"history": inputs["history"]}
        return generator.step(select_chunk(generator.encode(inputs, 2), 0), state, inputs["noise"])[
            0
        ]

    assert not generate_poses(inputs | {input_name: inputs[input_name].flip(0)}).allclose(
        generate_poses(inputs), atol=1e-5
    )


@pytest.mark.parametrize("preset", ["paper", "base"])
@pytest.mark.parametrize("schedule", ["linear", "scaled_linear"])
def test_noising_and_ddim_agree_with_diffusers(preset, schedule):
    config = make_config("semgest", preset, {"diffusion.schedule": schedule}).diffusion
    diffusion, prediction = (
        Diffusion(config),
        "epsilon" if config.prediction == "noise" else "sample",
    )
    scheduler = DDIMScheduler(
        config.steps,
        config.beta_start,
        config.beta_end,
        schedule,
        clip_sample=False,
        prediction_type=prediction,
        timestep_spacing="trailing",
    )
    torch.manual_seed(0)
    latent, noise, timesteps = torch.randn(3, 8), torch.randn(3, 8), torch.tensor([0, 50, 99])
    torch.testing.assert_close(
        diffusion.add_noise(latent, noise, timesteps)[0],
        scheduler.add_noise(latent, noise, timesteps),
        atol=1e-5,
        rtol=0,
    )

    def denoise(noisy, timestep):
        return noisy.tanh() * 0.5 + timestep.reshape(-1, 1) / 1000

    scheduler.set_timesteps(config.sampling_steps)
    expected = noise
    for timestep in scheduler.timesteps:
        expected = scheduler.step(denoise(expected, timestep), timestep, expected).prev_sample
    sampled = diffusion.sample_ddim(
        lambda noisy, step: denoise(noisy, diffusion.timesteps[step]), noise
    )
    torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)


def test_only_the_base_schedule_ends_near_pure_noise():
    final_alpha_bars = [
        float(Diffusion(make_config("semgest", preset).diffusion).alpha_bar[-1])
        for preset in ("base", "paper")
    ]
    assert final_alpha_bars[0] < 0.005 and final_alpha_bars[1] == pytest.approx(0.525, abs=0.001)


def test_pretrained_position_embeddings_are_cropped_to_the_chunk(tmp_path):
    sizes = {
        "hidden_size": 64,
        "num_attention_heads": 2,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
    }
    source = ASTModel(
        ASTConfig(**sizes, patch_size=32, frequency_stride=32, time_stride=24, max_length=200)
    )
    torch.nn.init.normal_(source.embeddings.position_embeddings)
    source.save_pretrained(tmp_path)
    generator = build_generator("semgest", changes={"audio.pretrained": str(tmp_path)})
    generator.load_pretrained()
    cropped, original = (
        ast.embeddings.position_embeddings[0] for ast in (generator.audio_encoder.ast, source)
    )
    # Compare the second band's first patch. A band has 4 patches after cropping, and 8 before.
    assert cropped[2 + 4].equal(original[2 + 8])
    with pytest.raises(InputError, match="needs audio.width=64"):
        build_generator(
            "semgest", changes={"audio.pretrained": str(tmp_path), "audio.width": 32}
        ).load_pretrained()


def test_pretrained_ast_with_missing_keys_is_rejected_with_their_names(tmp_path):
    generator = build_generator("semgest", changes={"audio.pretrained": str(tmp_path)})
    source = ASTModel(generator.audio_encoder.ast.config)
    weights = source.state_dict()
    del weights["layernorm.weight"], weights["embeddings.cls_token"]
    source.save_pretrained(tmp_path, state_dict=weights)
    with pytest.raises(InputError, match=r"missing keys: embeddings.cls_token, layernorm.weight\)"):
        generator.load_pretrained()


@torch.no_grad()
def test_layers_that_skip_unused_tokens_match_the_library_layers():
    generator = build_generator("semgest", "base").eval()
    encoder, summary = generator.audio_encoder, generator.prior_encoder.summary
    for weight in generator.parameters():  # The AST's two pooled tokens start out equal.
        weight += 0.05 * torch.randn_like(weight)
    filterbank = torch.randn(3, generator.config.filterbank_rows, 128)
    expected = encoder.output(encoder.ast(filterbank).pooler_output)
    torch.testing.assert_close(encoder(filterbank), expected)
    tokens = torch.randn(3, 9, generator.config.transformer.width)
    expected = summary.encoder(torch.cat([summary.token.expand(3, -1, -1), tokens], 1))[:, 0]
    torch.testing.assert_close(summary(tokens), expected)


def test_loaded_ast_holds_its_weights_and_is_built_on_first_use(tmp_path):
    source = build_generator("semgest", changes={"audio.dropout": 0.5}).eval()
    generator, _ = load_generator(save_generator(tmp_path, "semgest", source))
    filterbank = torch.randn(2, source.config.filterbank_rows, 128)
    torch.testing.assert_close(generator.state_dict(), source.state_dict(), atol=0, rtol=0)
    expected = source.audio_encoder.requires_grad_(False)(filterbank)
    for encoder in (copy.deepcopy(generator).audio_encoder, generator.audio_encoder):
        parameters, rng_state = set(encoder.parameters()), torch.get_rng_state()
        assert not isinstance(encoder.ast, ASTModel)
        assert encoder(filterbank).equal(expected) and isinstance(encoder.ast, ASTModel)
        assert set(encoder.parameters()) == parameters and torch.get_rng_state().equal(rng_state)
        assert not any(parameter.requires_grad for parameter in parameters)
    assert isinstance(build_generator("semgest").audio_encoder.ast, ASTModel)


def test_loaded_ast_trains_like_the_saved_one(tmp_path):
    source = build_generator("semgest")
    generators = source, load_generator(save_generator(tmp_path, "semgest", source))[0]
    batch = make_random_batch(source, source.stages()[0])
    trainers = [StageTrainer(generator, generator.stages()[0], None) for generator in generators]
    for trainer in trainers:
        assert trainer.step(batch, 0.5)
    torch.testing.assert_close(*(trainer.state_dict() for trainer in trainers))


def test_ast_weights_that_do_not_match_the_config_are_rejected(tmp_path):
    metadata_path = save_generator(tmp_path, "semgest", build_generator("semgest")) / "model.json"
    metadata = json.loads(metadata_path.read_text())
    metadata["config"]["audio"]["feedforward"] += 1
    metadata_path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="do not match its config"):
        load_generator(tmp_path)[0].audio_encoder.get_ast()
