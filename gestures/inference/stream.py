"""Incremental generation from streamed audio, as a sequence of utterances."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gestures.common.errors import InputError
from gestures.inference import poses
from gestures.inference.incremental_decoding import Encoding, PcmDecoder, WordAssembler
from gestures.inference.utterance import Utterance
from gestures.models.generator import Generator
from gestures.motion import smoothing
from gestures.motion.clip import Motion, concatenate_clips, count_frames
from gestures.motion.controls import Controls
from gestures.speech.transcripts.timed_words import normalize_words
from gestures.training.trainer import derive_seed

type TimedText = Iterable[tuple[str, float, float]]  # (text, start, end), in seconds.
type Samples = np.ndarray | bytes | bytearray | memoryview

HISTORY_SECONDS = 300  # The maximum age of a pose that `interrupt` can return to.
SMOOTHING_LAG_SECONDS = 0.1  # Later frames have a negligible effect on the smoothed value.
_SMOOTHING_CONTEXT_SECONDS = 0.5  # Earlier frames that the smoother reads.


class Stream:
    """Generates motion incrementally. Unsmoothed frames do not depend on how the audio is split.

    Create one with `Model.stream`, and call `feed`, `flush` and `interrupt`. The server instead
    uses `append_input`, `utterance` and `collect_frames`, to generate for many streams in a batch.
    """

    def __init__(
        self,
        generator: Generator,
        process_utterance: Callable[[Utterance], None],
        rest_pose: Motion,
        *,
        sample_rate: int,
        speaker_index: int,
        seed: int,
        controls: Controls,
        encoding: Encoding,
        humanoid: bool,
    ):
        self._generator, self._process_utterance = generator, process_utterance
        self._model_rest_pose, self._fps = rest_pose, generator.features.fps
        self._sample_rate, self._speaker_index, self._seed = sample_rate, speaker_index, seed
        self._controls, self._encoding, self._is_humanoid = controls, encoding, humanoid
        controlled_pose = controls.apply(rest_pose, rest_pose)
        # This pose is on the same skeleton as the returned frames.
        self.rest_pose = self._retarget_to_vrm(controlled_pose) if humanoid else controlled_pose
        self._history = poses.PoseHistory(
            count_frames(HISTORY_SECONDS, self._fps), poses.flatten_poses(self.rest_pose).size
        )
        self._last_index_with_audio: int | None = None  # An utterance index.
        self.start_utterance(0)

    def start_utterance(self, index: int, first_frame: int = 0, pose: Motion | None = None) -> None:
        """Discard buffered input, and start utterance `index` at `first_frame`, from `pose`."""
        seed = derive_seed(self._seed, "utterance", index) if index else self._seed
        self.utterance = Utterance(
            self._generator, self._sample_rate, self._speaker_index, seed, first_frame
        )
        # These two indices identify the next frame to return.
        self.utterance_index, self.frame_index = index, first_frame
        self._first_frame, self._start_pose, self.last_pose = first_frame, pose, pose
        self._decoder, self._word_assembler = PcmDecoder(self._encoding), WordAssembler()
        # Unsmoothed frames, of which the last `_delayed_count` have not been returned yet.
        self._smoothing_buffer, self._delayed_count = self._model_rest_pose[:0], 0

    def feed(
        self, audio: Samples, words: TimedText | None = None, text: TimedText | None = None
    ) -> Motion:
        """Add mono audio, as samples or PCM bytes, and return the frames that are now ready.

        `words` are timed from the start of the utterance. `text` is characters or other fragments,
        timed from the start of this `audio`. Generation never waits for `words` or `text`.
        """
        self.append_input(audio, words, text)
        self._process_utterance(self.utterance)
        return collect_frames([self])[0]

    def flush(self) -> Motion:
        """End the utterance and return its remaining frames. Its total is ceil(seconds × fps)."""
        self.utterance.end_audio()
        return self.feed(b"")

    def interrupt(
        self, time: float | None = None, utterance: int | None = None, pose: Motion | None = None
    ) -> Motion:
        """Discard buffered input, and return a fade from the pose at `time` to the rest pose.

        The default is the last frame of the latest utterance that has audio. Afterwards,
        `interruption_point` holds the utterance index and the frame index where the fade starts.
        """
        if time is not None and not 0 <= time < 1e7:
            raise InputError(f"the interruption's time must be in [0, 1e7) seconds, but is {time}")
        if utterance is None:
            latest = self._last_index_with_audio
            utterance = self.utterance_index if latest is None else latest
        if not 0 <= utterance <= self.utterance_index:
            raise InputError(
                f"there is no utterance {utterance}; the latest is {self.utterance_index}"
            )
        requested_frame = math.inf if time is None else math.floor(time * self._fps + 1e-6)
        fallback = self.frame_index if utterance == self.utterance_index else 0, None
        frame, stored_pose = self._history.rewind_to_frame(utterance, requested_frame) or fallback
        if pose is None and stored_pose is not None:
            # If `requested_frame` has left the history, the nearest stored frame is a later one.
            # The fade still starts at `requested_frame`, so that playback does not stall.
            pose, frame = (
                poses.unflatten_pose(stored_pose, self.rest_pose),
                int(min(frame, requested_frame)),
            )
        else:
            pose = pose or self.last_pose or self.rest_pose
            frame = frame if time is None else int(requested_frame)
        fade = poses.fade_from_pose(
            pose, concatenate_clips([self.rest_pose] * poses.count_fade_frames(self._fps))
        )
        self._history.append_poses(utterance, frame, poses.flatten_poses(fade))
        self.interruption_point = utterance, frame
        self.start_utterance(self.utterance_index + 1, pose=self.rest_pose)
        return fade

    def append_input(
        self,
        audio: Samples = b"",
        words: TimedText | None = None,
        text: TimedText | None = None,
        text_offset: float | None = None,
    ) -> None:
        """Buffer input as `feed` does, without generating.

        `text` is timed from `text_offset` seconds, or by default from the start of this `audio`.
        """
        if words:
            self.utterance.add_words(normalize_words(words))
        if text:
            offset = float(self.utterance.audio_seconds) if text_offset is None else text_offset
            self.utterance.add_words(
                normalize_words(self._word_assembler.add_fragments(text, offset))
            )
        if isinstance(audio, bytes | bytearray | memoryview):
            audio = self._decoder.decode_bytes(audio)
        if len(samples := np.atleast_1d(audio)):
            self.utterance.append_audio(samples)
            self._last_index_with_audio = self.utterance_index

    def _postprocess_new_frames(self) -> Motion:
        """Return the frames generated since the last call, with smoothing and controls applied."""
        clips = self.utterance.pop_clips()
        motion = (
            clips[0] if len(clips) == 1 else concatenate_clips([self._model_rest_pose[:0], *clips])
        )
        if self._controls.smooth and (clips or self.utterance.is_finished):
            motion = self._smooth_frames(motion)
        return self._controls.apply(motion, self._model_rest_pose) if len(motion) else motion

    def _smooth_frames(self, motion: Motion) -> Motion:
        window = concatenate_clips([self._smoothing_buffer, motion])
        start = len(self._smoothing_buffer) - self._delayed_count
        lag_frames = 0 if self.utterance.is_finished else round(SMOOTHING_LAG_SECONDS * self._fps)
        end = max(len(window) - lag_frames, start)
        context_start = max(end - count_frames(_SMOOTHING_CONTEXT_SECONDS, self._fps), 0)
        self._smoothing_buffer, self._delayed_count = window[context_start:], len(window) - end
        return smoothing.smooth_motion(window)[start:end] if end > start else window[:0]

    def _retarget_to_vrm(self, motion: Motion) -> Motion:
        from gestures.motion.retargeting.humanoid import to_humanoid

        return to_humanoid(motion, self._model_rest_pose)

    def _emit_frames(self, motion: Motion) -> Motion:
        """Apply the start pose's fade, record the frames, and replace a finished utterance."""
        if len(motion):
            if self._start_pose:
                motion = poses.fade_from_pose(
                    self._start_pose, motion, self.frame_index - self._first_frame
                )
            self._history.append_poses(
                self.utterance_index, self.frame_index, poses.flatten_poses(motion)
            )
            self.frame_index, self.last_pose = self.frame_index + len(motion), motion[-1:]
        if self.utterance.is_finished:
            self.start_utterance(self.utterance_index + 1, pose=self.last_pose)
        return motion if len(motion) else self.rest_pose[:0]


def collect_frames(streams: Sequence[Stream]) -> list[Motion]:
    """Return each stream's new frames. All of `streams` must use the same model.

    A stream starts its next utterance once the last frame of the current one is returned.
    """
    motions = [stream._postprocess_new_frames() for stream in streams]
    # Retargeting is dominated by per-operator overhead, so all streams share one call.
    if rows := [row for row, stream in enumerate(streams) if stream._is_humanoid and motions[row]]:
        retargeted = streams[0]._retarget_to_vrm(concatenate_clips([motions[row] for row in rows]))
        offset = 0
        for row in rows:
            motions[row] = retargeted[offset : offset + len(motions[row])]
            offset += len(motions[row])
    return [stream._emit_frames(motion) for stream, motion in zip(streams, motions, strict=True)]
