"""`generate` and `convert`, run in this process so that PyTorch is imported once."""

import json
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gestures
from gestures import cli
from gestures.corpus import synthetic
from gestures.motion import rotations
from gestures.motion.controls import Controls
from gestures.motion.kinematics import make_zero_pose
from gestures.motion.skeleton import Joint, Skeleton
from gestures.pipeline import batch, output
from gestures.pipeline.request import GenerationOptions
from tests.motion.characters import NAMING_SCHEMES, SMPLX, make_character, pack_glb
from tests.motion.players import compute_limb_error, get_joint_positions, index_by_bone
from tests.speech.audio_files import encode_corrupt_m4a, encode_wav, make_tone
from tests.support import build_generator, get_synthetic_take, run_command, save_generator

NON_ENGLISH_WORDS = "porque toujours nicht muito niet jest tidak anche pero avec"


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """Runs a command in a directory that has talk.wav, its transcript, take.bvh and hero.glb."""
    sample_take = get_synthetic_take(sentences=1)
    synthetic.write_take(tmp_path / "talk", sample_take)
    (tmp_path / "talk.bvh").rename(tmp_path / "take.bvh")
    (tmp_path / "hero.glb").write_bytes(
        pack_glb(make_character("unreal", "A", axes_seed=1, scale=0.01))
    )
    monkeypatch.chdir(tmp_path)
    for setting in ("handlers", "propagate", "level"):  # The command changes these.
        logger = logging.getLogger("gestures")
        monkeypatch.setattr(logger, setting, getattr(logger, setting))

    def run_cli(*words):
        monkeypatch.setattr(sys, "argv", ["gestures", *map(str, words)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return run_cli


def test_every_option_reaches_the_model_and_the_rig(run_cli, model_directories):
    options = {"speaker": "second", "seed": 3, "fps": 24, "intensity": 0.5}
    options |= {"joints": "arms,wrists", "start_pose": "take.bvh"}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    code, out, _ = run_cli(
        *("generate", model_directories["semgest"], "talk.wav", "--transcript", "talk.TextGrid"),
        *(*words, "--no-smooth", "--in-place", "--target", "hero.glb", "-o", "out.glb"),
    )
    expected = gestures.load(model_directories["semgest"]).generate(
        "talk.wav", "talk.TextGrid", smooth=False, in_place=True, **options
    )
    count = len(get_synthetic_take(sentences=1).words)
    assert (code, out) == (
        0,
        f"out.glb: {len(expected)} frames at 24 fps, from audio and {count} words\n",
    )
    written = index_by_bone(
        get_joint_positions(gestures.read_motion("out.glb")), NAMING_SCHEMES["unreal"]
    )
    assert compute_limb_error(index_by_bone(get_joint_positions(expected), SMPLX), written) < 0.1


def test_the_summary_reports_that_no_words_were_used(run_cli, model_directories):
    code, out, _ = run_cli("generate", model_directories["stargate"], "talk.wav", "-o", "out.vrma")
    assert code == 0 and "no words were used" in out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("generate absent talk.wav -o out.bvh", "absent: is not a model directory"),
        ("generate absent talk.wav -o out.fbx", "out.fbx: 'fbx' is not a motion format"),
        ("generate absent talk.wav -o out.glb --target talk.wav", "talk.wav: is not a BVH"),
        ("generate absent talk.wav -o out.glb --target no.vrm", "no.vrm: no such file"),
        ("generate absent talk.wav -o out.npz --target hero.glb", "takes no target"),
        ("generate absent talk.wav -o hero.glb --target hero.glb", "is also an input"),
        ("generate absent talk.wav -o take.bvh --start-pose take.bvh", "is also an input"),
        ("generate absent talk.wav -o out.bvh --bone-map map.yaml", "needs --target"),
        ("generate absent talk.wav -o out.bvh --intensity 9", "intensity: "),
        ("generate absent talk.wav -o out.bvh --transcript-format doc", "not a transcript format"),
        ("generate absent talk.wav -o out.bvh --workers 2", "talk.wav: is not a directory"),
        ("generate absent . -o out.glb", "add --format glb"),
        ("generate absent . -o .", "must not be the directory of recordings"),
        ("convert take.bvh -o out.glb --audio talk.wav", "cannot hold audio"),
        ("convert take.bvh -o out.glb --fps 0", "--fps: the frame rate must be"),
        ("convert hero.glb -o out.bvh", "hero.glb: contains no animation"),
    ],
)
def test_invalid_input_is_refused_without_loading_a_model(run_cli, tmp_path, words, cause):
    original_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, _, error = run_cli(*words.split())
    assert code == 1 and cause in error and error.count("\n") == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_files


