import shutil

import pytest
import s3fs

import gestures
from gestures import Audio
from gestures.inference.bundle import create_bundle
from tests.harness import BUCKET, S3Server
from tests.inference.support import compute_max_distance
from tests.support import GENERATORS, build_generator, get_synthetic_take, save_generator

SPEECH = Audio(get_synthetic_take().audio, 16000)


@pytest.mark.parametrize("name", GENERATORS)
def test_bundle_is_self_contained_and_relocatable(tmp_path, encoders, name):
    shutil.copytree(encoders[name], tmp_path / "encoder")
    save_generator(
        tmp_path / "model", name, build_generator(name, encoder=str(tmp_path / "encoder"))
    )
    expected = gestures.load(tmp_path / "model", fast=False).generate(
        SPEECH, get_synthetic_take().words
    )
    create_bundle(tmp_path / "model", tmp_path / "bundled")
    shutil.rmtree(tmp_path / "encoder")
    shutil.rmtree(tmp_path / "model")
    (tmp_path / "bundled").rename(tmp_path / "moved")
    actual = gestures.load(tmp_path / "moved", fast=False).generate(
        SPEECH, get_synthetic_take().words
    )
    assert compute_max_distance(actual, expected) < 1e-5


def test_bundle_on_s3_includes_its_text_encoder(tmp_path, encoders, monkeypatch):
    s3, encoder_directory = S3Server(), shutil.copytree(encoders["stargate"], tmp_path / "encoder")
    for name, value in (s3.environment | {"GESTURES_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    save_generator(
        tmp_path / "model", "stargate", build_generator("stargate", encoder=str(encoder_directory))
    )
    expected = gestures.load(tmp_path / "model").generate(SPEECH, get_synthetic_take().words)
    try:
        create_bundle(tmp_path / "model", f"{BUCKET}/bundled")
        shutil.rmtree(encoder_directory)
        actual = gestures.load(f"{BUCKET}/bundled").generate(SPEECH, get_synthetic_take().words)
    finally:
        s3.close()
        s3fs.S3FileSystem.clear_instance_cache()
    assert compute_max_distance(actual, expected) < 1e-5
