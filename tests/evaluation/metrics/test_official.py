"""Compares the official metrics with naive reference implementations of their definitions."""

import math
import pickle
import warnings
from dataclasses import replace

import librosa
import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from gestures import InputError, read_motion
from gestures.corpus.take import Label
from gestures.evaluation.controls import add_jitter, make_static_control, merge_joints
from gestures.evaluation.metrics.official import beat, beat2, common
from gestures.evaluation.metrics.official.body_model import read_body_model
from gestures.evaluation.metrics.official.encoders import read_encoder
from gestures.models.features import compute_moments
from gestures.motion.clip import Motion
from gestures.motion.formats.smplx import SKELETON
from gestures.motion.joint_sets import select_joints
from gestures.speech.audio.waveform import read_audio
from tests.evaluation import support
from tests.support import get_synthetic_take

LABELS = [Label(0.1, 0, 4), Label(0.7, 4, 6.5), Label(0.4, 6, 9)]


def make_random_motion(skeleton, frames, fps, seed):
    """Return smooth random motion, and its (frames, joints, 3) XYZ Euler angles in degrees."""
    noise = np.random.default_rng(seed).normal(size=(frames, len(skeleton.joints), 3))
    degrees = 8 * ndimage.gaussian_filter1d(noise, fps / 5, axis=0)
    local_rotations = Rotation.from_euler("XYZ", degrees.reshape(-1, 3), degrees=True).as_quat()
    local_rotations = torch.from_numpy(local_rotations).float().reshape(frames, -1, 4)
    return Motion(skeleton, local_rotations, torch.zeros(frames, 1, 3), fps), degrees


def compute_metrics(protocol, generated, real, audio, labels=LABELS):
    values, real_values = (
        protocol.extract_values(protocol.sample_motion(motion, real.seconds), ())
        for motion in (generated, real)
    )
    scores = common.compute_semantic_scores(labels, len(real_values), protocol.fps)
    beats = protocol.detect_audio_beats(audio, len(real_values))
    terms = protocol.compute_terms(values, real_values, beats, scores)
    return {name: float(rows[:, 0].sum() / rows[:, 1].sum()) for name, rows in terms.items()}


def find_minima(speed, order):
    return [
        index
        for index in range(1, len(speed) - 1)
        if speed[index]
        < min(*speed[max(index - order, 0) : index], *speed[index + 1 : index + order + 1], np.inf)
    ]


def compute_reference_alignment(audio_times, motion_times):
    gaps = [min((abs(a - m) for m in motion_times), default=math.inf) for a in audio_times]
    return np.mean([math.exp(-(gap**2) / 0.18) for gap in gaps])


def compute_reference_srgr(errors, threshold, fps):
    weights = [
        next((label.value for label in LABELS if label.start <= index / fps <= label.end), 0)
        for index in range(len(errors))
    ]
    return np.mean((errors < threshold) * np.array(weights)[:, None] / 0.165)


def test_beat_metrics_match_reference_including_official_bugs():
    skeleton, audio = support.make_beat_skeleton(), get_synthetic_take(sentences=8).audio
    (generated, generated_angles), (real, real_angles) = (
        make_random_motion(skeleton, 2450, 120, seed) for seed in (0, 1)
    )
    joints = [j for j, name in enumerate(skeleton.names) if name not in ("Hips", "Spine1", "Head")]
    generated_angles, real_angles = (
        degrees[1::8, joints][:300].reshape(300, 141) for degrees in (generated_angles, real_angles)
    )

    samples = audio[160_000:320_000]
    spectrum = np.abs(librosa.stft(samples, pad_mode="reflect"))
    with warnings.catch_warnings(action="ignore"):
        bands = librosa.filters.mel(sr=16_000, n_fft=2048, fmax=11_025)
    strength = librosa.onset.onset_strength(S=librosa.power_to_db(bands @ spectrum**2))
    onsets = librosa.onset.onset_detect(onset_envelope=strength)
    times = librosa.frames_to_time(
        librosa.onset.onset_backtrack(onsets, librosa.feature.rms(S=spectrum)[0])
    )

    def compute_column_alignment(column):
        speed = np.linalg.norm(np.diff(generated_angles[:, column : column + 3], axis=0), axis=1)
        return compute_reference_alignment(times, np.array(find_minima(speed[150:], 2)) / 15)

    windows = np.concatenate(
        [generated_angles[index : index + 34] for index in range(0, 300 - 33, 10)]
    )
    expected = {
        "diversity": np.abs(windows - windows.mean(0)).sum() / len(windows),
        "srgr": compute_reference_srgr(
            np.abs(generated_angles - real_angles).reshape(300, 47, 3).sum(2), 4, 15
        ),
        "beat_alignment": compute_column_alignment(36),
        "beat_alignment_elbow": compute_column_alignment(15),
    }
    assert 0.1 < expected["srgr"] < 0.8 and len(times) > 10
    assert compute_metrics(beat.BeatProtocol(skeleton), generated, real, audio) == pytest.approx(
        expected, rel=1e-3
    )


