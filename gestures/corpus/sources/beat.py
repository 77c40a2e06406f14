"""The directory layouts, official splits and emotion rules of BEAT v0.2.1 and BEAT2."""

import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from gestures.corpus.take import Recording, Split

BEAT_DIRECTORY = "beat_english_v0.2.1"
BEAT2_DIRECTORY = "beat_english_v2.0.0"
BEAT2_SPLIT_FILE = "train_test_split.csv"

# Speaker number and name, recording type (0 is English speech, 1 conversation), take number.
TAKE_NAME_PATTERN = re.compile(r"(\d{1,2})_([a-z]+)_(\d)_(\d{1,3})_\w+")

_BEAT_ROLES = {
    ".bvh": "motion",
    ".wav": "audio",
    ".textgrid": "transcript",
    ".csv": "emotions",
    ".txt": "semantics",
}
_BEAT2_ROLES = {
    ("smplxflame_30", ".npz"): "motion",
    ("wave16k", ".wav"): "audio",
    ("textgrid", ".textgrid"): "transcript",
    ("sem", ".txt"): "semantics",
}
_FOUR_HOUR_SPEAKERS = {1, 2, 3, 4, 6, 7, 8, 9, 11, 21}
# The first speech take number of each emotion except neutral.
_EMOTION_STARTS = (65, 73, 81, 87, 95, 103, 111)
_EMOTION_ENDS = (72, 80, 86, 94, 102, 110, 118)


def get_emotion_index(recording_type: int, take_number: int) -> int:
    """Return an index into `EMOTIONS`.

    Speech takes were recorded in consecutive blocks of one emotion. Conversations are neutral.
    """
    return sum(take_number >= start for start in _EMOTION_STARTS) if recording_type % 2 == 0 else 0


def get_official_split(
    speaker: int, recording_type: int, take_number: int
) -> tuple[Split, float | None] | None:
    """Return a BEAT take's (split, cut), or None if the official split omits it.

    `cut` is set for a take that is divided: the seconds before it are test data, and the rest are
    validation data.
    """
    is_speech, is_conversation = recording_type == 0, recording_type == 1
    is_block_start = (is_speech and take_number in _EMOTION_STARTS) or (
        is_conversation and take_number == 1
    )
    if speaker in _FOUR_HOUR_SPEAKERS:
        if is_block_start or (is_speech and 1 <= take_number <= 8):
            return "test", None
        if (is_speech and take_number in (*range(57, 65), *_EMOTION_ENDS)) or (
            is_conversation and take_number == 12
        ):
            return "val", None
        if (is_speech and 9 <= take_number <= 117) or (is_conversation and 2 <= take_number <= 11):
            return "train", None
        return None
    if is_block_start:
        return "test", 30.0 if is_speech else 300.0
    if is_speech and 1 <= take_number <= 8:
        return ("test" if take_number <= 4 else "val"), None
    if is_speech and (
        9 <= take_number <= 16 or take_number - 1 in _EMOTION_STARTS or take_number == 118
    ):
        return "train", None
    return ("train", None) if is_conversation and take_number in (0, 2, 3, 4) else None


def find_beat_takes(files: Iterable[str]) -> list[Recording]:
    recordings = _find_takes(files, lambda path: _BEAT_ROLES.get(path.suffix.lower()), 120)
    return list(map(_assign_official_split, recordings))


def find_beat2_takes(files: Iterable[str]) -> list[Recording]:
    return _find_takes(
        files, lambda path: _BEAT2_ROLES.get((path.parent.name, path.suffix.lower())), 30
    )


def get_speaker(take_id: str) -> str:
    """Return the speaker of a take, for example `2_scott` for `2_scott_0_1_1`."""
    return "_".join(take_id.split("_")[:2])


def _find_takes(
    files: Iterable[str], get_role: Callable[[PurePosixPath], str | None], release_fps: float
) -> list[Recording]:
    files_by_take: dict[str, dict[str, str]] = {}
    for path in map(PurePosixPath, files):
        if (role := get_role(path)) and TAKE_NAME_PATTERN.fullmatch(path.stem):
            files_by_take.setdefault(path.stem, {})[role] = str(path)
    return [
        Recording(
            id=take_id,
            speaker=get_speaker(take_id),
            files=files_by_role,
            emotion=get_emotion_index(*map(int, take_id.split("_")[2:4])),
            release_fps=release_fps,
            expects_transcript=True,
        )
        for take_id, files_by_role in files_by_take.items()
    ]


def _assign_official_split(recording: Recording) -> Recording:
    speaker, _, recording_type, take_number = recording.id.split("_")[:4]
    if official := get_official_split(int(speaker), int(recording_type), int(take_number)):
        return recording.model_copy(update={"split": official[0], "cut": official[1]})
    return recording.model_copy(update={"skip": "it is not in the official split"})
