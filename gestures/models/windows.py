"""Maps consecutive chunks to frame and feature row indices, for both training and generation.

This module must not import PyTorch, which the processes that sample training windows do not load.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Window:
    """`frames` frames to generate, with their context. Indices may fall outside a take."""

    fps: int
    frames: int
    history: int  # Pose frames before the first generated frame.
    before: int  # Speech frames before the first generated frame.
    after: int  # Speech frames after the last generated frame.

    def get_pose_frames(self, first_frame: int) -> range:
        return range(first_frame - self.history, first_frame + self.frames)

    def get_speech_frames(self, first_frame: int) -> range:
        return range(first_frame - self.before, first_frame + self.frames + self.after)

    def get_track_rows(self, first_frame: int, rate: int) -> range:
        """Return the rows that cover the speech frames, in a track of `rate` rows per second."""
        speech_frames = self.get_speech_frames(first_frame)
        start = speech_frames.start * rate // self.fps
        return range(start, start - (-len(speech_frames) * rate // self.fps))
