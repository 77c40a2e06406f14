"""The user docs' Python examples run, and every name that a release documented still exists.

The tables below are frozen at commit 420cad2. Add to them, but never rename an entry.
"""

import annotationlib
import ast
import asyncio
import inspect
import json
import pkgutil
import re
import shutil
from pathlib import Path

import pytest
import typer

import gestures
from gestures.cli import app
from gestures.corpus import synthetic
from serve_apps.client import Frames, GestureStream
from tests.serving.support import LocalServer
from tests.stored.support import VERSION_1, read_json
from tests.support import get_synthetic_take

ROOT = Path(__file__).parents[1]

# Import path -> the parameters that callers may pass by keyword.
RELEASED_NAMES = {
    "gestures:Audio": "samples rate",
    "gestures:InputError": "",
    "gestures:Model.generate": "audio transcript speaker seed fps smooth intensity joints in_place "
    "start_pose transcribe transcript_format",
    "gestures:Model.stream": "rate seed encoding speaker start_pose intensity joints in_place "
    "smooth humanoid",
    "gestures:Motion.positions": "",
    "gestures:Word": "",
    "gestures:load": "fast",
    "gestures:read_motion": "",
    "gestures:read_rig": "bone_map",
    "gestures:write_motion": "target audio words",
    "gestures.evaluation.options:Options": "fgd_checkpoint",
    "gestures.evaluation.suite:Evaluation.run": "",
    "gestures.jobs.evaluate:evaluate": "",
    # Serve's config files and RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH.
    "gestures.serving.deployments:api": "",
    "gestures.serving.deployments:model": "",
    "gestures.serving.packets:middleware": "",
    # The plug-in contract. `tests/stored/test_stored.py` trains a plug-in that uses it.
    "gestures.models.config:GeneratorConfig": "pose training",
    "gestures.models.config:GeneratorConfig.timing": "",
    "gestures.models.config:GeneratorConfig.tracks": "",
    "gestures.models.config:Timing": "chunk history before after",
    "gestures.models.config:TrainingConfig": "steps batch_size learning_rate",
    "gestures.models.generator:Generator.advance": "",
    "gestures.models.generator:Generator.encode": "",
    "gestures.models.generator:Generator.noise_width": "",
    "gestures.models.generator:Generator.replayable": "",
    "gestures.models.generator:Generator.stages": "",
    "gestures.models.generator:Generator.step": "",
    "gestures.models.generator:Stage": "share ignores needs",
    "gestures.models.layers:overlapping": "",
    "gestures.models.registry": "",
    "gestures.speech.acoustics:Track": "kind rate channels",
    # The example client.
    "serve_apps.client:Frames": "first poses",
    "serve_apps.client:GestureStream.audio": "",
    "serve_apps.client:GestureStream.flush": "",
    "serve_apps.client:GestureStream.words": "",
}

RELEASED_EXPORTS = "Audio InputError Model Motion Word load read_motion read_rig write_motion"

RELEASED_FLAGS = {
    "bench": "--out --only --models --seconds --full",
    "bundle": "--out",
    "convert": "-o --fps --target --bone-map --audio --transcript --transcript-format",
    "demo": "--out --minutes",
    "download": "--speakers --repository",
    "evaluate": "--data --out --split --speakers --percentages --seed --official --fgd-checkpoint "
    "--smplx-model --lower-body --extractor-speakers --extractor-steps --resamples --device --wait",
    "gates": "--out --minutes --seed --rules --data",
    "generate": "-o --transcript --speaker --transcribe --transcript-format --seed --fps --smooth "
    "--no-smooth --intensity --joints --in-place --start-pose --target --bone-map --format "
    "--resume --workers --wait",
    "prepare": "--out --speakers --split --exclude --offset --transcribe --transcript-format "
    "--wait",
    "serve": "--host --port --no-auth --allow-origin --cpus --wait",
    "train": "--data --out --preset --config --set --workers --minutes --init --device --wait "
    "--wandb",
    "tune": "--data --out --set --workers --minutes --concurrent --device --wait --wandb",
}


def get_parameter_names(function):
    """Annotations are not evaluated, since some name types that are imported only for mypy."""
    return set(
        inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters
    )


def collect_examples():
    """One parameter for each distinct Python code block of today's pages and the released ones."""
    examples = {}
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), VERSION_1 / "examples.md"]:
        sources = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
        for index, source in enumerate(sources):
            examples.setdefault(source, f"{page.stem}-{index}")
    return [pytest.param(source, id=name) for source, name in examples.items()]


