"""Speech recognition with word times, using Whisper."""

import re
import zlib
from collections import Counter
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch

from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.alignment.forced_alignment import refine_word_times
from gestures.speech.audio.voice_activity import detect_speech_intervals, find_split_time
from gestures.speech.pretrained import WHISPER, load_speech_model
from gestures.speech.transcripts.cues import Cue, fill_times, group_characters
from gestures.speech.transcripts.timed_words import Word

type Interval = tuple[float, float]  # (start, end), in seconds.

_WINDOW_SECONDS = 28.0  # Whisper's input limit is 30 seconds.
_MAX_PAUSE_SECONDS = 2.0  # Whisper hallucinates words in longer silences.
_MAX_TOKENS_PER_SECOND = 15
# Whisper's default thresholds.
_NO_SPEECH_THRESHOLD, _COMPRESSION_RATIO_THRESHOLD = 0.6, 2.4
_MIN_NO_SPEECH_THRESHOLD = 0.4  # Noisy speech, or one short word, scores close to this.
_ATTENTION_LAG_SECONDS = 0.07  # Cross-attention timestamps are late by this much.

_model_lock = Lock()  # `generate` stores state on the model, so it is not thread-safe.


def recognize_speech(
    samples: np.ndarray, device: str = "cpu", use_aligner: bool = True
) -> tuple[list[Word], str]:
    """Return the words in 16 kHz audio, and the language code of the majority of them.

    With `use_aligner`, the aligner refines the times of English words.
    """
    words: list[Word] = []
    language_counts: Counter[str] = Counter()
    for intervals in _split_into_windows(samples):
        offset, window_end = intervals[0][0], intervals[-1][1]
        window = samples[round(offset * SAMPLE_RATE) : round(window_end * SAMPLE_RATE)]
        with _model_lock, torch.inference_mode():
            window_words, language = _transcribe_window(window, device)
        # Whisper's timing error is about 100 ms, and the aligner's about 20 ms.
        if use_aligner and window_words and language == "en":
            window_words = list(refine_word_times(window, window_words, device))
        for word in window_words:
            # Whisper includes adjacent pauses in a word, so clamp it to one speech interval.
            overlaps = [
                (max(offset + word.start, start), min(offset + word.end, end))
                for start, end in intervals
            ]
            start, end = max(overlaps, key=lambda overlap: overlap[1] - overlap[0])
            if end > start:
                words.append(Word(word.text, start, end))
                language_counts[language] += 1
    return words, max(language_counts, key=language_counts.__getitem__, default="")


def _split_into_windows(samples: np.ndarray) -> list[list[Interval]]:
    """Group speech intervals so that each group fits in one Whisper input."""
    windows: list[list[Interval]] = []
    for start, interval_end in detect_speech_intervals(samples):
        while start < interval_end:
            end = interval_end
            if end - start > _WINDOW_SECONDS:
                end = find_split_time(
                    samples, start + _WINDOW_SECONDS / 2, start + _WINDOW_SECONDS - 2
                )
            if (
                windows
                and start - windows[-1][-1][1] < _MAX_PAUSE_SECONDS
                and end - windows[-1][0][0] <= _WINDOW_SECONDS
            ):
                windows[-1].append((start, end))
            else:
                windows.append([(start, end)])
            start = end
    return windows


def _transcribe_window(samples: np.ndarray, device: str) -> tuple[list[Word], str]:
    model, processor = _load_model(WHISPER.get_directory(), device)
    tokenizer, config = processor.tokenizer, model.generation_config
    seconds = len(samples) / SAMPLE_RATE
    inputs = processor.feature_extractor(
        samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True
    ).to(model.device)
    encoder_outputs = model.get_encoder()(inputs.input_features)
    start_ids = torch.tensor([[config.decoder_start_token_id]], device=model.device)
    logits = model(encoder_outputs=encoder_outputs, decoder_input_ids=start_ids).logits
    probabilities = logits[0, 0].softmax(0)
    language, prompt, threshold = "en", {}, _NO_SPEECH_THRESHOLD
    if getattr(config, "is_multilingual", False):
        token = max(config.lang_to_id, key=lambda token: probabilities[config.lang_to_id[token]])
        language, prompt = token[2:-2], {"language": token, "task": "transcribe"}
        threshold = max(float(probabilities[config.lang_to_id[token]]), _MIN_NO_SPEECH_THRESHOLD)
    # The first token is a language or <|nospeech|>, whose ID precedes that of <|notimestamps|>.
    if probabilities[config.no_timestamps_token_id - 1] > threshold:
        return [], ""
    output = model.generate(
        encoder_outputs=encoder_outputs,
        attention_mask=inputs.attention_mask,
        return_token_timestamps=True,
        max_new_tokens=min(int(_MAX_TOKENS_PER_SECOND * seconds) + 10, 440),
        **prompt,
    )
    tokens = zip(
        output["sequences"][0].tolist(), output["token_timestamps"][0].tolist(), strict=True
    )
    cues = _join_tokens(tokenizer, [pair for pair in tokens if pair[0] < tokenizer.eos_token_id])
    return fill_times(_remove_repetitions(cues), seconds), language


def _join_tokens(tokenizer: Any, tokens: list[tuple[int, float]]) -> list[Cue]:
    """Convert (token ID, end time) pairs to words. One character may span several tokens."""
    text, start = "", 0.0
    character_times: list[Interval] = []
    pending_tokens: list[int] = []
    for token, timestamp in tokens:
        pending_tokens.append(token)
        end = max(start, timestamp - _ATTENTION_LAG_SECONDS)
        decoded = tokenizer.decode(pending_tokens, clean_up_tokenization_spaces=False)
        if not decoded.endswith("\N{REPLACEMENT CHARACTER}"):
            text, character_times = text + decoded, character_times + [(start, end)] * len(decoded)
            pending_tokens, start = [], end
    # Whisper annotates non-speech sounds in parentheses, or between asterisks or music symbols.
    masked_text = re.sub(r"\(.*?\)|\*.*?\*|♪.*?♪", lambda match: " " * len(match[0]), text)
    return group_characters(masked_text, character_times)


def _remove_repetitions(cues: list[Cue]) -> list[Cue]:
    """Whisper can repeat a phrase in a loop. Words past the end of the audio have zero duration."""
    text = " ".join(cue.text for cue in cues).encode()
    if len(text) > _COMPRESSION_RATIO_THRESHOLD * len(zlib.compress(text)):
        return [cue for cue in cues if cue.start != cue.end]
    return cues


def load_whisper(device: str) -> torch.nn.Module:
    """Return the cached model that `recognize_speech` runs on `device`."""
    return _load_model(WHISPER.get_directory(), device)[0]


@cache
def _load_model(directory: Path, device: str) -> tuple[Any, Any]:
    import transformers

    model = load_speech_model("WhisperForConditionalGeneration", directory, device)
    return model, transformers.WhisperProcessor.from_pretrained(directory)
