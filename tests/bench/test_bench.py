import json

import pytest

from gestures import InputError
from gestures.bench import speech, tables, targets
from gestures.bench.measurement import Measurement
from gestures.bench.plan import BenchmarkPlan, choose_cases
from gestures.speech.audio.waveform import read_audio
from gestures.speech.words import load_words
from tests.support import run_command


def test_targets_pass_below_and_fail_above_their_limits():
    def get_target_outcomes(factor):
        def make_measurement(what, subject, speech, value):
            return Measurement(
                what=what, subject=subject, speech=speech, value=value, yardstick=0.25
            )

        measurements = [
            make_measurement("python", "semgest-paper", 60, 2 * factor),
            make_measurement("plain", "semgest-paper", 60, 6),
            make_measurement("python", "semgest-paper", 600, 22 * factor**2),
            make_measurement("python", "stargate-base", 5, 0.0825 * factor),
            make_measurement("python", "stargate-base-audio", 60, 0.3 * factor),
            make_measurement("python to bvh", "stargate-base", 60, 0.5),
            make_measurement("http", "stargate-base", 60, 0.6 * factor),
            make_measurement("start-up", "import torch", None, 1),
            make_measurement("command, no words", "stargate-base", 5, 3 * factor),
            make_measurement("export", "glb", 60, 0.125 * factor),
            make_measurement("step", "stargate-base motion", None, 20 / factor),
            make_measurement("plain step", "stargate-base motion", None, 10),
        ]
        return [result.met for result in targets.check_targets(measurements)]

    assert get_target_outcomes(0.99) == [True] * 9 and get_target_outcomes(1.01) == [False] * 9


def test_two_core_targets_are_skipped_on_larger_hardware():
    measurements = [
        Measurement(
            what="python", subject="stargate-base", speech=speech, value=0.01, yardstick=0.25
        )
        for speech in (5, 60)
    ]
    assert len(targets.check_targets(measurements)) == 2
    assert (
        targets.check_targets(measurements, on_gpu=True)
        == targets.check_targets(measurements, threads=16)
        == []
    )


def test_cases_are_selected_by_generator_preset_or_name():
    assert list(map(str, choose_cases(["live", "semgest", "semgest-base"]))) == [
        "stargate-live",
        "semgest-base",
        "semgest-paper",
    ]
    with pytest.raises(InputError, match="unknown model 'huge'"):
        choose_cases(["huge"])


@pytest.mark.slow
def test_recordings_have_realistic_disjoint_vocabularies(tmp_path):
    plan = BenchmarkPlan(sections=(), cases=(), work_directory=tmp_path)
    speech.write_recordings(plan, {"files": [60], "streams": [60]})
    recordings = [
        recording
        for series in ("files", "streams")
        for recording in speech.list_recordings(plan, 60, series)
    ]
    transcripts = [
        load_words(read_audio(recording.audio), recording.transcript) for recording in recordings
    ]
    word_sets = [{word.text for word in words} for words in transcripts]
    assert len(set.union(*word_sets)) == sum(map(len, word_sets)) > 95 * len(word_sets)


def run_bench(tmp_path, *options):
    process = run_command("bench", "--out", tmp_path / "bench.json", *options)
    assert process.returncode == 0, process.stderr
    results = json.loads((tmp_path / "bench.json").read_text())
    assert tables.format_results(results) in process.stdout
    return {measurement["what"] for measurement in results["measurements"]}


@pytest.mark.long
def test_command_prints_table_and_writes_json(tmp_path):
    operations = run_bench(tmp_path, "--only", "step", "--models", "stargate-tiny")
    assert operations == {"step", "plain step"}


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_every_section_runs(tmp_path):
    assert run_bench(tmp_path, "--models", "stargate-tiny", "--seconds", "5") >= {
        *("python", "plain", "command", "http", "websocket", "smoothing", "export", "preview"),
        *("step", "prepare", "data wait", "1 worker", "evaluate"),
    }
