import numpy as np
import pytest
import torch
from scipy import signal
from torch.nn import functional as F

from gestures.models import augmentation
from gestures.models.layers import DilatedEncoder, InertiaFilter, select_chunk
from gestures.models.stargate.graph import build_adjacency_matrices
from gestures.motion.formats.smplx import SKELETON
from gestures.training.trainer import StageLoss
from tests.support import build_generator, make_random_batch, make_vocabulary

NO_NOISE = torch.zeros(2, 0)


def prepare_generator(changes=None):
    generator = build_generator("stargate", changes=changes).eval()
    batch = generator.standardize(
        make_random_batch(generator, generator.stages()[0]), make_vocabulary(generator)
    )
    return generator, batch, generator.encode(batch, generator.config.sequence_chunks)


@pytest.mark.parametrize(("audio_only", "expected_count"), [(False, 43.5e6), (True, 30.9e6)])
def test_paper_preset_has_the_published_parameter_count(audio_only, expected_count):
    generator = build_generator("stargate", "paper", {"audio_only": audio_only}, word_width=768)
    assert sum(parameter.numel() for parameter in generator.parameters()) == pytest.approx(
        expected_count, rel=0.1
    )
    assert (generator.features.text is None) == audio_only
    assert (
        generator.features.fps
        == generator.timing.history
        == generator.timing.before
        == generator.timing.after
        == 60
    )


@pytest.mark.parametrize(("past", "future"), [(60, 50), (30, 26), (30, 1), (3, 30), (4, 0), (0, 0)])
def test_speech_encoder_receptive_field_covers_the_context_and_is_aligned(past, future):
    torch.manual_seed(0)
    encoder = DilatedEncoder(4, (4,) * 6, past, future)
    speech = torch.randn(1, past + future + 5, 4, requires_grad=True)
    output = encoder(speech)
    assert output.shape == (1, 5, 4)
    input_frames = (
        torch.autograd.grad(output[0, 2, 0], speech)[0].abs().sum(-1)[0].nonzero().flatten()
    )
    assert (input_frames[0], input_frames[-1]) == (2 + (past + future) % 2, 2 + past + future)
    # With only the shortcuts left, an output frame depends only on the aligned input frame.
    for convolution in encoder.convolutions:
        convolution.requires_grad_(False).weight.zero_()
    assert (
        torch.autograd.grad(encoder(speech)[0, 2, 0], speech)[0].abs().sum(-1).argmax() == 2 + past
    )


def test_adjacency_matrices_follow_the_skeleton():
    space = build_generator("stargate").poses
    self_edges, bones, indirect = build_adjacency_matrices(space)

    def has_edge(matrix, a, b):
        return bool(
            matrix[tuple(space.joints.index(joint) for joint in SKELETON.get_joint_indices([a, b]))]
        )

    assert (
        self_edges.equal(torch.eye(43)) and bones.equal(bones.T) and bones.count_nonzero() == 2 * 42
    )
    assert has_edge(bones, "left_elbow", "left_wrist") and has_edge(
        indirect, "left_elbow", "right_elbow"
    )
    assert has_edge(indirect, "left_middle2", "left_ring2") and not has_edge(
        indirect, "left_middle2", "left_pinky2"
    )


def test_dynamic_adjacency_adds_attention_to_the_learned_matrices():
    encoder = build_generator("stargate").motion_encoder
    dynamic = encoder.blocks[0].compute_adjacency(
        encoder.to_node_features(torch.randn(2, 30, 129)), encoder.adjacency
    )
    assert dynamic.shape == (2, 3, 43, 43) and not dynamic[0].allclose(dynamic[1])
    torch.testing.assert_close((dynamic - encoder.adjacency).sum(-2), torch.ones(2, 3, 43))


def test_hidden_state_and_history_affect_the_next_chunk():
    generator, batch, encoded = prepare_generator()
    initial_state = generator.start(batch["speaker"])
    assert not initial_state["history"].any()
    poses, state = generator.step(select_chunk(encoded, 0), initial_state, NO_NOISE)
    assert state["history"][:, -15:].equal(poses)
    next_poses = generator.step(select_chunk(encoded, 1), state, NO_NOISE)[0]
    for key in ("hidden", "history"):
        assert not generator.step(
            select_chunk(encoded, 1), state | {key: initial_state[key]}, NO_NOISE
        )[0].allclose(next_poses)


