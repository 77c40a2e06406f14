import csv
import html.parser
import json
import shutil
from dataclasses import replace

import pytest
import torch

from gestures import InputError, write_motion
from gestures.common import storage
from gestures.corpus.take import Take
from gestures.evaluation.controls import CONTROLS, add_jitter
from gestures.evaluation.options import Options
from gestures.evaluation.report.files import write_report
from gestures.evaluation.suite import Evaluation
from gestures.evaluation.systems import match_files
from gestures.inference.bundle import create_bundle
from gestures.motion.clip import Motion
from tests.evaluation import support
from tests.support import build_generator, save_generator

NAME_WITH_SPECIAL_CHARACTERS = "=<script>$x$ 手势"


def run_evaluation(systems, data, extractor=None, **options):
    return Evaluation(systems, data, Options(resamples=50, **options)).run(extractor)


def get_values(content, key, smoothed=False):
    rows = (row for row in content["rows"] if row["smoothed"] == smoothed and key in row["scores"])
    return {row["name"]: row["scores"][key]["value"] for row in rows}


@pytest.fixture(scope="module")
def extractor(takes):
    return support.make_random_extractor(takes["upright/take_0"][1])


@pytest.fixture(scope="module")
def audio_only_run(tmp_path_factory):
    generator = build_generator("stargate", changes={"audio_only": True})
    return save_generator(tmp_path_factory.mktemp("runs") / "audio-only", "stargate", generator)


@pytest.fixture(scope="module")
def report(dataset_path, oracle_directory, model_directories, audio_only_run, extractor):
    return run_evaluation(
        [*model_directories.values(), audio_only_run, oracle_directory], dataset_path, extractor
    )


def test_oracle_matches_real_motion_and_controls_score_worse(report):
    content = report.content
    fgd, synchrony, jerk = (get_values(content, key) for key in ("fgd", "synchrony", "jerk"))
    assert fgd["Real motion"] == pytest.approx(0, abs=2e-6) == fgd["oracle"]
    assert min(fgd["Frozen pose"], fgd["Jitter"], fgd["stargate"]) > 2e-4
    assert synchrony["oracle"] == pytest.approx(synchrony["Real motion"], abs=1e-3)
    assert synchrony["Real motion"] > 0.1 + max(synchrony[name] for name in CONTROLS[1:])
    assert jerk["Frozen pose"] == 0 < jerk["Real motion"] < jerk["Jitter"] / 3
    assert get_values(content, "jerk", smoothed=True)["oracle"] < jerk["oracle"]
    for metric in content["measures"]:
        for score in filter(None, (row["scores"].get(metric["key"]) for row in content["rows"])):
            assert score["low"] - 1e-4 <= score["value"] <= score["high"] + 1e-4, metric["key"]


def test_only_runs_have_seed_variety_and_transcript_effect(report):
    effect, variety = (
        get_values(report.content, key) for key in ("transcript_effect", "seed_variety")
    )
    assert effect.keys() == get_values(report.content, "seam_speed").keys()
    assert effect.keys() == {"semgest", "stargate", "audio-only"}
    assert effect["audio-only"] == 0 < min(effect["semgest"], effect["stargate"])
    assert variety["stargate"] == 0 < variety["semgest"]
    assert any(
        text.startswith("audio-only") and "ignores the transcript" in text
        for text in report.content["findings"]
    )


def test_report_records_protocol_and_sample_size_warnings(report, extractor):
    content, protocol = report.content, report.content["protocol"]
    assert (protocol["split"], protocol["take_count"], protocol["fps"]) == ("test", 3, 30)
    assert protocol["extractor"]["sha256"] == extractor.sha256
    assert len(protocol["joints"]) == 43 and "approximate" in protocol["official"]["caveat"]
    assert "3 of the 10 takes" in content["too_few_samples"][0]
    assert "FGD has" in content["too_few_samples"][1]
    assert content["emotion"]["always_neutral"] == pytest.approx(100 / 3, abs=1e-3)
    real = content["rows"][0]
    correct_count = sum(real["confusion"][index][index] for index in range(8))
    assert [sum(row) for row in real["confusion"]] == [1, 1, 0, 1, 0, 0, 0, 0]
    assert real["scores"]["emotion_accuracy"]["value"] == pytest.approx(
        100 * correct_count / 3, abs=1e-3
    )


