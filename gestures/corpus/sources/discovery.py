"""Detects the layout of a source directory, lists its takes and assigns their splits."""

import os
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError
from gestures.corpus.duplicates import find_duplicates
from gestures.corpus.sources import beat, plain
from gestures.corpus.speakers import match_speaker
from gestures.corpus.tables import read_split
from gestures.corpus.take import Recording
from gestures.speech.pretrained import WHISPER
from gestures.speech.transcripts.formats import parse_format


@dataclass(frozen=True)
class Source:
    kind: str  # "beat", "beat2" or "folder" (the plain layout). The manifest stores this value.
    root: UPath
    recordings: list[Recording]
    file_stamps: dict[str, str]  # By path: a value that changes when the file changes.
    links: frozenset[str] = frozenset()  # The motion files reached through a symbolic link.

    def compute_fingerprint(self, recording: Recording, rig_fingerprint: str) -> str:
        """Hash everything that affects a take's shard.

        The split is excluded, so that changing it does not prepare the take again.
        """
        stamps = [self.file_stamps[path] for path in recording.files.values()]
        return storage.compute_fingerprint(
            [recording.model_dump(exclude={"split", "cut", "skip"}), stamps, rig_fingerprint]
        )


def open_source(
    location: storage.Location,
    speakers: Sequence[str] = (),
    split_file: storage.Location | None = None,
    exclude: Sequence[str] = (),
    offsets: Mapping[str, float] | None = None,
    transcribe: bool = False,
    transcript_format: str | None = None,
) -> Source:
    """List the takes under `location`. An unusable or excluded take has its `skip` reason set."""
    root = storage.resolve_path(location)
    parse_format(transcript_format)
    if not storage.exists(root):
        raise InputError(f"{location}: no such directory")
    stamps = storage.list_files(root)
    kind, recordings, default_split_file = _detect_layout(list(stamps))
    if not any("motion" in recording.files for recording in recordings):
        raise InputError(f"{location}: contains no BEAT, BEAT2 or name.bvh recordings")
    split_file = split_file or (root / default_split_file if default_split_file else None)
    if split_file:
        recordings = _apply_split(recordings, read_split(split_file), kind)
    elif kind == "beat2":
        raise InputError(f"{location}: has no {beat.BEAT2_SPLIT_FILE}; give one with --split")

    updates: dict[str, dict[str, object]] = {recording.id: {} for recording in recordings}
    ids_by_name = _index_ids_by_name(recordings)
    for name in [*exclude, *(offsets or {})]:
        if name not in ids_by_name:
            raise InputError(f"{location}: has no take named {name}")
    for name, seconds in (offsets or {}).items():
        updates[ids_by_name[name]]["offset"] = seconds
    for recording in recordings:
        if not recording.skip and (missing_roles := {"motion", "audio"} - set(recording.files)):
            updates[recording.id]["skip"] = f"it has no {' or '.join(sorted(missing_roles))} file"
        if "transcript" in recording.files:
            updates[recording.id]["transcript_format"] = transcript_format
        elif transcribe:
            updates[recording.id]["recogniser"] = WHISPER.name
    for name in exclude:
        updates[ids_by_name[name]]["skip"] = "it was excluded on request"

    present_speakers = {recording.speaker for recording in recordings if recording.files}
    selected_speakers = {match_speaker(name, present_speakers) for name in speakers}
    # BEAT2's split file lists every speaker. Those that were not downloaded are omitted instead of
    # being reported as missing.
    selected_speakers = selected_speakers or present_speakers | (
        {recording.speaker for recording in recordings} if kind == "folder" else set()
    )
    recordings = [
        recording.model_copy(update=updates[recording.id])
        for recording in recordings
        if recording.speaker in selected_speakers
    ]
    source = Source(kind, root, sorted(recordings, key=lambda recording: recording.id), stamps)
    return source if storage.is_remote(root) else _skip_linked_duplicates(source)


