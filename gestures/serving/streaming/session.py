"""Applies one client's messages to its `Stream`. Only the stream thread runs these methods."""

import math
import time
from itertools import groupby

import numpy as np

from gestures.common.errors import add_error_context
from gestures.inference import poses
from gestures.inference.model import Model
from gestures.inference.stream import SMOOTHING_LAG_SECONDS, Stream
from gestures.motion.clip import Motion
from gestures.serving.streaming import protocol
from gestures.serving.streaming.protocol import (
    MAX_WORDS,
    CloseCode,
    Flush,
    Start,
    StreamClosedError,
    Text,
    Words,
)
from gestures.serving.streaming.queues import InputItem, QueuedInterrupt

_RESAMPLER_MARGIN_SECONDS = 0.001
# A stream's word parsing may use this fraction of the thread, averaged over this window.
_WORD_CPU_FRACTION, _WORD_BURST_SECONDS = 0.05, 1.0


class Session:
    stream: Stream  # Set by the `start` message.

    def __init__(self, model: Model):
        self._model = model
        self.replies: list[str | bytes] = []
        # The utterance of the latest frames in `replies`.
        self.replied_utterance: int | None = None
        self.utterance_frame_count = 0
        self.close_error: StreamClosedError | None = None
        self.is_in_batch = False
        self.has_ready_chunks = False
        self.missing_audio_bytes = 1  # The audio that the next chunk needs, if none is ready.
        self.word_throttle_end_time = 0.0  # When word parsing is back within its CPU budget.

    def apply_inputs(self, items: list[InputItem]) -> None:
        for is_audio, group in groupby(items, lambda item: isinstance(item, memoryview)):
            if is_audio:
                self.stream.append_input(b"".join(group))  # type: ignore[arg-type]
            else:
                for item in group:
                    self._apply_command(item)
        self._output_position = self.stream.utterance_index, self.stream.frame_index

    def _apply_command(self, item: InputItem) -> None:
        match item:
            case Start():
                with add_error_context("start"):
                    self._start_stream(item)
            case Words() | Text():
                self._add_words(item)
            case Flush():
                self.stream.utterance.end_audio()
            case QueuedInterrupt():
                with add_error_context("interrupt"):
                    self._interrupt(item)
        if len(self.stream.utterance.words) > MAX_WORDS:
            raise StreamClosedError(
                CloseCode.TOO_LARGE, f"over {MAX_WORDS:,} words are waiting for their audio"
            )

    def _add_words(self, item: Words | Text) -> None:
        start_time = time.thread_time()
        if isinstance(item, Text):
            self.stream.append_input(text=item.pieces, text_offset=item.at)
        else:
            # Speech services sometimes end a word before its start. Drop it instead of closing.
            self.stream.append_input(words=[word for word in item.words or () if word[1] < word[2]])
        base_time = max(self.word_throttle_end_time, time.monotonic() - _WORD_BURST_SECONDS)
        self.word_throttle_end_time = (
            base_time + (time.thread_time() - start_time) / _WORD_CPU_FRACTION
        )

    def _start_stream(self, start: Start) -> None:
        stream_fields = {
            "rate",
            "encoding",
            "speaker",
            "seed",
            "intensity",
            "joints",
            "in_place",
            "smooth",
        }
        self.stream = stream = self._model.stream(
            **start.model_dump(include=stream_fields), humanoid=start.bones == "vrm"
        )
        self._bytes_per_second = start.bytes_per_second
        stream.start_utterance(start.utterance, start.frame, self._parse_pose(start.pose))
        skeleton = stream.rest_pose.skeleton
        offsets = stream.rest_pose.compute_offsets()[0].tolist()
        joints = [
            {"name": joint.name, "parent": joint.parent, "offset": offset}
            for joint, offset in zip(
                skeleton.joints, [skeleton.joints[0].offset, *offsets[1:]], strict=True
            )
        ]
        rest = poses.flatten_poses(stream.rest_pose)[0].tolist()
        lookahead = round(self._model.lookahead + start.smooth * SMOOTHING_LAG_SECONDS, 4)
        self.replies.append(
            protocol.encode_event(
                "ready", fps=self._model.fps, lookahead=lookahead, joints=joints, rest=rest
            )
        )

    def _interrupt(self, interrupt: QueuedInterrupt) -> None:
        stream, self.utterance_frame_count = self.stream, 0
        if stream.utterance_index < interrupt.sending_utterance:
            stream.start_utterance(interrupt.sending_utterance, pose=stream.last_pose)
        transition = stream.interrupt(
            interrupt.request.time,
            interrupt.playing_utterance,
            self._parse_pose(interrupt.request.pose),
        )
        utterance, frame = stream.interruption_point
        self.replies += [
            protocol.encode_event("interrupted", utterance=utterance, frame=frame),
            protocol.encode_frames(utterance, frame, poses.flatten_poses(transition)),
            protocol.encode_event("end", utterance=utterance, frames=frame + len(transition)),
        ]

    def _parse_pose(self, values: list[float] | None) -> Motion | None:
        return (
            None
            if values is None
            else poses.unflatten_pose(np.array(values), self.stream.rest_pose)
        )

    def append_replies(self, motion: Motion) -> None:
        """Append replies for `motion`, the frames generated since `apply_inputs`."""
        utterance_index, first_frame = self._output_position
        if len(motion):
            self.replies.append(
                protocol.encode_frames(utterance_index, first_frame, poses.flatten_poses(motion))
            )
            self.replied_utterance = utterance_index
        if self.stream.utterance_index != utterance_index:
            self.replies.append(
                protocol.encode_event(
                    "end", utterance=utterance_index, frames=first_frame + len(motion)
                )
            )
            self.replied_utterance = utterance_index
        self.utterance_frame_count = (
            self.utterance_frame_count + len(motion)
            if self.stream.utterance_index == utterance_index
            else 0
        )
        utterance = self.stream.utterance
        self.has_ready_chunks = utterance.count_ready_chunks() > 0
        missing_bytes = (
            utterance.get_missing_audio_seconds() - _RESAMPLER_MARGIN_SECONDS
        ) * self._bytes_per_second
        self.missing_audio_bytes = max(math.floor(missing_bytes), 1)
