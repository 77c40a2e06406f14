"""GLB, VRMA and SMPL-X files: compatibility with third-party loaders, and corrupt input."""

import contextlib
import copy
import io
import json
import shutil
import struct
import subprocess
import tracemalloc
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from gestures import InputError, Motion, read_motion
from gestures.motion import kinematics, rotations
from gestures.motion.formats import bvh, gltf, smplx
from gestures.motion.formats.files import encode_motion
from gestures.motion.retargeting.rig import read_rig, retarget_motion
from gestures.motion.skeleton import Joint, Skeleton
from tests.motion.characters import BEAT, SMPLX, make_character, pack_glb, unpack_glb
from tests.motion.players import (
    compute_limb_error,
    compute_palm_error,
    get_joint_positions,
    index_by_bone,
    play_in_threejs,
)
from tests.motion.retargeting.test_retargeting import (
    get_frame_times,
    get_source_positions,
    make_noisy_motion,
)
from tests.motion.test_anatomy import decode_hierarchy, make_humanoid


def make_random_motion(seed, skeleton=None):
    rng = np.random.default_rng(seed)
    skeleton = skeleton or Skeleton(
        joints=[
            Joint(
                name=f'"joint" <{index}> é',
                parent=rng.integers(index) if index else -1,
                offset=rng.normal(0, 0.2, 3).tolist(),
                translates=rng.random() < 0.3,
            )
            for index in range(rng.integers(1, 12))
        ]
    )
    total_frames, joint_count = rng.integers(2, 40), len(skeleton.joints)
    local_rotations = (
        Rotation.random(total_frames * joint_count, rng=rng)
        .as_quat()
        .reshape(total_frames, joint_count, 4)
    )
    translations = rng.normal(size=(total_frames, len(skeleton.translating_joints), 3))
    fps = float(rng.choice([15, 24, 29.97, 30, 120]))
    return Motion(
        skeleton, torch.tensor(local_rotations).float(), torch.tensor(translations).float(), fps
    )


def assert_positions_close(expected, actual, atol=1e-4):
    assert expected.keys() <= actual.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=atol, err_msg=name)


def test_from_matrix_matches_scipy():
    random_rotations = Rotation.concatenate(
        [Rotation.random(200, rng=0), Rotation.create_group("O")]
    )
    actual = kinematics.from_matrix(torch.tensor(random_rotations.as_matrix()))
    assert (Rotation.from_quat(actual.numpy()) * random_rotations.inv()).magnitude().max() < 1e-6


@pytest.mark.parametrize("seed", range(8))
def test_glb_round_trip(seed):
    motion = make_random_motion(seed)
    decoded = gltf.decode(gltf.encode(motion), print)
    assert (len(decoded), decoded.fps) == (len(motion), motion.fps)
    assert_positions_close(get_joint_positions(motion), get_joint_positions(decoded))


@pytest.mark.parametrize("seed", range(8))
def test_smplx_npz_round_trip(seed):
    motion = make_random_motion(seed, smplx.SKELETON)
    decoded = smplx.decode(smplx.encode(motion), print)
    assert decoded.fps == motion.fps
    assert rotations.compute_geodesic_angle(decoded.rotations, motion.rotations).max() < 1e-5
    torch.testing.assert_close(decoded.translations, motion.translations)


def test_exports_pass_khronos_validator_and_play_in_threejs(tmp_path):
    motions = {
        "body.glb": make_noisy_motion(),
        "body.vrma": make_noisy_motion(),
        "one_frame.glb": make_noisy_motion()[:1],
        "one_frame.vrma": make_noisy_motion()[:1],
        "upper.vrma": decode_hierarchy(make_humanoid(legs=False)),
        "below_floor.glb": replace(
            make_noisy_motion(), translations=make_noisy_motion().translations - 1
        ),
        "non_humanoid.glb": make_random_motion(0),
    }
    for name, motion in motions.items():
        (tmp_path / name).write_bytes(encode_motion(motion, name.partition(".")[2]))
    jobs = (
        {"file": tmp_path / name, "times": get_frame_times(clip)} for name, clip in motions.items()
    )
    results = dict(zip(motions, play_in_threejs(*jobs), strict=True))
    for name, result in results.items():
        assert not result.errors + result.validator_warnings + result.warnings, name
        assert result.seconds == pytest.approx(get_frame_times(motions[name])[-1])
    assert_positions_close(get_joint_positions(make_noisy_motion()), results["body.glb"].positions)
    assert_positions_close(
        get_joint_positions(motions["non_humanoid.glb"]),
        results["non_humanoid.glb"].positions,
        1e-3,
    )
    for name in ("body.glb", "below_floor.glb"):
        (left, floor, _), (right, top, _) = results[name].rest_bounding_box
        assert abs(floor) < 0.03 and 1.6 < top < 1.9 and 1.5 < right - left < 1.9
        assert np.abs(np.array(results[name].bounding_boxes)[:, 0, 1]).max() < 0.05
    vrma = results["body.vrma"]
    assert 0.8 < vrma.rest_positions["hips"][1] < 1.1
    assert_positions_close(get_joint_positions(read_motion(tmp_path / "body.vrma")), vrma.positions)