def _skip_linked_duplicates(source: Source) -> Source:
    """Skip takes whose motion and audio files are another take's, by symbolic or hard link."""
    root = os.path.realpath(source.root.path)
    usable_recordings = [recording for recording in source.recordings if not recording.skip]
    paths = {
        recording.files["motion"]: os.path.normpath(f"{root}/{recording.files['motion']}")
        for recording in usable_recordings
    }
    links = frozenset(name for name, path in paths.items() if os.path.realpath(path) != path)

    def get_file_identities(recording: Recording) -> Hashable:
        stats = (os.stat(f"{root}/{recording.files[role]}") for role in ("motion", "audio"))
        # Some network file systems have no inode numbers, and report 0.
        return tuple((stat.st_dev, stat.st_ino or recording.id) for stat in stats)

    reasons = find_duplicates(usable_recordings, get_file_identities, links)
    recordings = [
        recording.model_copy(update={"skip": reasons.get(recording.id, recording.skip)})
        for recording in source.recordings
    ]
    return replace(source, recordings=recordings, links=links)


def _detect_layout(files: list[str]) -> tuple[str, list[Recording], str | None]:
    """Return the source's kind, its takes, and the path of its own split file if it has one."""
    paths = list(map(PurePosixPath, files))
    if beat2_takes := beat.find_beat2_takes(files):
        split_files = (str(path) for path in paths if path.name == beat.BEAT2_SPLIT_FILE)
        return "beat2", beat2_takes, next(split_files, None)
    default_split_file = plain.SPLIT_FILE if plain.SPLIT_FILE in files else None
    bvh_paths = [path for path in paths if path.suffix.lower() == ".bvh"]
    misnamed_paths = [path for path in bvh_paths if not beat.TAKE_NAME_PATTERN.fullmatch(path.stem)]
    if bvh_paths and 2 * len(misnamed_paths) <= len(bvh_paths):
        reason = "it is among BEAT's takes, and is not named like one"
        skipped = [
            Recording(id=str(path), speaker="", files={"motion": str(path)}, skip=reason)
            for path in misnamed_paths
        ]
        return "beat", beat.find_beat_takes(files) + skipped, default_split_file
    # A README or a split file can have a transcript's suffix, so require motion or audio.
    takes = [take for take in plain.find_takes(files) if {"motion", "audio"} & set(take.files)]
    return "folder", takes, default_split_file


def _index_ids_by_name(recordings: list[Recording]) -> dict[str, str]:
    """Map each take id, and each base name that is unique, to the take id."""
    ids_by_basename: dict[str, list[str]] = {}
    for recording in recordings:
        ids_by_basename.setdefault(recording.id.rpartition("/")[2], []).append(recording.id)
    unique_basenames = {name: ids[0] for name, ids in ids_by_basename.items() if len(ids) == 1}
    names = unique_basenames | {recording.id: recording.id for recording in recordings}
    # macOS stores file names in Unicode NFD, whereas editors save text in NFC.
    return {unicodedata.normalize("NFC", name): take_id for name, take_id in names.items()} | names


def _resolve_take_id(name: str, ids_by_name: dict[str, str]) -> str:
    """Resolve `name` to a take id. It may be a path, with backslashes and a file extension."""
    path = unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")
    candidates = (name, path, plain.get_take_id(path))
    return next(
        (ids_by_name[candidate] for candidate in candidates if candidate in ids_by_name), name
    )


def _apply_split(
    recordings: list[Recording], split_by_name: dict[str, str], kind: str
) -> list[Recording]:
    ids_by_name = _index_ids_by_name(recordings)
    split_by_id: dict[str, str] = {}
    for name, split_name in split_by_name.items():
        take_id = _resolve_take_id(name, ids_by_name)
        if split_by_id.setdefault(take_id, split_name) != split_name:
            raise InputError(f"the split file assigns {take_id} to two splits, under two spellings")
    get_speaker = plain.get_speaker if kind == "folder" else beat.get_speaker
    missing_recordings = [
        Recording(id=name, speaker=get_speaker(name), files={})
        for name in sorted(split_by_id.keys() - ids_by_name.keys())
    ]
    updated_recordings = []
    for recording in recordings + missing_recordings:
        assigned_split = split_by_id.get(recording.id)
        update: dict[str, str | None] = {"split": assigned_split, "skip": None}
        if assigned_split not in ("train", "val", "test"):
            reason = f"marks it '{assigned_split}'" if assigned_split else "does not list it"
            update = {"skip": f"the split file {reason}"}
        updated_recordings.append(recording.model_copy(update=update | {"cut": None}))
    return updated_recordings