@pytest.mark.parametrize(("evaltools", "threshold"), [(False, 0.3), (True, 0.1)])
def test_beat2_metrics_match_reference_including_official_bugs(evaltools, threshold):
    real, audio = (
        get_synthetic_take(sentences=8).motion[:600],
        get_synthetic_take(sentences=8).audio,
    )
    generated = get_synthetic_take(1, sentences=8).motion[:600]
    positions, real_positions = (
        (p - p[:, :1]).double().numpy() for p in (generated.positions(), real.positions())
    )
    speeds = np.linalg.norm(np.gradient(positions, 1 / 30, axis=0), axis=2)
    samples = audio[
        32_000 : 288_000 if evaltools else 320_000
    ]  # The audio is longer than 600 frames.
    times = librosa.onset.onset_detect(y=samples, sr=16_000, units="time")
    joint_scores = [
        compute_reference_alignment(
            times,
            [
                index / 30
                for index in find_minima(speeds[60:-60, j], 7)
                if speeds[index, j] > threshold * mean_speed
            ],
        )
        for j, mean_speed in beat2._MEAN_SPEEDS.items()
    ]
    expected = {
        "diversity": np.abs(positions - positions.mean(0)).sum() / 600,
        "srgr": compute_reference_srgr(np.linalg.norm(positions - real_positions, axis=2), 0.1, 30),
        "beat_alignment": np.mean(joint_scores),
    }
    assert expected["beat_alignment"] > 0.05
    actual = compute_metrics(beat2.Beat2Protocol(use_evaltools=evaltools), generated, real, audio)
    assert actual == pytest.approx(expected, rel=1e-3)


def test_euler_angles_are_unwrapped_as_in_beat_files():
    skeleton = support.make_beat_skeleton()
    curve = np.linspace([-20, 10, 30], [700, 170, -500], 400)
    local_rotations = torch.tensor(Rotation.from_euler("XYZ", curve, degrees=True).as_quat())
    local_rotations = local_rotations[:, None].expand(-1, len(skeleton.joints), -1)
    actual = beat.compute_euler_degrees(
        Motion(skeleton, local_rotations, torch.zeros(400, 1, 3), 120)
    )
    np.testing.assert_allclose(actual[:, 5], curve, atol=1e-6)


