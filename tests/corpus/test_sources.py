import json
import shutil

import pytest

from gestures import InputError
from gestures.corpus.dataset import ManifestEntry
from gestures.corpus.sources import beat
from gestures.corpus.sources.discovery import open_source
from gestures.corpus.splits import Selection, choose_spans
from gestures.corpus.tables import encode_csv, read_labels, read_split


def touch_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def make_entries(take_count, seconds=60, **fields):
    return [
        ManifestEntry(
            id=f"t{index}",
            speaker="1_wayne",
            status="ok",
            split="train",
            shard="s",
            seconds=seconds,
            **fields,
        )
        for index in range(take_count)
    ]


def test_official_split_matches_beat_split_lists(samples):
    for speakers, splits in json.loads(
        (samples / "splits/beat_v021_split_rule.json").read_text()
    ).items():
        for speaker in map(int, speakers.split(",")):
            expected_takes = set()
            for split, takes in splits.items():
                for recording_type, take_number, part in (name.split("_") for name in takes):
                    expected = (
                        ("test", 300 if recording_type == "1" else 30)
                        if part in "ab"
                        else (split, None)
                    )
                    assert (
                        beat.get_official_split(speaker, int(recording_type), int(take_number))
                        == expected
                    )
                    expected_takes.add((int(recording_type), int(take_number)))
            actual_takes = {
                (recording_type, take_number)
                for recording_type in range(8)
                for take_number in range(130)
                if beat.get_official_split(speaker, recording_type, take_number)
            }
            assert actual_takes == expected_takes


def test_linked_take_is_used_once_under_its_real_path(tmp_path):
    touch_files(tmp_path, "007/a.bvh", "007/a.wav", "ben/b.bvh", "ben/b.wav")
    (tmp_path / "0").symlink_to("007")
    for extension in ("bvh", "wav"):
        (tmp_path / f"ben/b copy.{extension}").hardlink_to(tmp_path / f"ben/b.{extension}")
    assert {recording.id: recording.skip for recording in open_source(tmp_path).recordings} == {
        "0/a": "it is a duplicate of 007/a",
        "007/a": None,
        "ben/b": None,
        "ben/b copy": "it is a duplicate of ben/b",
    }


def test_link_cycles_add_no_takes_and_external_links_are_followed(tmp_path):
    names = [f"speaker{index}" for index in range(8)]
    touch_files(tmp_path, "external/x.bvh", "external/x.wav")
    source = touch_files(
        tmp_path / "source",
        *(f"{name}/a.{extension}" for name in names for extension in ("bvh", "wav")),
    )
    (source / "linked").symlink_to(tmp_path / "external")
    (source / "loop").symlink_to(".")
    (source / "parent").symlink_to("..")
    for name in names:
        for other in names:
            (source / name / other).symlink_to(f"../{other}")
    recordings = open_source(source).recordings
    assert [recording.id for recording in recordings if not recording.skip] == [
        "linked/x",
        *(f"{name}/a" for name in names),
    ]
    assert len(recordings) == 1 + 8 * 8  # Each link between two speakers is followed once.


def test_emotion_index_is_derived_from_take_number():
    take_numbers = [1, 64, 65, 72, 73, 81, 86, 87, 95, 103, 111, 118]
    assert [beat.get_emotion_index(0, number) for number in take_numbers] == [
        0,
        0,
        1,
        1,
        2,
        3,
        3,
        4,
        5,
        6,
        7,
        7,
    ]
    assert beat.get_emotion_index(1, 66) == 0


def test_speakers_are_selected_by_number_or_name(tmp_path):
    takes = ["2/2_scott_0_9_9", "4/4_lawrence_0_57_57", "12/12_zhao_0_65_65"]
    touch_files(
        tmp_path,
        *(
            f"beat_english_v0.2.1/{take}.{extension}"
            for take in takes
            for extension in ("bvh", "wav")
        ),
    )
    source = open_source(tmp_path, ["2", "zhao"])
    assert source.kind == "beat"
    assert [(recording.id, recording.split, recording.cut) for recording in source.recordings] == [
        ("12_zhao_0_65_65", "test", 30),
        ("2_scott_0_9_9", "train", None),
    ]
    with pytest.raises(InputError, match="choose from 12_zhao, 2_scott, 4_lawrence"):
        open_source(tmp_path, ["7"])


def test_misnamed_file_does_not_prevent_beat_detection(tmp_path):
    touch_files(tmp_path, "2/2_scott_0_1_1.bvh", "2/2_scott_0_1_1.wav", "talk.bvh")
    take, misnamed = open_source(tmp_path).recordings
    assert take.split == "test" and "not named like one" in misnamed.skip


def test_top_level_directory_is_the_speaker(tmp_path):
    touch_files(tmp_path, "anna/day1/a.bvh", "ben/day1/a.bvh", "1_anna_1_20240501_a.bvh")
    assert [recording.speaker for recording in open_source(tmp_path).recordings] == [
        "speaker",
        "anna",
        "ben",
    ]


@pytest.mark.parametrize(("name", "encoding"), [("иван/0", "utf-8"), ("señor/über", "cp1252")])
def test_split_file_preserves_non_ascii_names(tmp_path, name, encoding):
    (tmp_path / "split.csv").write_bytes(f"id,type\n{name},train\n".encode(encoding))
    assert read_split(tmp_path / "split.csv") == {name: "train"}


