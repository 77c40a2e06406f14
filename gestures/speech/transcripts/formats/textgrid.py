"""Praat TextGrids. Both the long and the short format are a sequence of numbers and strings.

`praatio` 6.2 is not used for parsing, because it drops the sign of a negative time, rejects
exponents, accepts truncated files, and loses a short file's last interval if no newline follows.
"""

import re

from gestures.common.errors import InputError
from gestures.speech.transcripts.cues import Cue, Transcript

# Group 1 is a quoted string and group 2 is a number. A `!` comment matches with no group.
_TOKEN = re.compile(
    r'"((?:[^"]++|"")*+)"|![^\n]*|(?<![^\s=])([-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d+)?)(?!\S)'
)
_MAX_ENTRIES = 500_000

type Tier = tuple[str, list[Cue]]


def is_textgrid(text: str) -> bool:
    return "ooTextFile" in text[:200]


def parse_textgrid(text: str) -> Transcript:
    if not is_textgrid(text):
        raise InputError("is not a Praat TextGrid")
    tiers = _select_word_tiers(_parse_interval_tiers(text))
    name, cues = max(tiers, key=lambda tier: any(cue.text.strip() for cue in tier[1]))
    is_phrase = "word" not in name.lower()
    warning = f"it has {len(tiers)} tiers named {name[:40]}, and the first with text was used"
    return Transcript(
        [cue._replace(is_phrase=is_phrase) for cue in cues if cue.start != cue.end],
        warnings=(warning,) if len(tiers) > 1 else (),
    )


def _parse_interval_tiers(text: str) -> list[Tier]:
    tokens = (match for match in _TOKEN.finditer(text) if match.lastindex)
    remaining_entries = _MAX_ENTRIES

    def read_token(group: int, description: str) -> str:
        match = next(tokens, None)
        if match is None:
            raise InputError("is a truncated TextGrid")
        if match.lastindex != group:
            line_number = text.count("\n", 0, match.start()) + 1
            raise InputError(
                f"is a malformed TextGrid: expected {description} at line {line_number}"
            )
        return match[group]

    def read_string() -> str:
        return read_token(1, "a string").replace('""', '"')

    def read_number() -> float:
        return float(read_token(2, "a number"))

    def read_count() -> int:
        nonlocal remaining_entries
        count = read_number()
        if not 0 <= count <= remaining_entries:
            raise InputError(f"declares {count:g} entries, and the total limit is {_MAX_ENTRIES:,}")
        remaining_entries -= int(count)
        return int(count)

    _file_type, object_class = read_string(), read_string()
    if object_class != "TextGrid":
        raise InputError(f"is a Praat {object_class[:30]}, not a TextGrid")
    read_number(), read_number()
    tiers = []
    for _ in range(read_count()):
        tier_class, name, _start, _end = read_string(), read_string(), read_number(), read_number()
        if tier_class == "IntervalTier":
            entries = [(read_number(), read_number(), read_string()) for _ in range(read_count())]
            tiers.append((name, [Cue(label, start, end) for start, end, label in entries]))
        else:
            for _point in range(read_count()):
                read_number(), read_string()
    if next(tokens, None):
        raise InputError("is a malformed TextGrid: it has more entries than it declares")
    return tiers


def _select_word_tiers(tiers: list[Tier]) -> list[Tier]:
    names = [name.strip().strip('"').lower() for name, _ in tiers]
    exact_matches = [name for name in names if name in ("words", "word")]
    partial_matches = [name for name in names if re.search(r"(?<![a-z])words?(?![a-z])", name)]
    fallback = [name for name in names if len(names) == 1 and "phon" not in name]
    candidates = set(exact_matches or partial_matches or fallback)
    if len(candidates) != 1:
        tier_list = ", ".join(name[:40] for name, _ in tiers[:10]) or "none"
        raise InputError(f"needs one interval tier named 'words' (its interval tiers: {tier_list})")
    return [tier for tier, name in zip(tiers, names, strict=True) if name in candidates]