@pytest.mark.parametrize("interpolation", ["LINEAR", "STEP", "CUBICSPLINE"])
def test_animation_interpolation_matches_threejs(tmp_path, interpolation):
    document, rng = make_character("unreal", "A", axes_seed=1, scale=0.01), np.random.default_rng(0)
    key_times, value_count = (
        np.array([0, 0.21, 0.55, 1]),
        4 * (3 if interpolation == "CUBICSPLINE" else 1),
    )
    random_rotations = Rotation.random(value_count, rng=rng).as_quat()
    arrays = [key_times[:, None], random_rotations, rng.normal(0, 50, (value_count, 3))]
    byte_offsets = np.cumsum([0, *(4 * array.size for array in arrays)]).tolist()
    document |= {
        "buffers": [{"byteLength": byte_offsets[-1]}],
        "bufferViews": [{"buffer": 0, "byteLength": byte_offsets[-1]}],
        "accessors": [
            {
                "bufferView": 0,
                "byteOffset": offset,
                "componentType": 5126,
                "count": len(array),
                "type": accessor_type,
            }
            for offset, array, accessor_type in zip(
                byte_offsets, arrays, ("SCALAR", "VEC4", "VEC3"), strict=False
            )
        ],
        "animations": [
            {
                "samplers": [
                    {"input": 0, "output": output, "interpolation": interpolation}
                    for output in (1, 2)
                ],
                "channels": [
                    {"sampler": 0, "target": {"node": 2, "path": "rotation"}},
                    {"sampler": 1, "target": {"node": 1, "path": "translation"}},
                ],
            }
        ],
    }
    binary = b"".join(array.astype("<f4").tobytes() for array in arrays)
    (tmp_path / "clip.glb").write_bytes(pack_glb(document, binary))
    motion = read_motion(tmp_path / "clip.glb")
    assert (len(motion), motion.fps) == (31, 30)
    [result] = play_in_threejs({"file": tmp_path / "clip.glb", "times": get_frame_times(motion)})
    assert_positions_close(get_joint_positions(motion), result.positions, 1e-3)


def test_npz_export_retargets_to_smplx():
    motion = retarget_motion(
        make_noisy_motion(), read_rig(pack_glb(make_character("beat", "A", axes_seed=1)))
    )
    data = encode_motion(bvh.decode(bvh.encode(motion), print), "npz")
    assert np.load(io.BytesIO(data))["poses"].shape == (len(motion), 165)
    positions = index_by_bone(get_joint_positions(smplx.decode(data, print)), SMPLX)
    assert compute_limb_error(index_by_bone(get_joint_positions(motion), BEAT), positions) < 0.1
    assert compute_palm_error(get_source_positions(), positions) < 0.5


def test_z_up_npz_is_converted_with_notification():
    z_up_motion, messages = (
        make_noisy_motion().rotate(rotations.from_expmap(torch.tensor([torch.pi / 2, 0, 0]))),
        [],
    )
    assert_positions_close(
        get_joint_positions(make_noisy_motion()),
        get_joint_positions(smplx.decode(smplx.encode(z_up_motion), messages.append)),
    )
    assert "Z up" in messages[0]


def assert_rejected_with_bounded_memory(decode, data, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            decode(data)
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()


def make_npz(shape, byte_count, compression=zipfile.ZIP_DEFLATED):
    """Return an archive whose `poses` header declares `shape`, followed by `byte_count` zeros."""
    output = io.BytesIO()
    np.savez(output, trans=np.zeros((1, 3)), mocap_frame_rate=30)
    with (
        zipfile.ZipFile(output, "a", compression) as archive,
        archive.open("poses.npy", "w") as file,
    ):
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(bytes(byte_count))
    return output.getvalue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((100_000, 165), 66_000_000), "would decompress to 62 MB"),
        (((10**12, 165), 660), "too large"),
        (((900_000, 165), 660), "not a readable"),
        (((1, 165), 660, zipfile.ZIP_BZIP2), "not a readable"),
    ],
)
def test_oversized_npz_is_rejected_before_allocation(arguments, message):
    assert_rejected_with_bounded_memory(
        lambda data: smplx.decode(data, print), make_npz(*arguments), message
    )


