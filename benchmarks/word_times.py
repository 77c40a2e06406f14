"""Measure the error of word times from plain text, phrases or Whisper, against TextGrids.

python benchmarks/word_times.py talk.wav talk.TextGrid [more.wav more.TextGrid ...]
"""

import argparse
import difflib
import json
import time

import numpy as np

from gestures.speech.audio.waveform import read_audio
from gestures.speech.transcripts.timed_words import Word
from gestures.speech.words import load_words

WORDS_PER_PHRASE = 10


def encode_text(words: list[Word]) -> bytes:
    return " ".join(word.text for word in words).encode()


def encode_phrases(words: list[Word]) -> bytes:
    phrases = (
        words[index : index + WORDS_PER_PHRASE] for index in range(0, len(words), WORDS_PER_PHRASE)
    )
    segments = [
        {"text": encode_text(phrase).decode(), "start": phrase[0].start, "end": phrase[-1].end}
        for phrase in phrases
    ]
    return json.dumps({"segments": segments}).encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", metavar="AUDIO TEXTGRID")
    parser.add_argument("--source", choices=["text", "phrases", "whisper"], default="text")
    arguments = parser.parse_args()
    encode_transcript = {"text": encode_text, "phrases": encode_phrases}.get(
        arguments.source, lambda words: None
    )
    errors, word_counts, audio_seconds, cpu_seconds = [], np.zeros(2, int), 0.0, 0.0
    for audio_path, textgrid_path in zip(arguments.files[::2], arguments.files[1::2], strict=True):
        audio = read_audio(audio_path)
        expected = load_words(audio, textgrid_path)
        start_time = time.process_time()
        actual = load_words(audio, encode_transcript(expected), transcribe=True)
        cpu_seconds += time.process_time() - start_time
        audio_seconds += float(audio.seconds)
        word_counts += len(expected), len(actual)
        texts = ([word.text for word in words] for words in (actual, expected))
        for actual_start, expected_start, size in difflib.SequenceMatcher(
            None, *texts, False
        ).get_matching_blocks():
            errors += [
                np.subtract(actual[actual_start + index][1:], expected[expected_start + index][1:])
                for index in range(size)
            ]
    errors_ms = 1000 * np.abs(errors)
    print(
        f"{word_counts[0]} reference, {word_counts[1]} output and {len(errors_ms)} matching words"
    )
    print(
        f"start and end error: median {np.median(errors_ms):.0f} ms, mean {errors_ms.mean():.0f} ms"
    )
    print(f"within 100 ms: {(errors_ms <= 100.001).mean():.0%}; maximum {errors_ms.max():.0f} ms")
    print(f"{cpu_seconds:.1f} s of CPU for {audio_seconds:.0f} s of audio, including model loading")


if __name__ == "__main__":
    main()
