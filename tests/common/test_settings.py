import json
import pickle

import pytest
import yaml
from hypothesis import strategies as st

from gestures import InputError
from gestures.common.settings import parse_assignments, read_settings_file
from gestures.common.yaml_parsing import parse_yaml
from gestures.corpus.tables import read_labels, read_split
from gestures.jobs.tune.sweep_file import read_sweep
from gestures.models.registry import make_config
from tests.properties import BYTE_EDITS, apply_edits, given_seeded

VALUES = {"name": "base", "train": {"rate": 0.0001, "steps": 10}}


@pytest.mark.parametrize(
    "content",
    [
        "name: base\r\ntrain:\r\n  rate: 1e-4\r\n  steps: 010\r\n".encode("utf-16"),
        "name:\xa0“base”\ntrain:\n\trate:\t1.0E-4\t# slow\n\tsteps: 10".encode("utf-8-sig"),
        b'{\n\t"name": "base",\n\t"train": {"rate": 1e-4, "steps": 10}\n}',
    ],
)
def test_settings_file_accepts_common_encodings_tabs_and_json(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    assert read_settings_file(tmp_path / "file") == VALUES


def test_non_decimal_scalars_stay_strings():
    assert parse_assignments(["a=2_1", "b=2024-05-01", "c=1:30", "d=10_000", "e=it’s"]) == {
        "a": "2_1",
        "b": "2024-05-01",
        "c": "1:30",
        "d": 10_000,
        "e": "it’s",
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\nb: 2\na: 3", "line 3 sets a again"),
        ("a: &a {x: 1}\nb: {<<: *a, y: 1, y: 2}", "line 2 sets y again"),
        ("a.b: 1\na:\n  b: 2", "sets a.b both as a dotted key and in a section"),
        ("a: &a [*a]", "contains over 50,000 values"),
        ("%YAML 1.9\n---\na: 1", "is not valid YAML"),
        ("a: [1\nb: 2", "line 2"),
        ("a=1", "key: value"),
        ("a:\n\tb: 1\n  c: 2", "tabs and some with spaces"),
    ],
)
def test_invalid_settings_file_error_states_the_cause(tmp_path, text, cause):
    (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_settings_file(tmp_path / "file")


@pytest.mark.parametrize("name", ["007", "no", "off", "1.10", "1e3", "10_000", "0x1F", "2_1"])
@pytest.mark.parametrize("template", ["[{}]", "{}"])
def test_speaker_names_are_preserved_as_typed(tmp_path, name, template):
    value = template.format(name)
    (tmp_path / "config").write_text(f"data:\n  speakers: {value}")
    (tmp_path / "sweep").write_text(
        f"generator: stargate\nsettings: {{data.speakers: {value}}}\nspace: {{pose.fps: [20, 30]}}"
    )
    configs = [
        make_config("stargate", "base", read_settings_file(tmp_path / "config")),
        make_config("stargate", "base", parse_assignments([f"data.speakers={value}"])),
        # Ray pickles the sweep to send it to each trial.
        pickle.loads(pickle.dumps(read_sweep(tmp_path / "sweep"))).build_config({}),
    ]
    assert [config.data.speakers for config in configs] == [(name,)] * 3


def test_integer_speakers_serialize_as_in_stored_configs():
    config = make_config("stargate", "base", parse_assignments(["data.speakers=[2, scott]"]))
    assert json.dumps(config.to_flat_dict()["data.speakers"]) == '[2, "scott"]'


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("training.learning_rate", "1e-3", 0.001),
        ("training.steps", "1e3", 1000),
        ("training.steps", "010", 10),
        *(("smooth", text, True) for text in ("true", "yes", "On")),
        *(("smooth", text, False) for text in ("False", "no", "off")),
    ],
)
def test_numbers_and_booleans_are_converted_to_the_field_type(key, text, expected):
    config = make_config("stargate", "base", parse_assignments([f"{key}={text}"]))
    actual = dict(config)[key] if key == "smooth" else dict(config.training)[key.split(".")[1]]
    assert actual == expected and type(actual) is type(expected)


def test_sweep_serializes_yes_and_no_as_booleans(tmp_path):
    (tmp_path / "sweep").write_text(
        "generator: stargate\nsettings: {smooth: yes, training.learning_rate: 1e-3}\n"
        "space: {decoder.style: [on, off]}"
    )
    stored = read_sweep(tmp_path / "sweep").model_dump(mode="json")
    assert stored["settings"] == {"smooth": True, "training.learning_rate": 0.001}
    assert stored["space"]["decoder.style"]["choices"] == [True, False]


def test_sweep_choices_with_decimal_commas_are_rejected(tmp_path):
    (tmp_path / "sweep").write_text("generator: semgest\nspace: {loss.velocity: [0,5, 1,5]}")
    with pytest.raises(InputError, match="write decimals with a point"):
        read_sweep(tmp_path / "sweep")


def test_as_text_returns_every_scalar_as_a_string():
    actual = parse_yaml("a: 007\nb: No\nc: null\nd: true\n1: 1.10", as_text=True)
    assert actual == {"a": "007", "b": "No", "c": "null", "d": "true", "1": "1.10"}


def test_empty_section_does_not_change_the_config():
    assert make_config("stargate", "base", {"pose": None}) == make_config("stargate", "base", {})


NAMES = st.text("abc_.-01", min_size=1, max_size=5).map("k{}".format)
LEAVES = st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none() | NAMES
TREES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner), max_leaves=8
)


@given_seeded(50, values=st.dictionaries(NAMES, TREES, max_size=3))
def test_pyyaml_output_round_trips(tmp_path, values):
    (tmp_path / "file").write_text(yaml.safe_dump(values))
    assert read_settings_file(tmp_path / "file") == values


@pytest.mark.parametrize(
    ("read_file", "content"),
    [
        (read_settings_file, b"a: &x {b: [1, 2.5]}\nc: *x\nd: !!int 3\n"),
        (read_split, b'id,type\n"a",train\nb,val\n'),
        (lambda path: read_labels(path, emotions=True), b"calm,0,1.5,1.5,0\nglad,1.5,3,1.5,1\n"),
    ],
)
@given_seeded(100, edits=BYTE_EDITS)
def test_mutated_file_is_parsed_or_rejected_with_its_path(tmp_path, read_file, content, edits):
    (tmp_path / "file").write_bytes(apply_edits(content, edits))
    try:
        assert isinstance(read_file(tmp_path / "file"), dict | list)
    except InputError as error:
        assert str(error).startswith(str(tmp_path / "file"))
