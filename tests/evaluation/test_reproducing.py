"""Runs the commands in docs/reproducing.md on small synthetic data with the `tiny` preset."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import typer

from gestures import write_motion
from gestures.cli import app
from gestures.common import storage
from gestures.common.settings import parse_assignments, read_settings_file
from gestures.corpus import synthetic
from gestures.corpus.sources import beat
from gestures.evaluation.controls import add_jitter
from gestures.models.registry import make_config
from gestures.motion import rotations, smoothing
from gestures.motion.clip import Motion
from tests.evaluation import support

ROOT = Path(__file__).parents[2]
BEAT_TAKES = {
    "1_wayne": range(9, 19),
    **dict.fromkeys(["2_scott", "4_lawrence", "6_carla", "8_catherine"], (1, 9, 57, 66)),
}


def read_documented_commands():
    text = (ROOT / "docs/reproducing.md").read_text().replace("\\\n", "")
    return [shlex.split(line) for line in re.findall(r"^gestures (.+)", text, re.MULTILINE)]


def write_fake_inputs(directory):
    """Write synthetic substitutes for the two downloads and the files in `weights/`."""
    rng, skeleton = np.random.default_rng(0), support.make_beat_skeleton()
    for speaker, take_numbers in BEAT_TAKES.items():
        for number in take_numbers:
            take = synthetic.make_take("upright", "neutral", 5 if number == 1 else 2, rng)
            name = f"{speaker}_0_{number}_{number}"
            stem = directory / "data/beat-source" / beat.BEAT_DIRECTORY / speaker[0] / name
            local_rotations = rotations.make_identity(len(take.motion), len(skeleton.joints))
            static = Motion(skeleton, local_rotations, take.motion.translations, take.motion.fps)
            noisy = add_jitter(static, list(range(1, len(skeleton.joints))), number, 5)
            write_motion(smoothing.smooth_motion(noisy), f"{stem}.bvh")
            synthetic.write_speech(stem, take.audio, take.words)
            Path(f"{stem}.txt").write_text("01_beat_align\t0\t3\t3\t0.1\n")

    root, splits = directory / "data/beat2-source" / beat.BEAT2_DIRECTORY, ["id,type"]
    for number, split in enumerate(["test", "train", "train", "val"], start=1):
        name = f"2_scott_0_{number}_{number}"
        take = synthetic.make_take("upright", "neutral", 3, rng)
        write_motion(take.motion, root / f"smplxflame_30/{name}.npz")
        for subdirectory in ("wave16k", "textgrid"):
            synthetic.write_speech(root / subdirectory / name, take.audio, take.words)
        storage.write_bytes(root / f"sem/{name}.txt", b"01_beat_align\t0\t3\t3\t0.1\n")
        splits.append(f"{name},{split}")
    (root / beat.BEAT2_SPLIT_FILE).write_text("\n".join(splits))

    (directory / "configs").symlink_to(ROOT / "configs")
    (directory / "weights").mkdir()
    support.save_beat_checkpoint(directory / "weights/ae_300.bin", support.make_beat_network())
    support.save_beat2_checkpoint(directory / "weights/AESKConv_240_100.bin")
    support.save_body_model(directory / "weights/SMPLX_NEUTRAL_2020.npz")


def scale_down_command(arguments, encoders):
    if arguments[0] == "train":
        overrides = ("training.steps=2", f"text.encoder.name={encoders[arguments[1]]}")
        return [*arguments, "--preset=tiny", *(f"--set={override}" for override in overrides)]
    if arguments[0] == "evaluate":
        return [*arguments, "--extractor-steps=2", "--resamples=50"]
    if arguments[0] == "bench":
        return [*arguments, "--models=stargate-tiny", "--seconds=1"]
    return arguments


def test_documented_commands_parse_and_use_valid_config_keys():
    commands = typer.main.get_command(app).commands
    for name, *arguments in read_documented_commands():
        parameters = commands[name].make_context(name, arguments).params
        if name == "train":
            values = read_settings_file(ROOT / parameters["config"])
            overrides = parse_assignments(parameters["assignments"] or ())
            flat_config = make_config(
                parameters["generator"], values.pop("preset"), values | overrides
            ).to_flat_dict()
            assert {key: flat_config[key] for key in overrides} == overrides


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_documented_commands_run_at_small_scale(ray_cluster, encoders, tmp_path, monkeypatch):
    write_fake_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    for arguments in read_documented_commands():
        if arguments[0] != "download":
            app(scale_down_command(arguments, encoders), standalone_mode=False)
    assert_reports_complete(tmp_path / "tables")


def assert_reports_complete(directory):
    reports = {
        path.parent.name: json.loads(path.read_text()) for path in directory.glob("*/*.json")
    }
    system_counts = {name: (len(report["rows"]) - 4) // 2 for name, report in reports.items()}
    assert system_counts == {"2": 1, "3": 6, "4": 1, "5": 2, "stargate": 2}
    for name, report in reports.items():
        expected_keys = (
            {"fgd"} if name == "stargate" else {"fgd", "diversity", "beat_alignment", "srgr"}
        )
        assert all(expected_keys <= row["scores"].keys() for row in report["rows"]), name
    assert all("confusion" in row for row in reports["3"]["rows"])
    assert reports["4"]["protocol"]["official"]["lower_body"] == "real"
    assert len(reports["5"]["protocol"]["extractor"]["speakers"]) == len(BEAT_TAKES)
    assert reports["stargate"]["protocol"]["percentages"] == [90, 5, 5]
