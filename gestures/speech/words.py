"""Loading of a recording's timed words from a transcript, by alignment or by recognition."""

import logging
import os
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import TYPE_CHECKING

from upath import UPath

from gestures.common import storage, text_files
from gestures.common.errors import InputError, StorageError, add_error_context
from gestures.speech.audio.waveform import Audio
from gestures.speech.pretrained import ALIGNER, WHISPER, PretrainedModel
from gestures.speech.transcripts.cues import (
    Cue,
    Transcript,
    distribute_words,
    fill_times,
    split_words,
)
from gestures.speech.transcripts.formats import MAX_BYTES, decode_transcript, parse_format
from gestures.speech.transcripts.language import is_english, is_multilingual
from gestures.speech.transcripts.time_units import convert_to_seconds
from gestures.speech.transcripts.timed_words import Word, is_spoken, normalize_words, to_words

if TYPE_CHECKING:
    from gestures.speech.text_encoder.word_embeddings import TextEncoder

MAX_WORDS = 200_000

logger = logging.getLogger(__name__)


class _ValidatedWords(list[Word]):
    """The result of `load_words`. Passing it in again repeats no validation or warning."""

    audio_seconds: Fraction  # Duration of the audio that the words were validated against.


def load_words(
    audio: Audio,
    transcript: storage.Location | bytes | Iterable[tuple[str, float, float]] | None,
    *,
    transcribe: bool = False,
    transcript_format: str | None = None,
    allow_any_language: bool = False,
    encoder: TextEncoder | None = None,
    notify: Callable[[str], None] | None = None,
    device: str = "cpu",
    require_model: Callable[[PretrainedModel], None] = lambda model: None,
) -> list[Word]:
    """Return the normalized words of `audio`, with times in seconds.

    `transcript` is a file or its bytes, in any supported format, or (word, start, end) tuples in
    seconds. Untimed text is aligned to the audio. If it is None, `transcribe` runs Whisper.
    `transcript_format` specifies the format, the time unit, or both: `text`, `ms`, `csv:ms`.
    Non-English words cause a warning, unless `allow_any_language` is set or `encoder` is
    multilingual. Whisper and the aligner run on the PyTorch `device`. `require_model` is called
    before either is used. If it raises `StorageError`, that model is treated as unavailable.
    Warnings go to `notify`, or else to the log. Errors start with the file name or "transcript".
    """
    if isinstance(transcript, _ValidatedWords) and transcript.audio_seconds == audio.seconds:
        return transcript
    format_name, unit = parse_format(transcript_format)
    source: object = "transcript"
    if isinstance(transcript, str | os.PathLike | UPath):
        if isinstance(transcript, str) and _is_sentence(transcript):
            raise InputError(
                f"'{transcript[:40]}': no such file; to give the words themselves, save them in a "
                "file or, in Python, pass text.encode()"
            )
        source, transcript = transcript, text_files.read_bytes_with_limit(transcript, MAX_BYTES)
    notify = notify or (lambda message: logger.warning("%s: %s", source, message))

    if transcript is None:
        if not transcribe:
            return []
        words, language = _transcribe_audio(audio, device, require_model)
        if not words:
            notify("Whisper detected no speech, so no words were used")
    else:
        with add_error_context(source):
            seconds = float(audio.seconds)
            if isinstance(transcript, bytes):
                parsed = decode_transcript(transcript, format_name, seconds)
            else:
                parsed = Transcript(
                    [Cue(*word) for word in to_words(transcript) if word.start != word.end]
                )
            for warning in parsed.warnings:
                notify(warning)
            parsed = parsed._replace(cues=_select_spoken_cues(parsed.cues))
            cues = convert_to_seconds(parsed, seconds, unit, notify)
            words = _assign_word_times(cues, audio, notify, device, require_model)
        language = parsed.language
        if not words and isinstance(transcript, bytes):
            notify("it contains no words, so none were used")
    result = _ValidatedWords(normalize_words(words))
    result.audio_seconds = audio.seconds
    texts = [word.text for word in result]
    is_foreign = texts and not allow_any_language and not is_english(texts, language)
    if is_foreign and not (encoder and is_multilingual(encoder)):
        notify(
            "its language does not seem to be English, the only one that the default text encoders "
            "support; with those, the motion depends on the audio more than on the words' meaning"
        )
    return result


def _transcribe_audio(
    audio: Audio, device: str, require_model: Callable[[PretrainedModel], None]
) -> tuple[list[Word], str]:
    from gestures.speech.alignment.recognition import recognize_speech

    require_model(WHISPER)
    use_aligner = True
    try:
        require_model(ALIGNER)
    except StorageError:
        use_aligner = False
    return recognize_speech(audio.resample(), device, use_aligner)


def _is_sentence(text: str) -> bool:
    """Whether `text` is transcript content that was passed instead of a path."""
    return (
        " " in text
        and not {"/", "\\"} & set(text)
        and not os.path.lexists(text)
        and not os.path.splitext(text)[1][1:].isalnum()
    )


def _select_spoken_cues(cues: list[Cue]) -> list[Cue]:
    """Validate the size and times of `cues`, and drop silences and punctuation."""
    if len(cues) > 3 * MAX_WORDS:  # Silences and punctuation have their own cues.
        raise InputError(f"contains over {MAX_WORDS:,} words")
    if sum(len(cue.text) for cue in cues) > 10 * MAX_WORDS:
        raise InputError(f"contains over {10 * MAX_WORDS:,} characters")
    for text, start, end, _ in cues:
        if start is not None and end is not None and not -1e15 < start <= end < 1e15:
            raise InputError(f"the word '{text.strip()[:40]}' runs from {start:g} to {end:g}")
    return [cue for cue in cues if is_spoken(cue.text)]


def _assign_word_times(
    cues: list[Cue],
    audio: Audio,
    notify: Callable[[str], None],
    device: str,
    require_model: Callable[[PretrainedModel], None],
) -> list[Word]:
    """Convert cues to timed words. The aligner is loaded only for untimed text and phrases."""
    if not cues:
        return []
    if all(cue.start is None and cue.end is None for cue in cues):
        from gestures.speech.alignment.forced_alignment import align_text

        require_model(ALIGNER)
        return align_text(
            audio.resample(), split_words(" ".join(cue.text for cue in cues)), notify, device
        )
    phrases = [
        (split_words(word.text) if cue.is_phrase else [word.text], word.start, word.end)
        for cue, word in zip(cues, fill_times(cues, float(audio.seconds)), strict=True)
    ]
    word_counts = [len(texts) for texts, _, _ in phrases]
    if max(word_counts) > 3 or sum(word_counts) >= 1.5 * len(word_counts):
        from gestures.speech.alignment.forced_alignment import align_phrases

        try:
            require_model(ALIGNER)
            return align_phrases(audio.resample(), phrases, device)
        except StorageError as error:
            notify(f"its words were spread evenly over each phrase, because {error}")
    return [word for phrase in phrases for word in distribute_words(*phrase)]
