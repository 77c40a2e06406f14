"""Loads one recording, repairs recoverable defects, and rejects the others."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

from upath import UPath

from gestures.common.errors import InputError, StorageError
from gestures.corpus.dataset import ReferenceTake
from gestures.corpus.sources.discovery import Source
from gestures.corpus.tables import read_labels
from gestures.corpus.take import Label, Recording, Take
from gestures.motion.clip import COMMON_FRAME_RATES, Motion
from gestures.motion.conform import (
    HEADING_TOLERANCE,
    conform_motion,
    estimate_heading,
    has_different_rest_pose,
)
from gestures.motion.formats.files import read_motion
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.audio.waveform import Audio, read_audio
from gestures.speech.words import load_words

MIN_SECONDS = 1.0
_CANDIDATE_COUNT = 9
_READ_THREAD_COUNT = 3  # Each thread holds a whole take in memory.


def choose_reference(source: Source) -> ReferenceTake:
    """Choose the take with the most common rig among `_CANDIDATE_COUNT` evenly spaced takes."""
    usable_recordings = [recording for recording in source.recordings if not recording.skip]
    stride = max(1, len(usable_recordings) // _CANDIDATE_COUNT)
    remaining = (
        recording for offset in range(stride) for recording in usable_recordings[offset::stride]
    )

    def load_candidate(recording: Recording) -> ReferenceTake | str:
        """Return the take as a reference, or an error message if it cannot be one."""
        try:
            motion = read_motion(source.root / recording.files["motion"], notify=lambda _: None)
            heading, skeleton = estimate_heading(motion), motion.skeleton
        except InputError as error:
            return f"{recording.id}: {error}"
        stamp = source.file_stamps[recording.files["motion"]]
        return ReferenceTake(take=recording.id, stamp=stamp, skeleton=skeleton, heading=heading)

    candidates: list[ReferenceTake] = []
    errors: list[str] = []
    with ThreadPoolExecutor(_READ_THREAD_COUNT) as pool:
        while batch := list(islice(remaining, _CANDIDATE_COUNT - len(candidates))):
            results = list(pool.map(load_candidate, batch))
            candidates += [result for result in results if isinstance(result, ReferenceTake)]
            errors += [result for result in results if isinstance(result, str)]
    if not candidates:
        errors += [f"{recording.id}: {recording.skip}" for recording in source.recordings]
        raise InputError(f"{source.root}: no take can be used ({errors[0]})")
    return max(
        candidates,
        key=lambda candidate: [
            sum(votes)
            for votes in zip(
                *(_compare_references(candidate, other) for other in candidates), strict=True
            )
        ],
    )


def _compare_references(first: ReferenceTake, second: ReferenceTake) -> tuple[bool, ...]:
    """Return whether joints, rest pose, heading and file conventions match, in priority order."""
    if set(first.skeleton.names) != set(second.skeleton.names):
        return False, False, False, False
    return (
        True,
        not has_different_rest_pose(
            first.skeleton,
            second.skeleton.offsets[second.skeleton.get_joint_indices(first.skeleton.names)],
        ),
        abs(math.remainder(first.heading - second.heading, math.tau)) <= HEADING_TOLERANCE,
        (first.skeleton.file_unit, first.skeleton.file_up)
        == (second.skeleton.file_unit, second.skeleton.file_up),
    )


def load_take(
    root: UPath,
    recording: Recording,
    reference: ReferenceTake,
    notify: Callable[[str], None],
    device: str = "cpu",
) -> Take:
    """Load `recording`, convert it to the `reference` skeleton, and trim it to one duration.

    `notify` is called with a message for each repair. Raises `InputError` if the audio and the
    motion cannot be paired.
    """
    files = {role: root / path for role, path in recording.files.items()}
    audio = read_audio(files["audio"], notify).resample()
    # Transcript times are relative to the start of the untrimmed audio.
    untrimmed_audio = Audio(audio, SAMPLE_RATE)
    audio_seconds = len(audio) / SAMPLE_RATE
    source_motion = read_motion(files["motion"], notify)
    motion = conform_motion(source_motion, reference.skeleton, reference.heading, notify)
    motion = replace(
        motion, skeleton=motion.skeleton.model_copy(update={"betas": source_motion.skeleton.betas})
    )
    motion = _correct_frame_rate(motion, audio_seconds, recording, notify)

    start_seconds = max(-recording.offset, 0)  # The audio that precedes the motion.
    audio, motion = (
        audio[round(start_seconds * SAMPLE_RATE) :],
        motion[round(max(recording.offset, 0) * motion.fps) :],
    )
    if recording.offset:
        notify(f"its motion was shifted by {-recording.offset:+g} s on request")
    seconds = min(len(audio) / SAMPLE_RATE, motion.seconds)
    if seconds < MIN_SECONDS:
        raise InputError(f"speech and motion overlap for less than {MIN_SECONDS:g} s")
    if abs(len(audio) / SAMPLE_RATE - motion.seconds) > max(0.1, 1.5 / motion.fps):
        notify(
            f"{len(audio) / SAMPLE_RATE:.2f} s of audio and {motion.seconds:.2f} s of motion "
            "were trimmed to the shorter"
        )

    def shift_entries(entries: list) -> list:
        shifted = [
            entry._replace(start=entry.start - start_seconds, end=entry.end - start_seconds)
            for entry in entries
        ]
        return [entry for entry in shifted if entry.end > 0 and entry.start < seconds]

    def read_optional_file(role: str, read_file: Callable[[UPath], list]) -> list:
        try:
            return shift_entries(read_file(files[role])) if role in files else []
        except StorageError:
            raise
        except InputError as error:
            notify(f"its {role} file was ignored: {error}")
            return []

    def read_words(path: UPath | None) -> list:
        return load_words(
            untrimmed_audio,
            path,
            transcribe=True,
            transcript_format=recording.transcript_format,
            notify=lambda note: notify(f"its transcript: {note}"),
            device=device,
        )

    words = (
        shift_entries(read_words(None))
        if recording.recogniser
        else read_optional_file("transcript", read_words)
    )
    if recording.expects_transcript and "transcript" not in files and not recording.recogniser:
        notify("it has no transcript, so training uses only its audio")
    emotions = read_optional_file(
        "emotions", lambda path: _read_checked_labels(path, True, audio_seconds)
    )
    if not emotions and recording.emotion is not None:
        emotions = [Label(recording.emotion, 0, seconds)]
    return Take(
        audio=audio[: round(seconds * SAMPLE_RATE)],
        motion=motion[: math.ceil(seconds * motion.fps)],
        words=words,
        emotions=emotions,
        semantics=read_optional_file(
            "semantics", lambda path: _read_checked_labels(path, False, audio_seconds)
        ),
    )


def _read_checked_labels(path: UPath, emotions: bool, audio_seconds: float) -> list[Label]:
    """Read labels, and reject them if their times appear to be milliseconds or frames.

    The limit is generous, because labels can extend past audio that was trimmed.
    """
    labels = read_labels(path, emotions)
    if (end := max(label.end for label in labels)) > 10 * audio_seconds + 60:
        raise InputError(
            f"{path}: its labels end at {end:g}, but the audio lasts {audio_seconds:.1f} s; "
            "their times must be seconds"
        )
    return labels


def _correct_frame_rate(
    motion: Motion, audio_seconds: float, recording: Recording, notify: Callable[[str], None]
) -> Motion:
    """Return `motion` at a frame rate that matches `audio_seconds`, or raise `InputError`.

    Trimming is appropriate for a small difference from manual editing, but it would conceal a wrong
    frame rate.
    """

    def matches_audio(fps: float) -> bool:
        seconds = len(motion) / fps
        max_seconds, difference = (
            max(seconds, audio_seconds),
            abs(seconds - audio_seconds) - abs(recording.offset),
        )
        if fps == recording.release_fps:
            return difference <= 0.25 * max_seconds + 1
        matching_rates = [
            rate
            for rate in COMMON_FRAME_RATES
            if abs(len(motion) / rate - audio_seconds) < 0.002 * audio_seconds
        ]
        return difference <= (
            0.02 * max_seconds if matching_rates else 0.1 * max_seconds + min(1, 0.15 * max_seconds)
        )

    if matches_audio(motion.fps):
        return motion
    if recording.release_fps and matches_audio(recording.release_fps):
        notify(
            f"its header declares {motion.fps:g} fps, and it was read at {recording.release_fps:g}"
        )
        return replace(motion, fps=recording.release_fps)
    raise InputError(
        f"its motion lasts {motion.seconds:.1f} s at {motion.fps:g} fps and its audio "
        f"{audio_seconds:.1f} s; check the frame time, or trim the longer one"
    )
