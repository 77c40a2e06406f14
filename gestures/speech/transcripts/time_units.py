"""Time unit detection. A wrong unit parses without error, so times are checked against audio."""

import statistics
from collections.abc import Callable

from gestures.common.errors import InputError
from gestures.speech.transcripts.cues import UNITS_PER_SECOND, Cue, Transcript, split_words

_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "ticks": "ticks of 100 ns"}
# Bounds on the median word duration. Units differ by 1,000 times or more, so at most one passes.
_MIN_WORD_SECONDS, _MAX_WORD_SECONDS = 0.01, 9.0
# A stricter bound for a non-default unit, so that frame indices are not read as milliseconds.
_STRICT_MIN_WORD_SECONDS = 0.06
_MAX_OVERRUN_SECONDS = 30  # Whisper can extend its last phrase to the end of its input window.


def convert_to_seconds(
    transcript: Transcript,
    audio_seconds: float,
    requested_unit: str | None,
    notify: Callable[[str], None],
) -> list[Cue]:
    """Convert cue times from `requested_unit`, or else from the unit that fits `audio_seconds`."""
    cues = transcript.cues
    times = [time for cue in cues for time in (cue.start, cue.end) if time is not None]
    if not times:
        return cues
    last_start = max(cue.start or 0 for cue in cues)
    durations = [
        (cue.end - cue.start) / (max(len(split_words(cue.text)), 1) if cue.is_phrase else 1)
        for cue in cues
        if cue.start is not None and cue.end is not None and cue.end > cue.start
    ]
    word_duration = (
        statistics.median(durations) if durations else (max(times) - min(times)) / len(cues)
    )

    def fits_audio(unit: str) -> bool:
        limit, scale = 1.1 * audio_seconds + 1, UNITS_PER_SECOND[unit]
        return last_start <= limit * scale and max(times) <= (limit + _MAX_OVERRUN_SECONDS) * scale

    def is_plausible(unit: str, min_seconds: float = _STRICT_MIN_WORD_SECONDS) -> bool:
        word_seconds = word_duration / UNITS_PER_SECOND[unit]
        return fits_audio(unit) and min_seconds <= word_seconds <= _MAX_WORD_SECONDS

    unit = requested_unit or transcript.units[0]
    scale, checks_duration = UNITS_PER_SECOND[unit], word_duration and not requested_unit
    if not (is_plausible(unit, _MIN_WORD_SECONDS) if checks_duration else fits_audio(unit)):
        detected_unit = next(filter(is_plausible, UNITS_PER_SECOND), None)
        # Slow speech is accepted in a format that allows only one unit.
        is_slow_speech = fits_audio(unit) and len(transcript.units) == 1 and word_duration > scale
        if detected_unit and detected_unit in transcript.units and not requested_unit:
            unit_name, scale = _UNIT_NAMES[detected_unit], UNITS_PER_SECOND[detected_unit]
            notify(f"its times were read as {unit_name}, the only unit that fits the audio")
        elif detected_unit or not is_slow_speech:
            cause = (
                f"a typical word lasts {word_duration / scale:.2g} s"
                if fits_audio(unit)
                else f"its words continue until {max(times) / scale:g} s"
            )
            hint = (
                f"if they are {_UNIT_NAMES[detected_unit]}, "
                f"give the transcript format as '{detected_unit}'"
                if detected_unit
                else "it belongs to other audio, or uses an unknown time unit"
            )
            raise InputError(
                f"with times in {_UNIT_NAMES[unit]}, {cause}, and the audio lasts "
                f"{audio_seconds:.1f} s; {hint}"
            )

    def to_seconds(time: float | None) -> float | None:
        return None if time is None else max(time, 0) / scale

    return [cue._replace(start=to_seconds(cue.start), end=to_seconds(cue.end)) for cue in cues]
