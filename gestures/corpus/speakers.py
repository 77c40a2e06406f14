"""Resolves a speaker's name or number as typed by the user."""

from collections.abc import Iterable

from gestures.common.errors import InputError


def match_speaker(requested: str | int, speakers: Iterable[str]) -> str:
    """Return the speaker that `requested` names. `2` and `scott` both match BEAT's `2_scott`."""
    speakers, requested = sorted(set(speakers)), str(requested).strip()
    if requested in speakers:
        return requested
    matches = [
        name
        for name in speakers
        if requested.lower() in (name.lower(), *name.lower().split("_", 1))
    ]
    if len(matches) != 1:
        raise InputError(
            f"no unique speaker is called '{requested}'; choose from {', '.join(speakers)}"
        )
    return matches[0]