class PageParser(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.images = set(), {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]


def test_html_report_embeds_every_figure_and_is_self_contained(report, tmp_path):
    write_report(report, storage.resolve_path(tmp_path))
    page = PageParser((tmp_path / "report.html").read_text())
    assert {"Confusion matrices", "Adjacency matrices"} < page.images.keys()
    assert "Gesture latents and projected words" in page.images
    assert all(source.startswith("data:image/svg") for source in page.images.values())
    assert not page.tags & {"script", "link"}
    diagnostics = {run.name: tensors for run, tensors in report.diagnostics}
    slowest, fastest = diagnostics["stargate"]["adjacency"][:2]
    assert slowest.shape == (3, 43, 43) and not torch.allclose(slowest, fastest)


def test_report_is_deterministic_across_thread_counts_and_escapes_names(
    dataset_path, oracle_directory, extractor, tmp_path
):
    system, original_thread_count = (
        shutil.copytree(oracle_directory, tmp_path / NAME_WITH_SPECIAL_CHARACTERS),
        torch.get_num_threads(),
    )
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        write_report(
            run_evaluation([system], dataset_path, extractor),
            storage.resolve_path(tmp_path / str(thread_count)),
        )
    torch.set_num_threads(original_thread_count)
    for name in ("report.json", "report.csv", "report.html"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()
    assert "script" not in PageParser((tmp_path / "1/report.html").read_text()).tags
    rows = list(csv.DictReader((tmp_path / "1/report.csv").read_text().splitlines()))
    assert (
        rows[4]["name"] == f"'{NAME_WITH_SPECIAL_CHARACTERS}"
        and rows[4]["extractor_sha256"] == extractor.sha256
    )
    content = json.loads((tmp_path / "1/report.json").read_text())
    assert float(rows[2]["fgd"]) == get_values(content, "fgd")["Jitter"]


def test_truncated_or_missing_file_restricts_every_row(dataset_path, takes, tmp_path):
    motion = takes["upright/take_6"][1].motion
    write_motion(motion[:-45], tmp_path / "upright/take_6.bvh")
    content = run_evaluation([tmp_path], dataset_path).content
    assert content["protocol"]["take_count"] == 1
    assert content["protocol"]["seconds"] == pytest.approx(motion.seconds - 1.5, abs=0.01)
    assert "lacks 2 of the 3 takes" in content["notes"][0] and "1.5 s" in content["notes"][-1]
    diversity = get_values(content, "diversity")
    assert diversity[tmp_path.name] == pytest.approx(diversity["Real motion"], rel=1e-3)

    write_motion(replace(motion, fps=60), tmp_path / "upright/take_6.bvh")
    with pytest.raises(InputError, match="take_6.bvh: the duration is .* at 60 fps"):
        run_evaluation([tmp_path], dataset_path)


def test_ten_takes_are_bootstrapped_per_take_without_warnings(takes, tmp_path):
    short_takes = {
        name: (
            "test",
            replace(take, audio=take.audio[:32_000], motion=take.motion[:60], semantics=[]),
        )
        for name, (_, take) in takes.items()
    }
    for name, (_, take) in short_takes.items():
        write_motion(take.motion, tmp_path / f"system/{name}.npz")
    content = run_evaluation(
        [tmp_path / "system"], support.write_dataset(tmp_path, short_takes)
    ).content
    assert not content["too_few_samples"] and content["protocol"]["bootstrap"]["unit"] == "takes"
    # Two seconds are too short for some metrics, which are omitted instead of scored as zero.
    keys = {metric["key"] for metric in content["measures"]}
    assert keys == {"wrist_speed", "speed_histogram", "jerk", "diversity"}


def test_beat2_checkpoint_body_model_and_lower_body_options_are_applied(
    dataset_path, takes, tmp_path
):
    leg_joints = [1, 2, 4, 5]
    write_motion(
        add_jitter(takes["upright/take_6"][1].motion, leg_joints, 0, 30), tmp_path / "take_6.npz"
    )
    sizes = ((330, 20, 10), (10, 10), (10, 10), (10, 10))
    files = {
        "fgd_checkpoint": support.save_beat2_checkpoint(tmp_path / "encoder.bin", sizes),
        "smplx_model": support.save_body_model(tmp_path / ".model.npz"),
    }
    own_body, real_body = (
        run_evaluation([tmp_path], dataset_path, lower_body=body, **files).content
        for body in ("own", "real")
    )
    assert (
        get_values(real_body, "fgd")[tmp_path.name]
        < 1e-5
        < get_values(own_body, "fgd")[tmp_path.name]
    )
    assert not own_body["protocol"]["official"]["caveat"]


def test_beat_encoder_statistics_default_to_four_official_speakers(takes, tmp_path):
    skeleton, audio = support.make_beat_skeleton(), takes["upright/take_0"][1].audio[:80_000]
    local_rotations = torch.tensor([0.0, 0, 0, 1]).repeat(75, len(skeleton.joints), 1)
    static, joints = (
        Motion(skeleton, local_rotations, torch.zeros(75, 1, 3), 15),
        list(range(1, 50)),
    )
    speaker_takes = {
        f"{name}/take{index}": (
            "test",
            Take(audio, add_jitter(static, joints, index, index), [], [], []),
        )
        for index, name in enumerate(["2_scott", "4_lawrence", "6_carla", "8_catherine", "9_x"], 5)
    }
    data = support.write_dataset(tmp_path / "data", speaker_takes)
    write_motion(static, tmp_path / "system/take5.bvh")
    checkpoint = support.save_beat_checkpoint(tmp_path / "ae.bin", support.make_beat_network(4))
    official_speakers, all_speakers = (
        run_evaluation([tmp_path / "system"], data, fgd_checkpoint=checkpoint, **options).content
        for options in ({}, {"extractor_speakers": "all"})
    )
    assert [
        len(content["protocol"]["extractor"]["speakers"])
        for content in (official_speakers, all_speakers)
    ] == [4, 5]
    assert (
        get_values(official_speakers, "fgd")["system"]
        > get_values(all_speakers, "fgd")["system"]
        > 0
    )
    assert (
        official_speakers["rows"][0]["scores"]["fgd"]["windows"] == 5
        and official_speakers["rows"][0]["scores"]["fgd"]["too_few"]
    )
    assert official_speakers["protocol"]["extractor"] != all_speakers["protocol"]["extractor"]


def test_real_motion_at_half_frame_rate_has_similar_jerk_and_speed(dataset_path, takes, tmp_path):
    write_motion(takes["upright/take_6"][1].motion.resample(15), tmp_path / "take_6.bvh")
    content = run_evaluation([tmp_path], dataset_path).content
    for key in ("jerk", "wrist_speed"):
        scores = get_values(content, key)
        assert scores[tmp_path.name] == pytest.approx(scores["Real motion"], rel=0.15)


def test_bundled_run_does_not_need_original_text_encoder(dataset_path, encoders, tmp_path):
    original = shutil.copytree(encoders["semgest"], tmp_path / "encoder")
    run = create_bundle(
        save_generator(
            tmp_path / "run", "semgest", build_generator("semgest", encoder=str(original))
        )
    )
    shutil.rmtree(original)
    report = run_evaluation([run], dataset_path, split="val")
    assert get_values(report.content, "transcript_effect")["run"] > 0
    assert "semantics" in report.diagnostics[0][1]


def test_scoring_emotion_classifier_training_takes_adds_note(dataset_path, takes, tmp_path):
    write_motion(takes["upright/take_0"][1].motion, tmp_path / "take_0.npz")
    notes = run_evaluation([tmp_path], dataset_path, split="all").content["notes"]
    assert any("classifier was fitted to 1 of these takes" in note for note in notes)


def test_html_report_renders_when_takes_are_too_short_for_official_metrics(takes, tmp_path):
    _, full_take = takes["upright/take_0"]
    take = Take(full_take.audio[:32_000], full_take.motion[:60], [], [], [])
    write_motion(take.motion, tmp_path / "system/brief.npz")
    data = support.write_dataset(tmp_path / "data", {"upright/brief": ("test", take)})
    write_report(
        run_evaluation([tmp_path / "system"], data, official="beat"), storage.resolve_path(tmp_path)
    )
    assert "too short for the official metrics" in (tmp_path / "report.html").read_text()


def test_files_are_matched_to_takes_by_whole_tokens():
    takes = ["2_scott_0_1_1", "2_scott_0_1_11", "ann/talk", "bob/talk", "ann/talk_2"]
    files = [
        *("res_2_scott_0_1_1.npz", "gt_2_scott_0_1_1.npz", "out/2_SCOTT_0_1_11_output.npz"),
        *("bob/talk.bvh", "talk_2.bvh", "12_scott_0_1_1.npz"),
    ]
    assert match_files(files, takes) == {
        "2_scott_0_1_1": files[0],
        "2_scott_0_1_11": files[2],
        "bob/talk": files[3],
        "ann/talk_2": files[4],
    }
    with pytest.raises(InputError, match="matches both ann/talk and bob/talk"):
        match_files(["talk.bvh"], takes)
    with pytest.raises(InputError, match="both match take 2_scott_0_1_1"):
        match_files(["a/2_scott_0_1_1.npz", "b/2_scott_0_1_1.npz"], takes)


def test_invalid_inputs_are_rejected_before_scoring(
    dataset_path, oracle_directory, audio_only_run, tmp_path
):
    generator = build_generator(
        "stargate", changes={"audio_only": True, "data.split": [60, 20, 20]}
    )
    other_split_run = save_generator(tmp_path / "other-split", "stargate", generator)
    storage.write_bytes(tmp_path / "unfinished/run.json", b"{}")
    storage.write_bytes(tmp_path / "unnamed/motion.bvh", b"")
    checkpoint = support.save_beat_checkpoint(tmp_path / "ae.bin", support.make_beat_network(4))
    for systems, options, message in [
        ([tmp_path / "absent"], {}, "absent is neither a run nor a directory"),
        ([tmp_path / "unfinished"], {}, "contains no finished model"),
        ([tmp_path / "unnamed"], {}, "no file is named after a take"),
        ([oracle_directory], {"split": "val"}, "none of the val takes; try --split test"),
        ([oracle_directory], {"speakers": "ann"}, "--speakers: no unique speaker is called 'ann'"),
        ([oracle_directory], {"percentages": (50, 5, 5)}, "add up to 100"),
        (
            [other_split_run],
            {"percentages": (90, 9, 1)},
            r"split 90,9,1 .* none of the \d+ takes to test",
        ),
        ([oracle_directory], {"fgd_checkpoint": checkpoint}, "is BEAT's encoder"),
        ([audio_only_run, other_split_run], {}, "trained on different splits"),
    ]:
        with pytest.raises(InputError, match=message):
            Evaluation(systems, dataset_path, Options(**options))
    assert len(Evaluation([other_split_run], dataset_path).takes) == 2


def test_scoring_run_on_its_training_takes_adds_note(dataset_path, audio_only_run, tmp_path):
    run = shutil.copytree(audio_only_run, tmp_path / "leaky")
    metadata = json.loads((run / "model.json").read_text())
    storage.write_json(run / "model.json", metadata | {"trained_on": {"takes": ["upright/take_7"]}})
    assert "leaky was trained on 1 of these takes" in Evaluation([run], dataset_path).notes[0]