def test_latent_buffer_affects_the_poses_but_not_the_hidden_state():
    generator, batch, encoded = prepare_generator()
    perturbed = encoded["speech"][:, 0].clone()
    perturbed[:, 15:] += 1
    (poses, state), (other_poses, other_state) = (
        generator.step({"speech": speech}, generator.start(batch["speaker"]), NO_NOISE)
        for speech in (encoded["speech"][:, 0], perturbed)
    )
    assert not poses.allclose(other_poses) and state["hidden"].equal(other_state["hidden"])


def test_the_loss_is_huber_on_rotations_and_on_positions():
    generator, batch, encoded = prepare_generator(
        {"loss.position": 1, "loss.velocity": 0, "loss.acceleration": 0}
    )
    state, chunks = (
        augmentation.sample_initial_state(
            generator, batch["speaker"], batch["poses"], generator.config.history
        ),
        [],
    )
    for index in range(generator.config.sequence_chunks):
        poses, state = generator.step(select_chunk(encoded, index), state, NO_NOISE)
        chunks.append(poses)
    pair = torch.cat(chunks, 1), batch["poses"][:, 30:]
    positions = [
        generator.poses.compute_positions(poses)[:, :, generator.poses.joints] * 10
        for poses in pair
    ]
    terms = StageLoss(generator, generator.stages()[0])(batch)
    expected = {"rotation": F.huber_loss(*pair), "position": F.huber_loss(*positions)}
    torch.testing.assert_close(terms, expected | {"loss": sum(expected.values())})
    assert torch.autograd.grad(terms["position"], generator.decoder.output.weight)[0].any()


def test_mirroring_has_the_configured_probability_and_is_off_in_eval_mode():
    generator = build_generator("stargate", changes={"pose.mirror": 0.5})
    poses = torch.randn(400, 2, 129)
    augmented, is_mirrored = augmentation.mirror_poses(generator.train(), poses)
    assert 0.4 < is_mirrored.mean() < 0.6
    assert augmented[is_mirrored == 1].equal(
        generator.poses.mirror_poses(poses)[is_mirrored == 1]
    ) and augmented[is_mirrored == 0].equal(poses[is_mirrored == 0])
    assert augmentation.mirror_poses(generator.eval(), poses)[0].equal(poses)


def test_chunked_inertia_filter_matches_scipy_on_the_whole_sequence():
    inputs, inertia = torch.randn(1, 20, 2), InertiaFilter(0.04, 30, chunk_frames=4)
    poses = torch.zeros(1, 3, 2)
    for chunk in inputs.split(4, 1):
        poses = torch.cat([poses, inertia(chunk, poses, torch.ones(1))], 1)
    expected, decay = inputs.numpy(), np.exp(-1 / 1.2)
    for _ in range(3):
        expected = signal.lfilter([1 - decay], [1, -decay], expected, axis=1)
    np.testing.assert_allclose(poses[:, 3:], expected, atol=1e-5)


def test_inertia_filter_ignores_unprimed_history_and_can_be_disabled():
    inputs, history = torch.full((1, 4, 1), 3.0), torch.randn(1, 3, 1)
    torch.testing.assert_close(InertiaFilter(0.04, 30, 4)(inputs, history, torch.zeros(1)), inputs)
    assert InertiaFilter(0, 30, 4)(inputs, history, torch.ones(1)).equal(inputs)


def test_live_preset_decoder_is_causal():
    generator = build_generator("stargate", "live", {"decoder.width": 8}).eval()
    speech = torch.randn(1, 3, generator.decoder.onwards.input_size - 96, requires_grad=True)
    poses, _ = generator.step({"speech": speech}, generator.start(torch.zeros(1).long()), NO_NOISE)
    for frame in range(3):
        gradient = torch.autograd.grad(poses[0, frame].sum(), speech, retain_graph=True)[0]
        assert gradient[0].any(-1).tolist() == [other <= frame for other in range(3)]
