import subprocess
import sys

import pytest

from gestures.corpus import synthetic
from gestures.inference import runtime
from gestures.motion import smoothing
from gestures.speech import acoustics
from gestures.speech.text_encoder import word_embeddings
from tests.support import build_generator, get_synthetic_take, save_generator

SLOW_IMPORTS = {
    *("transformers", "open_clip", "librosa", "pykalman", "scipy", "botocore", "ray"),
    "onnxscript",
}

GENERATE_SCRIPT = """
import sys, gestures
from gestures.inference import runtime
from gestures.speech.text_encoder import word_embeddings
runtime.MIN_PARAMETERS_TO_COMPILE = word_embeddings.MIN_WEIGHT_BYTES_TO_COMPILE = 0
directory = sys.argv[1]
model = gestures.load(directory)
motion = model.generate(f"{directory}/speech.wav", f"{directory}/speech.TextGrid", smooth=True)
gestures.write_motion(motion, f"{directory}/motion.bvh")
print(*sys.modules)
"""


@pytest.mark.parametrize("name", ["semgest", "stargate"])
def test_generation_with_a_warm_cache_skips_slow_imports(name, encoders, tmp_path, monkeypatch):
    model_directory = save_generator(tmp_path, name, build_generator(name, encoder=encoders[name]))
    synthetic.write_speech(
        model_directory / "speech", get_synthetic_take().audio, get_synthetic_take().words
    )
    monkeypatch.setattr(runtime, "MIN_PARAMETERS_TO_COMPILE", 0)
    monkeypatch.setattr(word_embeddings, "MIN_WEIGHT_BYTES_TO_COMPILE", 0)
    for cached_function in (
        word_embeddings._get_compiled_model,
        acoustics._get_mel_filters,
        smoothing._load_gains,
    ):
        cached_function.cache_clear()
    monkeypatch.setattr(sys, "argv", ["", str(model_directory)])
    exec(GENERATE_SCRIPT, {})  # Fill the cache in this process, which has imported the libraries.
    expected_bvh = (model_directory / "motion.bvh").read_bytes()
    command = [sys.executable, "-c", GENERATE_SCRIPT, model_directory]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert not (imported := SLOW_IMPORTS & set(process.stdout.split())), imported
    assert (model_directory / "motion.bvh").read_bytes() == expected_bvh
