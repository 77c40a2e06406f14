"""Finds takes that are the same recording, so that no recording is in two splits."""

from collections.abc import Callable, Collection, Hashable, Iterable

import xxhash

from gestures.corpus.take import Recording, Take


def compute_content_hash(take: Take) -> str:
    """Hash the decoded audio and rotations, so that tags and line endings do not affect it."""
    digest = xxhash.xxh3_128(take.audio.tobytes())
    digest.update(take.motion.rotations.numpy().tobytes())
    return digest.hexdigest()


def find_duplicates(
    recordings: Iterable[Recording],
    get_key: Callable[[Recording], Hashable],
    links: Collection[str],
    prepared_ids: Collection[str] = (),
) -> dict[str, str]:
    """Map the id of each recording that shares its key with a preferred one to a skip reason.

    `links` are the paths reached through a symbolic link. A take in `prepared_ids` is preferred to
    a new copy of it, so that adding a copy does not change a dataset.
    """

    def get_priority(recording: Recording) -> tuple[bool, int, bool, int, str]:
        is_link = recording.files["motion"] in links
        is_new = recording.id not in prepared_ids
        return is_link, -len(recording.files), is_new, len(recording.id), recording.id

    original_ids: dict[Hashable, str] = {}
    reasons = {}
    for recording in sorted(recordings, key=get_priority):
        original_id = original_ids.setdefault(get_key(recording), recording.id)
        if original_id != recording.id:
            reasons[recording.id] = f"it is a duplicate of {original_id}"
    return reasons
