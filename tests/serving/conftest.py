import pytest

import gestures
from gestures.corpus import synthetic
from tests.serving.support import LocalServer
from tests.support import get_synthetic_take


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    stem = tmp_path_factory.mktemp("speech") / "talk"
    synthetic.write_speech(stem, get_synthetic_take().audio, get_synthetic_take().words)
    return {"audio": stem.with_suffix(".wav"), "transcript": stem.with_suffix(".TextGrid")}


@pytest.fixture(scope="session")
def files(speech):
    return {field: path.read_bytes() for field, path in speech.items()}


@pytest.fixture(scope="session")
def models(model_directories):
    return {
        name: gestures.load(directory, fast=False) for name, directory in model_directories.items()
    }


@pytest.fixture(scope="module")
def server(models):
    with LocalServer(models) as local_server:
        yield local_server
