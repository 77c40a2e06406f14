"""Synthesize the word bank of the synthetic corpus. Run this only to change `WORDS`.

pip install piper-tts soundfile soxr huggingface-hub
python tools/make_word_bank.py gestures/corpus/synthetic/word_bank
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SAMPLE_RATE = 16_000
WORDS = """
    we they people friends children you me everyone
    found made carried wanted showed painted opened watched moved brought
    the this that another our
    big small quiet yellow simple heavy lovely strange
    garden window picture table river story market letter engine basket
    up down today again slowly outside together later never
    and then because but so
"""


def main(output_directory: Path) -> None:
    hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json")
    voice = PiperVoice.load(hf_hub_download("rhasspy/piper-voices", VOICE))
    waveforms, sample_ranges, sample_offset = [], {}, 0
    for word in WORDS.split():
        synthesized = np.concatenate(
            [chunk.audio_float_array for chunk in voice.synthesize(f"{word}.")]
        )
        waveform = soxr.resample(synthesized, voice.config.sample_rate, SAMPLE_RATE)
        rms = np.sqrt(np.convolve(waveform**2, np.ones(160) / 160, "same"))
        audible_indices = np.flatnonzero(rms > 0.04 * rms.max())
        waveform = waveform[audible_indices[0] : audible_indices[-1]] * 0.2 / rms.max()
        waveform[:80] *= np.linspace(0, 1, 80)
        waveform[-80:] *= np.linspace(1, 0, 80)
        sample_ranges[word] = [sample_offset, sample_offset + len(waveform)]
        sample_offset += len(waveform)
        waveforms.append(waveform)
    soundfile.write(output_directory / "words.flac", np.concatenate(waveforms), SAMPLE_RATE)
    (output_directory / "words.json").write_text(json.dumps(sample_ranges) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