def test_every_skipped_take_has_a_reason(tmp_path):
    touch_files(tmp_path, "a.bvh", "a.wav", "b.wav", "c.bvh", "c.wav", "d.bvh", "d.wav", "._a.bvh")
    (tmp_path / "split.csv").write_text("id,type\na,train\nb,train\nd,train\ne,test\n")
    assert {
        recording.id: recording.skip
        for recording in open_source(tmp_path, exclude=["d"]).recordings
    } == {
        "a": None,
        "b": "it has no motion file",
        "c": "the split file does not list it",
        "d": "it was excluded on request",
        "e": "it has no audio or motion file",
    }


def test_real_beat2_split_file_reports_missing_takes(samples, tmp_path):
    shutil.copytree(
        samples / "beat2",
        tmp_path / "beat2",
        copy_function=lambda _, destination: open(destination, "w").close(),
    )
    source = open_source(tmp_path / "beat2", split_file=samples / "splits/beat2_speaker2_split.csv")
    assert source.kind == "beat2" and len(source.recordings) > 100
    assert [recording.split for recording in source.recordings if not recording.skip] == [
        "test"
    ] * 3


@pytest.mark.parametrize(
    "content",
    [
        b"id,type\na,train\nb,val\n",
        "ID;Type\r\na;Train\r\n;\r\nb; validation \r\n".encode("utf-16"),
        "My takes\n\nnote\ttype\tid\nx\ttrain\ta\n\tval\tb\n".encode("utf-8-sig"),
        b'"a","train"\n"b","val"',
        b"sep=;\nid;type\na;train\nb;val\n",
    ],
)
def test_split_file_dialects_are_parsed(tmp_path, content):
    (tmp_path / "split.csv").write_bytes(content)
    assert read_split(tmp_path / "split.csv") == {"a": "train", "b": "val"}


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("a,trian", "line 1 must be"), ("a,train\na,test", "line 2 assigns a to a second")],
)
def test_invalid_split_file_error_has_line_number(tmp_path, text, expected_message):
    (tmp_path / "split.csv").write_text(text)
    with pytest.raises(InputError, match=expected_message):
        read_split(tmp_path / "split.csv")


@pytest.mark.parametrize(
    "text",
    [
        "iconic\t0\t1.5\t1.5\t0.7\tbig, wide",
        "a &amp; b,,0,1.5,1.5,0.7\rTotal,,0,1.5,1.5,0.7",
        "name;start;end;length;score\niconic;0;1,5;1,5;0,7",
    ],
)
def test_label_file_dialects_are_parsed(tmp_path, text):
    (tmp_path / "labels").write_text(text)
    assert read_labels(tmp_path / "labels", emotions=False) == [(0.7, 0, 1.5)]


def test_encode_csv_escapes_formulas():
    assert encode_csv([["=1+1", "plain", -2]]) == b"'=1+1,plain,-2\r\n"


@pytest.mark.parametrize("take_count", [1, 2, 40])
def test_validation_holdout_does_not_overlap_training(take_count):
    spans = choose_spans(make_entries(take_count), Selection())
    validation_seconds = sum(span.seconds for span in spans if span.split == "val")
    assert validation_seconds == pytest.approx(max(5, 3 * take_count))
    assert sum(span.seconds for span in spans) == pytest.approx(60 * take_count)


def test_percentage_split_applies_to_selected_speaker():
    other_entries = [
        entry.model_copy(update={"id": f"o{index}", "speaker": "2_scott"})
        for index, entry in enumerate(make_entries(7))
    ]
    spans = choose_spans(
        make_entries(120) + other_entries, Selection(speakers=[1], split=(90, 5, 5))
    )
    assert [sum(span.split == split for span in spans) for split in ("train", "val", "test")] == [
        108,
        6,
        6,
    ]


def test_take_with_cut_is_divided_into_test_and_validation():
    entry = make_entries(1, cut=30)[0].model_copy(update={"split": "test"})
    assert [span[3:] for span in choose_spans([entry], Selection())] == [
        ("test", 0, 30),
        ("val", 30, 60),
    ]


def test_split_file_accepts_file_paths_as_ids(tmp_path):
    touch_files(tmp_path, "anna/a.bvh", "anna/a.wav", "jose\u0301/b.bvh", "jose\u0301/b.wav")
    (tmp_path / "split.csv").write_text("File,Set\nanna\\a.wav,test\n./josé/b.bvh,val\nTotal,2")
    assert [
        (recording.split, recording.skip) for recording in open_source(tmp_path).recordings
    ] == [
        ("test", None),
        ("val", None),
    ]


@pytest.mark.parametrize("text", ["train,a\nval,test", "sep=;\na;train\ntest;val"])
def test_split_file_without_header_is_parsed(tmp_path, text):
    (tmp_path / "split.csv").write_text(text)
    assert read_split(tmp_path / "split.csv") == {"a": "train", "test": "val"}


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        ('1,"1,204.5",fear', "line 2 has '1,204.5' for its end, which is not a time"),
        (",2,fear", "line 2 has '' for its start"),
        ("3,2,fear", "line 2 ends at 2, before its start at 3"),
        ('1,2,"very\nglad"', "contains 'very.nglad', which is not an emotion"),
        ("1,2", "line 2 must be name, start, end"),
    ],
)
def test_invalid_label_error_identifies_line_and_cell(tmp_path, row, expected_message):
    (tmp_path / "labels.csv").write_text(f"start,end,emotion\n{row}")
    with pytest.raises(InputError, match=expected_message):
        read_labels(tmp_path / "labels.csv", emotions=True)
