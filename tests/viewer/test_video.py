import io
import threading
from dataclasses import replace

import av
import numpy as np
import pytest
import torch

from gestures.common.cancellation import RequestCancelledError, use_cancel_event
from gestures.common.errors import InputError
from gestures.motion.kinematics import make_zero_pose
from gestures.speech.audio.waveform import Audio, decode_audio
from gestures.viewer.formats import encode_preview
from gestures.viewer.scene import group_captions
from tests.motion.test_mesh import make_chain_skeleton
from tests.viewer.support import (
    ONSET_SECONDS,
    SAMPLE_RATE,
    compute_shirt_mask,
    get_raised_arm_side,
    make_sync_signal,
)


def decode_frames(data):
    with av.open(io.BytesIO(data)) as container:
        return {frame.time: frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)}


def test_image_audio_and_captions_are_synchronized():
    motion, tone = make_sync_signal()
    data = encode_preview(motion, "mp4", Audio(tone, SAMPLE_RATE), [("up", ONSET_SECONDS, 2)])
    images = decode_frames(data)
    assert list(images) == pytest.approx(np.arange(60) / 30)
    assert [get_raised_arm_side(rgb[::2, ::2]) for rgb in images.values()] == [0] * 30 + [1] * 30
    assert [rgb[-50:].max() > 220 for rgb in images.values()] == [False] * 30 + [True] * 30
    audio = decode_audio(data)
    assert np.argmax(np.abs(audio.samples) > 0.2) / audio.rate == pytest.approx(
        ONSET_SECONDS, abs=0.003
    )
    assert np.abs(audio.samples).max() == pytest.approx(0.49, abs=0.08)
    assert data.index(b"moov") < data.index(b"mdat")


@pytest.mark.parametrize(
    ("fps", "input_count", "expected_count"), [(120, 12, 6), (29.97, 3, 3), (1, 1, 1)]
)
@pytest.mark.parametrize("sample_count", [10, 200_000])
def test_video_duration_equals_motion_duration_for_any_audio_length(
    fps, input_count, expected_count, sample_count
):
    motion = replace(make_sync_signal()[0][:input_count], fps=fps)
    data = encode_preview(motion, "MP4", Audio(np.zeros(sample_count, np.float32), 8000))
    with av.open(io.BytesIO(data)) as container:
        assert container.streams.video[0].frames == expected_count
        assert container.duration / av.time_base == pytest.approx(motion.seconds, abs=0.05)


def test_image_is_invariant_to_root_position_and_heading():
    motion = make_sync_signal()[0][29:31]
    transformed = replace(motion, translations=motion.translations + torch.tensor([40, -3, 9]))
    transformed = transformed.rotate(torch.tensor([0, 0.8, 0, 0.6]))
    original_image, transformed_image = (
        list(decode_frames(encode_preview(clip, "mp4")).values())[1]
        for clip in (motion, transformed)
    )
    assert (
        (compute_shirt_mask(original_image) & compute_shirt_mask(transformed_image)).sum()
        > 0.95 * compute_shirt_mask(original_image).sum()
        > 10_000
    )


def test_non_humanoid_skeleton_is_rendered():
    [rgb] = decode_frames(encode_preview(make_zero_pose(make_chain_skeleton(6)), "mp4")).values()
    assert compute_shirt_mask(rgb).sum() > 5000


def test_empty_motion_and_unknown_format_raise_input_error():
    motion = make_sync_signal()[0]
    with pytest.raises(InputError, match="no frames"):
        encode_preview(motion[:0], "mp4")
    with pytest.raises(InputError, match="html, mp4"):
        encode_preview(motion, "gif")


def test_captions_break_at_pauses_and_max_length_without_overlap():
    words = [("elephants", index / 4, (index + 1) / 4) for index in range(6)] + [("later", 3, 3.5)]
    lines = group_captions(reversed(words))
    assert [len(line.words) for line in lines] == [4, 2, 1]
    assert [(line.start, line.end) for line in lines] == [(0, 1), (1, 1.9), (3, 3.9)]


def test_rendering_stops_when_its_request_is_cancelled():
    cancel_event = threading.Event()
    cancel_event.set()
    with use_cancel_event(cancel_event), pytest.raises(RequestCancelledError):
        encode_preview(make_zero_pose(make_chain_skeleton(6)), "mp4")