def make_audio_directory(root):
    (root / "in/deeper").mkdir(parents=True)
    for name in ("first.wav", "first.TextGrid", "deeper/v1.2.wav"):
        shutil.copy(root / f"talk.{name.rpartition('.')[2]}", root / "in" / name)
    (root / "in/broken.mp3").write_text("not sound")


def test_a_directory_is_paired_with_its_transcripts_and_an_invalid_file_is_skipped(
    run_cli, model_directories, tmp_path
):
    make_audio_directory(tmp_path)
    model = model_directories["stargate"]
    code, out, error = run_cli("generate", model, "in", "-o", "out", "--format", "glb")
    assert code == 1 and "skipped: in/broken.mp3" in error and "1 of 3 recordings" in error
    deeper, first = out.splitlines()
    assert deeper.startswith("out/deeper/v1.2.glb") and "no words" in deeper
    run_cli("generate", model, "talk.wav", "--transcript", "talk.TextGrid", "-o", "one.glb")
    assert (tmp_path / "one.glb").read_bytes() == (tmp_path / "out/first.glb").read_bytes()

    shutil.copy("talk.wav", "in/broken.mp3")
    code, out, _ = run_cli("generate", model, "in", "-o", "out", "--format", "glb", "--resume")
    assert code == 0 and "2 of 3" in out and out.count("frames") == 1


@pytest.mark.parametrize(
    ("model", "options", "difference"),
    [
        ("semgest", "", "the model was "),
        ("stargate", "--seed=2", "--seed was 0 and is now 2"),
        ("stargate", "--intensity=0.5", "--intensity was 1.0 and is now 0.5"),
        ("stargate", "--target=hero.glb", "--target was None and is now "),
        ("stargate", "--transcript=other", "--transcript was "),
    ],
)
def test_resume_refuses_another_model_or_other_options(
    run_cli, model_directories, tmp_path, model, options, difference
):
    make_audio_directory(tmp_path)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/first.csv").write_text("hello,0,0.5\n")
    run_cli("generate", model_directories["stargate"], "in", "-o", "out")
    shutil.copy("talk.wav", "in/broken.mp3")
    command = ["generate", model_directories[model], "in", "-o", "out", *options.split()]
    code, _, error = run_cli(*command, "--resume")
    assert code == 1 and difference in error and not (tmp_path / "out/broken.bvh").exists()
    assert run_cli(*command)[0] == 0
    assert run_cli(*command, "--resume")[:2] == (0, "out: has 3 of 3 results already\n")


def test_resume_keeps_and_reports_results_without_a_record(run_cli, model_directories, tmp_path):
    make_audio_directory(tmp_path)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/first.bvh").write_text("existing")
    _, _, error = run_cli("generate", model_directories["stargate"], "in", "-o", "out", "--resume")
    assert "out/first.bvh, have no record" in error
    assert (tmp_path / "out/first.bvh").read_text() == "existing"


@pytest.mark.parametrize(("fps", "expected_fps"), [(None, 30), (15, 15)])
def test_python_and_the_command_write_the_same_npz(run_cli, tmp_path, fps, expected_fps):
    generator = build_generator("stargate", changes={"pose.fps": 15, "audio_only": True})
    model_directory = save_generator(tmp_path / "model", "stargate", generator)
    run_cli(
        "generate", model_directory, "talk.wav", "-o", "cli.npz", *([f"--fps={fps}"] if fps else [])
    )
    motion = gestures.load(model_directory).generate("talk.wav")
    gestures.write_motion(motion, "python.npz", fps=fps)
    assert (motion.fps, np.load("python.npz")["mocap_frame_rate"]) == (15, expected_fps)
    assert Path("python.npz").read_bytes() == Path("cli.npz").read_bytes()


def find_tasks_for_files(root, names, out="out", transcripts=None, warn=pytest.fail):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    tasks = batch.find_tasks("in", transcripts, out, "bvh", warn)
    return {task.audio: (task.transcript, task.output) for task in tasks}


def test_recordings_that_share_a_name_each_get_a_result(run_cli, tmp_path):
    names = ["a.wav", "a.mp3", "a.wav.ogg", "a.txt", "B.wav", "b.mp3", "c.wav"]
    assert find_tasks_for_files(tmp_path, [f"in/{name}" for name in names]) == {
        "in/a.wav": ("in/a.txt", "out/a.wav.bvh"),
        "in/a.mp3": ("in/a.txt", "out/a.mp3.bvh"),
        "in/a.wav.ogg": (None, "out/a.wav.ogg.bvh"),
        "in/B.wav": (None, "out/B.wav.bvh"),
        "in/b.mp3": (None, "out/b.mp3.bvh"),
        "in/c.wav": (None, "out/c.bvh"),
    }


