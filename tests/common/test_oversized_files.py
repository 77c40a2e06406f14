"""Oversized files, and files that expand when parsed, are rejected within a memory limit."""

import json
import os
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from gestures import Audio, InputError, read_motion
from gestures.common.settings import read_settings_file
from gestures.corpus.tables import read_split
from gestures.motion.formats import bvh  # noqa: F401 (import before the memory limit applies)
from gestures.speech.alignment.forced_alignment import align_text  # noqa: F401 (likewise)
from gestures.speech.audio.waveform import read_audio
from gestures.speech.words import load_words
from tests.speech.audio_files import encode_wav

JOINT = "JOINT j%d\n{\nOFFSET 0 1 0\n"
ROOT = "HIERARCHY\nROOT r\n{\nOFFSET 0 0 0\nCHANNELS 1 Xrotation\n"
MOTION = "}\nMOTION\nFrames: 999999999999\nFrame Time: 0.04\n"
TEXTGRID_HEADER = 'File type = "ooTextFile"\nObject class = "TextGrid"\n0 1 <exists> 1 '
TEXTGRID_HEADER += '"IntervalTier" "words" 0 1 '
ALIASES = "a0: &a0 [1, 1]\n" + "".join(
    f"a{index + 1}: &a{index + 1} [*a{index}, *a{index}]\n" for index in range(40)
)
UNBOUNDED_WAV = encode_wav(np.zeros(1), 4000, "PCM_U8")[:40] + struct.pack("<I", 0xFFFFFFFF)

# File name -> (prefix, size after zero padding, expected error message).
CASES = {
    "huge.json": ("{", 1 << 33, "larger than the limit of 32 MB"),
    "huge.csv": ("a,train\n", 1 << 33, "larger than the limit of 8 MB"),
    "huge.yaml": ("a: 1\n", 1 << 33, "larger than the limit of 256 KB"),
    "huge.bvh": (ROOT, 1 << 33, "larger than the limit"),
    "big.bvh": (ROOT, 1 << 30, "does not fit in this machine's memory"),
    "long.wav": (UNBOUNDED_WAV, 50_000_000, "longer than the limit of 180 minutes"),
    "deep.json": ("[" * 500_000, 0, "too deep a nesting"),
    "wide.json": ("[" + "[]," * 3_000_000, 0, "JSON values"),
    "many.TextGrid": (TEXTGRID_HEADER + "1e12", 0, "declares 1e+12 entries"),
    "blank.TextGrid": (TEXTGRID_HEADER + "\n" * 2_000_000, 0, "is a truncated TextGrid"),
    "wordy.txt": ("so " * 2_000_000, 0, "characters"),
    "cues.srt": ("0:01 --> 0:02\n" + "(<[{" * 1_000_000, 0, "too long"),
    "rows.csv": ("a,\n" * 2_000_000, 0, "lines"),
    "cells.csv": ("a," * 4_000_000, 0, "cells"),
    "aliases.yaml": (ALIASES, 0, "contains over 50,000 values"),
    "deep.yaml": ("[" * 100_000, 0, "nests over"),
    "deep.bvh": (
        ROOT + "".join(JOINT % index for index in range(5000)) + MOTION,
        0,
        "chains of over",
    ),
    "blank.bvh": (ROOT + "\n" * 3_000_000 + MOTION, 0, "lines"),
    "line.bvh": (ROOT + MOTION + "1 " * 5_000_000, 0, "not one frame per line"),
    "idle.bvh": (
        ROOT + "".join(JOINT % index + "}\n" for index in range(1900)) + MOTION + "0\n" * 50_000,
        0,
        "is too large",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
def test_oversized_files_are_rejected_within_the_memory_limit(tmp_path, pytestconfig):
    for name, (prefix, size, _) in CASES.items():
        with open(tmp_path / name, "wb") as file:
            file.write(prefix if isinstance(prefix, bytes) else prefix.encode())
            file.truncate(size or None)
    result = subprocess.run(
        [sys.executable, "-P", __file__, tmp_path],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)},
    )
    assert result.returncode == 0, result.stderr
    errors = dict(map(json.loads, result.stdout.splitlines()))
    for name, (_, _, cause) in CASES.items():
        assert errors[name].startswith(str(tmp_path / name)) and cause in errors[name]


def read_files_with_resource_limits(directory):
    """Run in the subprocess. Print each file's name and error message as a JSON line."""
    import resource

    memory_limit = psutil.Process().memory_info().vms + (500 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
    readers = {
        ".bvh": read_motion,
        ".csv": read_split,
        ".yaml": read_settings_file,
        ".wav": read_audio,
    }
    for path in directory.iterdir():
        try:
            readers.get(path.suffix, partial(load_words, Audio(np.zeros(32000), 16000)))(path)
        except InputError as error:
            print(json.dumps([path.name, str(error)]), flush=True)


if __name__ == "__main__":
    read_files_with_resource_limits(Path(sys.argv[1]))