def test_beat_encoder_matches_nn_module_and_is_batch_independent(tmp_path):
    network = support.make_beat_network()
    motion, degrees = make_random_motion(support.make_beat_skeleton(), 64, 15, 0)
    angles = torch.tensor(degrees[:, select_joints(motion.skeleton, "semgest")]).flatten(1)
    encoder = read_encoder(support.save_beat_checkpoint(tmp_path / "ae_300.bin", network))
    encoder = encoder.replace_statistics(compute_moments(angles))
    scaled = ((angles - angles.mean(0)) / angles.std(0, correction=0)).float()
    expected = network(
        torch.stack([scaled[index : index + 34].T for index in (0, 10, 20, 30)])
    ).detach()
    assert expected.shape == (4, 300)
    torch.testing.assert_close(encoder.embed(motion), expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(encoder.embed(motion[:34]), expected[:1], atol=1e-4, rtol=1e-3)
    assert encoder.embed(motion[:33]).shape == (0, 300)


def test_beat2_encoder_matches_numpy_reference(tmp_path):
    path = support.save_beat2_checkpoint(tmp_path / "AESKConv_240_100.bin")
    state = {name: value.numpy() for name, value in torch.load(path)["model_state"].items()}
    motion, _ = make_random_motion(SKELETON, 100, 30, 0)
    matrices = Rotation.from_quat(motion.rotations[:96].reshape(-1, 4)).as_matrix()
    hidden = matrices[:, :2].reshape(96, 330).T
    for block_index in range(4):
        block = {
            k[19:]: v for k, v in state.items() if k.startswith(f"encoder.layers.{block_index}.")
        }
        residual_weight, shortcut_weight = (
            block[f"{k}.weight"] * block[f"{k}.mask"] for k in ("residual.0", "shortcut")
        )
        padded, frames = np.pad(hidden, ((0, 0), (1, 1))), hidden.shape[1]
        residual = sum(
            residual_weight[:, :, tap] @ padded[:, tap : tap + frames : 2] for tap in range(4)
        )
        groups = (residual + block["residual.0.bias"][:, None]).reshape(10, -1)
        normalized = (groups - groups.mean(1)[:, None]) / np.sqrt(groups.var(1)[:, None] + 1e-5)
        residual = (
            normalized.reshape(residual.shape).T * block["residual.1.weight"]
            + block["residual.1.bias"]
        )
        residual = (
            residual + hidden[:, ::2].T @ shortcut_weight[:, :, 0].T + block["shortcut.bias"]
        ).T
        hidden = np.tanh(block["common.0.weight"] @ residual if block_index < 2 else residual)
    assert hidden.shape == (240, 6)
    np.testing.assert_allclose(read_encoder(path).embed(motion), hidden.T, atol=1e-4)


class FileCreatingPayload:
    """Creates the file at `path` when unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_read_encoder_rejects_invalid_checkpoints_without_executing_code(tmp_path):
    path, sentinel_path = tmp_path / "ae.bin", tmp_path / "sentinel"
    state = torch.load(support.save_beat_checkpoint(path, support.make_beat_network(4)))[
        "model_state"
    ]
    bias = "module.pose_encoder.fc_mu.bias"
    for content, message in [
        ({"model_state": state, "extra": FileCreatingPayload(sentinel_path)}, "only tensors"),
        ({"layer.weight": torch.ones(2)}, "neither BEAT's"),
        ([torch.ones(2)], "neither BEAT's"),
        ({k: v for k, v in state.items() if k != bias}, "no tensor named pose_encoder.fc_mu.bias"),
        (state | {bias: torch.ones(7)}, "tensor shapes differ"),
        (state | {bias: torch.full([4], math.nan)}, "non-finite value"),
    ]:
        torch.save(content, path)
        with pytest.raises(InputError, match=f"ae.bin: .*{message}"):
            read_encoder(path)
    for data in (b"", b"version https://git-lfs", path.read_bytes()[:900]):
        path.write_bytes(data)
        with pytest.raises(InputError, match="only tensors"):
            read_encoder(path)
    assert not sentinel_path.exists()


def test_body_model_applies_betas_and_mean_hand_pose(tmp_path):
    path = support.save_body_model(tmp_path / "model.npz")
    arrays, betas = np.load(path), np.random.default_rng(1).normal(size=300)
    motion, _ = make_random_motion(SKELETON, 3, 30, 0)
    rest = arrays["J_regressor"] @ (arrays["v_template"] + arrays["shapedirs"][..., :300] @ betas)
    pose = Rotation.from_quat(motion.rotations[2]).as_rotvec()
    pose[25:] += np.concatenate([arrays["hands_meanl"], arrays["hands_meanr"]]).reshape(30, 3)
    global_rotations, expected = [Rotation.from_rotvec(pose[0])], [rest[0]]
    for joint, parent in enumerate(SKELETON.parents[1:], start=1):
        expected.append(
            expected[parent] + global_rotations[parent].apply(rest[joint] - rest[parent])
        )
        global_rotations.append(global_rotations[parent] * Rotation.from_rotvec(pose[joint]))
    actual = read_body_model(path).compute_positions(motion.rotations, tuple(betas))
    np.testing.assert_allclose(actual[2], expected, atol=1e-4)

    with pytest.raises(InputError, match="has 24 joints"):
        read_body_model(support.save_body_model(tmp_path / "smpl.npz", joint_count=24))
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(FileCreatingPayload(tmp_path / "sentinel")))
    with pytest.raises(InputError, match="model.pkl is not an SMPL-X model in .npz format"):
        read_body_model(tmp_path / "model.pkl")
    assert not (tmp_path / "sentinel").exists()


def test_jitter_outscores_real_motion_on_beat_alignment_but_not_on_synchrony(samples):
    root, protocol = samples / "beat2/beat_english_v2.0.0", beat.BeatProtocol(SKELETON)
    upper_joints, rows = select_joints(SKELETON, "upper"), {"real": [], "noise": []}
    for path in sorted(root.glob("smplxflame_30/*.npz")):
        real, audio = read_motion(path), read_audio(root / f"wave16k/{path.stem}.wav").resample()
        real = replace(real[: len(audio) * 30 // 16_000], skeleton=SKELETON)
        static = make_static_control(real)
        noise = [add_jitter(static, upper_joints, seed, std_degrees=0.01) for seed in range(5)]
        for name, motion in [("real", real), *(("noise", motion) for motion in noise)]:
            arms = merge_joints(motion, upper_joints, static).positions()[:, 18:22]
            alignment = compute_metrics(protocol, motion, real, audio)["beat_alignment"]
            rows[name].append((alignment, support.compute_synchrony(arms, 30, audio)))
    real, noise = (np.mean(rows[name], 0) for name in ("real", "noise"))
    print("beat alignment and synchrony:", "real", real, "noise", noise)
    assert real[0] == pytest.approx(0.90, abs=0.015) and noise[0] == pytest.approx(0.93, abs=0.01)
    assert real[1] > 0.06 and abs(noise[1]) < 0.025