def test_only_results_are_excluded_from_a_nested_output_directory(run_cli, tmp_path):
    names = ["in/a.wav", "in/out/a.txt", "in/out/a.mp4", "in/out/a.glb", "in/out/b.wav"]
    assert find_tasks_for_files(tmp_path, names, "in/out", "in/out") == {
        "in/a.wav": ("in/out/a.txt", "in/out/a.bvh"),
        "in/out/b.wav": (None, "in/out/out/b.bvh"),
    }


def test_unknown_extensions_cause_a_warning(run_cli, tmp_path):
    warnings = []
    assert (
        len(find_tasks_for_files(tmp_path, ["in/a.wav", "in/b.xyz", "in/c"], warn=warnings.append))
        == 1
    )
    assert warnings == ["in/b.xyz and 1 more: skipped (unknown extension)"]


@pytest.mark.parametrize(
    ("recording", "option", "overwritten"),
    [
        ("hero.wav", "--format=glb --target=hero.glb", "hero.glb"),
        ("take.wav", "--start-pose=take.bvh", "take.bvh"),
        ("in/a.wav", "--format=mp4", "in/a.mp4"),
    ],
)
def test_directory_results_never_overwrite_an_input(
    run_cli, tmp_path, recording, option, overwritten
):
    find_tasks_for_files(tmp_path, [f"in/{recording}", "in/a.mp4"])
    code, _, error = run_cli("generate", "absent", "in", "-o", ".", *option.split())
    assert code == 1 and f"./{overwritten}: is also an input" in error


def test_a_warning_is_printed_once_and_names_the_recording(run_cli, model_directories, monkeypatch):
    recognized_words = [
        gestures.Word(text, index / 4, index / 4 + 0.2) for index, text in enumerate("你好世界")
    ]
    monkeypatch.setattr(
        "gestures.speech.alignment.recognition.recognize_speech",
        lambda *_: (recognized_words, "zh"),
    )
    words = ("generate", model_directories["stargate"], "talk.wav", "--transcribe", "-o", "out.bvh")
    code, _, error = run_cli(*words)
    assert code == 0 and error.count("English") == 1 and "warning: talk.wav: its language" in error


def test_audio_and_transcript_warnings_name_their_files(run_cli, model_directories, caplog):
    Path("damaged.m4a").write_bytes(encode_corrupt_m4a(make_tone(16000), 16000))
    tier = '"IntervalTier" "words" 0 1 1 0 1 "hello" '
    Path("two.TextGrid").write_text(f'"ooTextFile" "TextGrid" 0 1 <exists> 2 {tier * 2}')
    task = batch.Task("damaged.m4a", "two.TextGrid", "out.bvh")
    model = gestures.load(model_directories["stargate"])
    audio_warning, tier_warning = batch.run_task(
        model, task, GenerationOptions("bvh", Controls())
    ).warnings
    assert audio_warning.startswith("damaged.m4a: ") and "read as silence" in audio_warning
    assert tier_warning.startswith("two.TextGrid: it has 2 tiers") and not caplog.text


@pytest.mark.parametrize("reader", ["multilingual", "audio only"])
def test_only_an_english_encoder_warns_of_another_language(run_cli, encoders, tmp_path, reader):
    encoder = shutil.copytree(encoders["stargate"], tmp_path / "encoder")
    tokenizer = json.loads((encoder / "tokenizer.json").read_text())
    token_ids = tokenizer["model"]["vocab"]
    for letter, word in zip("bfgjkqvwxz", NON_ENGLISH_WORDS.split(), strict=True):
        token_ids[word] = token_ids.pop(f"##{letter}")
    (encoder / "tokenizer.json").write_text(json.dumps(tokenizer))
    changes = {"audio_only": reader == "audio only"}
    model = save_generator(
        tmp_path / "model", "stargate", build_generator("stargate", "tiny", changes, str(encoder))
    )
    Path("words.csv").write_text("ich,0,0.2\nhabe,0.2,0.4\ndas,0.4,0.6\nnicht,0.6,0.8\n")
    code, _, error = run_cli(
        "generate", model, "talk.wav", "--transcript=words.csv", "-o", "a.html"
    )
    assert (code, error) == (0, "")


