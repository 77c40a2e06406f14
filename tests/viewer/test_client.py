"""Tests the JavaScript client in Node against the real stream endpoint."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from gestures.inference.poses import flatten_poses
from gestures.motion.clip import count_frames
from tests.motion import players
from tests.motion.characters import SMPLX, make_character, pack_glb
from tests.support import get_synthetic_take
from tests.viewer.support import API_KEY, EXAMPLES_DIRECTORY

WORDS = get_synthetic_take(0, 1).words
UTTERANCE_STEPS = [("sendWords", WORDS), ("sendPackets", 1281), ("flush",)]


def run_node(script, *arguments, data):
    command = ["node", script, *arguments]
    environment = os.environ | {"GESTURES_API_KEY": API_KEY}
    process = subprocess.run(command, input=data, capture_output=True, timeout=100, env=environment)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout


@pytest.fixture
def run_client(server, speech_stem):
    def run_session(steps, model="first", avatars=(), **options):
        job = {"server": server.address, "model": model, "options": {"key": API_KEY} | options}
        job |= {"steps": steps, "wav": f"{speech_stem}.wav", "avatars": list(map(str, avatars))}
        result = json.loads(
            run_node(Path(__file__).with_name("run_client.mjs"), data=json.dumps(job).encode())
        )
        return result | {"frames": np.array(result["frames"])}

    return run_session


@pytest.fixture
def offline_motion(server, speech_stem):
    return server.models["first"].generate(f"{speech_stem}.wav", WORDS, smooth=False)


def get_frame_ids(result):
    return [(int(utterance), int(frame)) for utterance, frame in result["frames"][:, :2]]


def test_stream_example_matches_offline_generation(server, speech_stem):
    pcm = speech_stem.with_suffix(".wav").read_bytes()[44:]
    lines = run_node(
        EXAMPLES_DIRECTORY / "stream.mjs", server.address, "<i>second", data=pcm
    ).splitlines()
    expected = server.models["<i>second"].generate(f"{speech_stem}.wav", smooth=False)
    assert np.allclose(
        [json.loads(line)["pose"] for line in lines], flatten_poses(expected), atol=1e-4
    )


def test_pose_at_interpolates_between_frames(run_client, offline_motion):
    result = run_client(
        [*UTTERANCE_STEPS, ("poseAt", 20.5 / offline_motion.fps), ("poseAt", 1e6), ("poseAt", -1)]
    )
    assert np.allclose(result["frames"][:, 2:], flatten_poses(offline_motion), atol=1e-4)
    expected = flatten_poses(offline_motion.resample(2 * offline_motion.fps))[[41, -1, 0]]
    assert np.allclose(result["sampled_poses"], expected, atol=1e-4)


def test_reconnection_resumes_without_missing_or_duplicate_frames(
    run_client, server, offline_motion
):
    server.disconnects += [(3, 1012), (0, 1011), (1, 1013), (3, 1011), (4, 1012)]
    result = run_client([*UTTERANCE_STEPS[:2], ("sendFlush",), *UTTERANCE_STEPS])
    assert result["close_codes"] == [1012, 1006, 1013, 1011, 1012]
    assert get_frame_ids(result) == [
        (utterance, frame) for utterance in (0, 1) for frame in range(len(offline_motion))
    ]

    _, start, words, *audio_packets = server.received_messages[3]
    frame = json.loads(start)["frame"]
    assert frame > 0 and json.loads(words)["words"] == [list(word) for word in WORDS]
    assert np.allclose(result["frames"][frame, 2:], result["frames"][frame - 1, 2:], atol=1e-5)
    pcm = (
        (get_synthetic_take(0, 1).audio * 32767)
        .astype("<i2")[frame * 16_000 // round(offline_motion.fps) :]
        .tobytes()
    )
    assert pcm.startswith(b"".join(audio_packets[:10]))


def test_resent_text_keeps_its_start_time(run_client, server):
    server.disconnects.append((3, 1012))
    run_client(
        [
            ("sendPackets", 640, 0, 3200),
            ("sendText", [["long ", 0, 3]]),
            ("sendPackets", 9999, 3200),
            ("flush",),
        ]
    )
    assert json.loads(server.received_messages[1][2]) == {
        "type": "text",
        "pieces": [["long ", 0, 3]],
        "at": 0.1,
    }


@pytest.mark.parametrize("disconnect", [False, True])
def test_interrupt_transitions_from_displayed_pose_to_rest(
    run_client, server, offline_motion, disconnect
):
    steps = [*UTTERANCE_STEPS, ("interrupt", 1), ("sendPackets", 5000), ("flush",)]
    steps += [("poseAt", 1, 0), ("poseAt", 99, 0), ("poseAt", 0, 2)]
    server.disconnects += [("interrupted", 1011)] * disconnect
    result = run_client(steps)
    assert result["close_codes"] == [1011] * disconnect
    rest_pose = flatten_poses(server.models["first"].rest_pose)[0]
    assert np.allclose(
        result["sampled_poses"],
        [flatten_poses(offline_motion)[round(offline_motion.fps)], rest_pose, rest_pose],
        atol=1e-4,
    )
    assert get_frame_ids(result)[-len(offline_motion) :] == [
        (2, frame) for frame in range(len(offline_motion))
    ]


def test_memory_option_limits_buffered_poses(run_client, offline_motion):
    result = run_client([*UTTERANCE_STEPS, ("poseAt", 0)], memory=1)
    assert np.allclose(
        result["sampled_poses"][0],
        flatten_poses(offline_motion)[-round(offline_motion.fps)],
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("options", "code", "expected_message"),
    [
        ({"key": "no"}, 4401, "API key"),
        ({"model": "x"}, 4404, "no model"),
        ({"sed": 1}, 4400, "sed"),
        ({"patience": 1}, 4400, "patience"),  # The former name of `reconnectTimeout`.
    ],
)
def test_fatal_close_code_is_reported_without_retry(run_client, options, code, expected_message):
    result = run_client(UTTERANCE_STEPS, **options)
    assert result["error"]["code"] == code and expected_message in result["error"]["message"]
    assert not result["close_codes"]


@pytest.mark.parametrize(
    ("trigger", "steps"), [(2, UTTERANCE_STEPS), ("after_ready", [("waitForError",)])]
)
def test_repeated_failures_raise_error_after_reconnect_timeout(run_client, server, trigger, steps):
    server.disconnects += [(trigger, 1011)] * 50
    result = run_client(steps, reconnectTimeout=0.5)
    assert result["error"]["code"] == 1011 and 1 <= len(result["close_codes"]) < 6


def test_vrm_avatars_match_generated_motion(run_client, offline_motion, tmp_path):
    players.require_js_tools()
    documents = [
        make_character("vroid", vrm=1, axes_seed=3, leg_segment_length=0.3),
        make_character(
            "vroid",
            vrm=0,
            heading=180,
            omitted_bones=("upperChest", "leftShoulder", "rightShoulder"),
        ),
    ]
    avatars = [tmp_path / f"{index}.vrm" for index in range(len(documents))]
    for path, document in zip(avatars, documents, strict=True):
        path.write_bytes(pack_glb(document))
    source = players.index_by_bone(players.get_joint_positions(offline_motion), SMPLX)
    for positions in run_client(UTTERANCE_STEPS, avatars=avatars, bones="vrm")["avatars"]:
        avatar = {bone: np.array(trajectory) for bone, trajectory in positions.items()}
        assert players.compute_limb_error(source, avatar) < 2
        assert players.compute_palm_error(source, avatar) < 10
        assert abs(avatar["leftFoot"][:, 1] - 0.08).max() < 0.03


def test_flow_control_window_limits_audio_in_flight(run_client, server):
    server.disconnects.append((3, 1012))
    sample_count = len(get_synthetic_take(0, 1).audio)
    repeat_count = (12 << 20) // (2 * sample_count)
    result = run_client([("sendPackets", 1 << 20)] * repeat_count + [("flush",)], rate=192_000)
    expected_count = count_frames(repeat_count * sample_count / 192_000, server.models["first"].fps)
    assert get_frame_ids(result) == [(0, frame) for frame in range(expected_count)]
    assert sum(len(message or "") for message in server.received_messages[0]) < 10 << 20