@pytest.fixture(scope="module")
def model():
    return gestures.load(VERSION_1 / "bundles/stargate")


@pytest.fixture(scope="module")
def motion(model):
    return model.generate(gestures.Audio(get_synthetic_take().audio[:16_000], 16_000))


@pytest.fixture(scope="module")
def server(model):
    with LocalServer({"live": model}) as local_server:
        yield local_server


@pytest.fixture(scope="module")
def example_files(tmp_path_factory, motion):
    """A directory with the files that the examples read."""
    root = tmp_path_factory.mktemp("example_files")
    for parent in ("demo", "runs"):
        shutil.copytree(VERSION_1 / "bundles", root / parent)
    for stem in ("demo/sentence", "talk"):
        synthetic.write_speech(root / stem, get_synthetic_take().audio, get_synthetic_take().words)
    (root / "talk.srt").write_text("1\n00:00:00,200 --> 00:00:00,600\nhello\n")

    manifest_path = shutil.copytree(VERSION_1 / "dataset", root / "data/beat2") / "manifest.json"
    manifest = read_json(manifest_path)
    manifest["takes"][-1]["split"] = "test"
    manifest_path.write_text(json.dumps(manifest))

    # The `bone_map` example needs a rig whose head joint is named Skull.
    rig_path = root / "me.bvh"
    gestures.write_motion(motion, rig_path)
    rig_path.write_text(rig_path.read_text().replace("JOINT head", "JOINT Skull"))
    gestures.write_motion(gestures.read_motion(rig_path), root / "me.glb")
    return root


@pytest.mark.parametrize("source", collect_examples())
def test_python_example_runs(source, request, example_files, model, motion, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "example"))
    if "127.0.0.1:8000" in source:
        address = f"127.0.0.1:{request.getfixturevalue('server').port}"
        source = source.replace("127.0.0.1:8000", address)
        assert set(re.findall(r"://([^/\"]+)", source)) == {address}
    else:
        assert "://" not in source, "an example may connect only to the test's server"

    samples = get_synthetic_take().audio[:48_000]
    pcm, play_calls = (samples * 32767).astype("<i2").tobytes(), []
    namespace = {  # The variables that the pages leave to the reader.
        "gestures": gestures,
        "GestureStream": GestureStream,
        "Frames": Frames,
        "RUN": "runs/stargate",
        "model": model,
        "motion": motion,
        "samples": samples,
        "pcm": pcm,
        "incoming": [(pcm, [("hello", 0.1, 0.5)]), (samples, [])],
        "play": lambda *arguments: play_calls.append(arguments),
    }
    code = compile(source, request.node.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if coroutine := eval(code, namespace):
        asyncio.run(asyncio.wait_for(coroutine, timeout=120))

    assert bool(play_calls) == ("play(" in source)
    for output_path in re.findall(r"write_motion\(\w+, \"([^\"]+)\"", source):
        assert Path(output_path).stat().st_size > 0


@pytest.mark.parametrize(("import_path", "parameters"), RELEASED_NAMES.items(), ids=RELEASED_NAMES)
def test_released_name_resolves_and_accepts_its_keywords(import_path, parameters):
    target = pkgutil.resolve_name(import_path)
    if parameters:
        assert set(parameters.split()) <= get_parameter_names(target)


def test_released_exports_remain_in_all():
    assert set(RELEASED_EXPORTS.split()) <= set(gestures.__all__)


def test_stream_feed_accepts_the_text_keyword(model):
    assert "text" in get_parameter_names(model.stream().feed)


@pytest.mark.parametrize(("command_name", "flags"), RELEASED_FLAGS.items(), ids=RELEASED_FLAGS)
def test_released_command_accepts_its_flags(command_name, flags):
    parameters = typer.main.get_command(app).commands[command_name].params
    actual = {flag for item in parameters for flag in (*item.opts, *item.secondary_opts)}
    assert set(flags.split()) <= actual


def test_import_paths_in_docs_and_deployment_files_resolve():
    patterns = ["docs/*.md", "serve_apps/*.yaml", "cluster/*"]
    text = "\n".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    import_paths = set(re.findall(r"(?:import_path: |IMPORT_PATH=)(gestures[\w.:]+)", text))
    assert len(import_paths) >= 3
    for import_path in import_paths:
        assert callable(pkgutil.resolve_name(import_path)), import_path


@pytest.mark.parametrize("name", ["load", "read_motion", "read_rig", "write_motion"])
def test_public_signatures_can_be_inspected_with_default_options(name):
    assert {"location", "source"} & inspect.signature(getattr(gestures, name)).parameters.keys()