def test_a_frame_rate_that_exceeds_the_size_limit_is_refused(
    run_cli, model_directories, monkeypatch
):
    gestures.write_motion(get_synthetic_take().motion[:1].resample(1, 2000), "long.bvh")
    code, _, error = run_cli("convert", "long.bvh", "--fps=1000", "-o", "out.glb")
    assert code == 1 and "long.bvh at 1000 fps: the motion would have 2,000,000 frames" in error
    assert "the limit for 55 joints is 1,818,181" in error
    with pytest.raises(gestures.InputError, match="would have 2,000,000 frames"):
        gestures.read_motion("long.bvh").resample(1000)

    Path("long.wav").write_bytes(encode_wav(np.zeros(2000 * 4000), 4000, "PCM_U8"))
    monkeypatch.setattr(gestures.Model, "generate", pytest.fail)
    code, _, error = run_cli(
        "generate", model_directories["stargate"], "long.wav", "--fps=1000", "-oa.glb"
    )
    assert code == 1 and "long.wav at 1000 fps: the motion would have 2,000,000 frames" in error


def test_a_rig_that_exceeds_the_size_limit_is_refused(run_cli):
    hair_joints = [
        Joint(name=f"hair{index}", parent=15, offset=(0, 0.01, 0)) for index in range(1945)
    ]
    large_skeleton = Skeleton(joints=(*get_synthetic_take().motion.skeleton.joints, *hair_joints))
    gestures.write_motion(make_zero_pose(large_skeleton), "hairy.bvh")
    gestures.write_motion(get_synthetic_take().motion[:1].resample(1, 60), "minute.bvh")
    code, _, error = run_cli("convert", "minute.bvh", "--fps=1000", "--target=hairy.bvh", "-oa.bvh")
    assert code == 1 and "minute.bvh at 1000 fps" in error and "2000 joints is 50,000" in error
    with pytest.raises(gestures.InputError, match="2000 joints is 50,000"):
        gestures.write_motion(
            get_synthetic_take().motion[:1].resample(30, 50_001), "a.bvh", "hairy.bvh"
        )


@pytest.mark.long
def test_ray_workers_write_the_same_motion_as_one_process(run_cli, model_directories, tmp_path):
    make_audio_directory(tmp_path)
    words = ["generate", model_directories["stargate"], "in", "--format=glb", "--target=hero.glb"]
    run_cli(*words, "-o", "here")
    result = run_command(*words, "-o", "there", "--workers", 2)
    assert result.returncode == 1 and "1 of 3 recordings" in result.stderr, result.stderr
    for name in ("first.glb", "deeper/v1.2.glb"):
        local_motion, ray_motion = (
            gestures.read_motion(f"{directory}/{name}") for directory in ("here", "there")
        )
        assert (
            rotations.compute_geodesic_angle(local_motion.rotations, ray_motion.rotations).max()
            < 1e-3
        )


def test_convert_changes_the_rate_and_keeps_the_duration(run_cli):
    source = gestures.read_motion("take.bvh")
    assert run_cli("convert", "take.bvh", "--fps", 15, "-o", "slow.glb")[0] == 0
    resampled = gestures.read_motion("slow.glb")
    torch.testing.assert_close(resampled.positions(), source.positions()[::2], atol=1e-4, rtol=0)
    run_cli("convert", "slow.glb", "-o", "add_on.npz")
    arrays = np.load("add_on.npz")
    assert (arrays["mocap_frame_rate"], len(arrays["poses"])) == (30, 2 * len(resampled))


def test_a_preview_contains_the_captions(run_cli, tmp_path):
    run_cli(
        "convert", "take.bvh", "--audio=talk.wav", "--transcript=talk.TextGrid", "-o", "full.html"
    )
    output.write_motion(gestures.read_motion("take.bvh"), "bare.html", "hero.glb")
    audio_page, silent_page = ((tmp_path / name).read_text() for name in ("full.html", "bare.html"))
    word = f'"{max((word.text for word in get_synthetic_take(sentences=1).words), key=len)}"'
    assert word in audio_page and word not in silent_page


def test_write_motion_accepts_the_same_files_as_the_command(run_cli, tmp_path):
    options = ("--audio=talk.wav", "--transcript=talk.TextGrid", "--target=hero.glb")
    run_cli("convert", "take.bvh", *options, "-o", "command/a.html")
    motion, rig_data = gestures.read_motion("take.bvh"), (tmp_path / "hero.glb").read_bytes()
    gestures.write_motion(motion, "a.html", rig_data, audio="talk.wav", words="talk.TextGrid")
    assert (tmp_path / "a.html").read_bytes() == (tmp_path / "command/a.html").read_bytes()
    with pytest.raises(gestures.InputError, match="needs `audio`"):
        gestures.write_motion(motion, "b.html", words="talk.TextGrid")
    with pytest.raises(gestures.InputError, match="audio must be a path"):
        gestures.write_motion(motion, "b.html", audio=np.zeros(100))


@pytest.mark.parametrize("format", output.FORMATS)
def test_motion_without_frames_is_refused(format):
    with pytest.raises(gestures.InputError, match="has no frames"):
        output.encode_output(get_synthetic_take(sentences=1).motion[:0], format)