def make_glb(**overrides):
    return pack_glb(make_character() | overrides)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_glb(images=[{"uri": "skin.png"}]), r"refers to another file \(skin.png\)"),
        (make_glb(buffers=[{"uri": "../body.bin", "byteLength": 4}]), "refers to another file"),
        (make_glb(nodes=[{"children": [1]}, {"children": [0]}]), "has a cycle"),
        (
            make_glb(nodes=[{"children": [output + 1]} for output in range(1000)] + [{}]),
            "depth of over",
        ),
        (make_glb(nodes=[{}] * 60_000), "at most 50000"),
        (make_glb(nodes=[]), "contains no skeleton"),
        (make_glb(skins=[{"joints": [999]}]), "refers to node 999"),
        (make_glb()[:-9], "is truncated"),
        (make_glb().replace(b"[1, 1, 1]", b"[NaN,1,1]"), "JSON chunk cannot be parsed"),
        (struct.pack("<4sIII4s", b"glTF", 2, 50_020, 50_000, b"JSON") + b"[" * 50_000, "JSON"),
        (b"glTF\1\0\0\0\x0c\0\0\0", "is glTF 1"),
        (b"Kaydara FBX Binary  \0", "is FBX; export the character as binary glTF"),
        (b"", "target: "),
    ],
    ids=range(13),
)
def test_invalid_rig_error_states_the_cause(data, message):
    assert_rejected_with_bounded_memory(read_rig, data, message)


def test_excessive_animation_duration_is_rejected():
    document, binary = unpack_glb(encode_motion(make_noisy_motion()[:2], "vrma"))
    data = pack_glb(document, np.float32([0, 1e9]).tobytes() + binary[8:])
    assert_rejected_with_bounded_memory(lambda data: gltf.decode(data, print), data, "is too long")


def test_oversized_rig_is_rejected_before_reading(tmp_path):
    with open(tmp_path / "huge.glb", "wb") as file:
        file.truncate(600 << 20)
    assert_rejected_with_bounded_memory(read_rig, tmp_path / "huge.glb", "huge.glb: is larger than")


def mutate_bytes(data, rng):
    data = bytearray(data)
    for index in rng.integers(len(data), size=rng.integers(1, 4)):
        data[index] = rng.integers(256)
    return bytes(data[: rng.integers(len(data))] if rng.random() < 0.1 else data)


def mutate_json(document, rng):
    edge_values = [
        None,
        -1,
        0,
        1,
        10**30,
        1e300,
        1e-300,
        "",
        "x",
        [],
        {},
        [0],
        [[]],
        True,
        [0, 0, 0, 0],
    ]
    document = container = copy.deepcopy(document)
    while True:
        key = list(container if isinstance(container, dict) else range(len(container)))[
            rng.integers(len(container))
        ]
        if not isinstance(container[key], dict | list) or not container[key] or rng.random() < 0.15:
            container[key] = edge_values[rng.integers(len(edge_values))]
            return document
        container = container[key]


@pytest.mark.filterwarnings("error")
def test_mutated_files_decode_to_finite_motion_or_raise_input_error(iteration_count=100):
    rng, motion = (
        np.random.default_rng(0),
        retarget_motion(make_noisy_motion()[:3], decode_hierarchy(make_humanoid()).skeleton),
    )
    archive, vrma = smplx.encode(make_noisy_motion()[:1]), encode_motion(motion, "vrma")
    document, binary = unpack_glb(vrma)
    decoders = [
        lambda: smplx.decode(mutate_bytes(archive, rng), print),
        lambda: gltf.decode(mutate_bytes(vrma, rng), print),
        lambda: gltf.decode(pack_glb(mutate_json(document, rng), binary), print),
        lambda: gltf.decode(
            encode_motion(motion, "glb", read_rig(pack_glb(mutate_json(document, rng), binary))),
            lambda message: None,
        ),
    ]
    for decode_mutation in decoders:
        success_count = 0
        for _ in range(iteration_count):
            with contextlib.suppress(InputError):
                assert decode_mutation().positions().isfinite().all()
                success_count += 1
        assert success_count < iteration_count


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("blender"), reason="needs Blender")
def test_blender_imports_bvh_and_glb_with_correct_duration_and_scale(tmp_path):
    motion, paths = make_noisy_motion(), [tmp_path / "take.bvh", tmp_path / "take.glb"]
    for path in paths:
        path.write_bytes(encode_motion(motion, path.suffix[1:]))
    script = Path(__file__).with_name("blender_import.py")
    command = ["blender", "--background", "--python-exit-code", "1", "--python", script, "--"]
    process = subprocess.run([*command, *paths], capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr
    results = json.loads(process.stdout.partition("RESULT")[2].splitlines()[0])
    for result in results:
        assert (result["frames"], result["fps"]) == pytest.approx((len(motion), 30), abs=1e-3)
        y_up = {name: [[x, z, -y]] for name, (x, y, z) in result["positions"].items()}
        assert_positions_close(get_joint_positions(motion[-1:]), y_up, 1e-3)
    assert results[1]["skinned"]
