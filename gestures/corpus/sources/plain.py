"""The plain layout for a user's own recordings: `name.bvh` next to `name.wav`."""

from collections.abc import Iterable

from gestures.corpus.take import Recording

SPLIT_FILE = "split.csv"

_ROLE_BY_SUFFIX = {
    ".bvh": "motion",
    ".npz": "motion",
    **dict.fromkeys([".wav", ".flac", ".aiff", ".aif", ".caf", ".ogg", ".oga", ".opus"], "audio"),
    **dict.fromkeys([".m4a", ".aac", ".mp3", ".wma", ".webm", ".mp4", ".mov", ".mkv"], "audio"),
    ".emotion.csv": "emotions",
    ".semantic.csv": "semantics",
    # Whisper writes five formats per recording. JSON is preferred because its timestamps are the
    # finest.
    **dict.fromkeys([".textgrid", ".word.json", ".json", ".jsonl", ".csv"], "transcript"),
    **dict.fromkeys([".tsv", ".vtt", ".srt", ".txt", ".lab"], "transcript"),
}


def _get_suffix(path: str) -> str:
    return max(
        (suffix for suffix in _ROLE_BY_SUFFIX if path.lower().endswith(suffix)), key=len, default=""
    )


def get_take_id(path: str) -> str:
    """Return the take id of a file, for example `anna/intro` for `anna/intro.wav`."""
    return path[: len(path) - len(_get_suffix(path))]


def get_speaker(take_id: str) -> str:
    """Return the top-level directory of `take_id`, or "speaker" for a take in the root."""
    return take_id.partition("/")[0] if "/" in take_id else "speaker"


def find_takes(files: Iterable[str]) -> list[Recording]:
    files_by_take: dict[str, dict[str, str]] = {}
    # Earlier suffixes take priority, for example WAV over MP3.
    suffix_priority = list(_ROLE_BY_SUFFIX)
    for path in sorted(
        filter(_get_suffix, files), key=lambda path: suffix_priority.index(_get_suffix(path))
    ):
        files_by_take.setdefault(get_take_id(path), {}).setdefault(
            _ROLE_BY_SUFFIX[_get_suffix(path)], path
        )
    return [
        Recording(id=take_id, speaker=get_speaker(take_id), files=files_by_role)
        for take_id, files_by_role in sorted(files_by_take.items())
    ]
