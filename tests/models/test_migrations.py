"""A later release is simulated by a subclass with a new setting and a changed default."""

import json
from importlib import resources

import pytest

from gestures import InputError
from gestures.common import storage
from gestures.common.settings import flatten_mapping
from gestures.corpus.dataset import open_dataset
from gestures.jobs.train.run import TrainingRun
from gestures.models import migrations
from gestures.models.registry import get_generator_class
from gestures.models.serialization import load_generator
from gestures.models.stargate.config import StargateConfig
from gestures.ray_utils.resources import Placement
from gestures.training import run_record
from tests.support import GENERATORS

Stargate = get_generator_class("stargate")


class LaterConfig(StargateConfig):
    added_settings = StargateConfig.added_settings | {"guidance": 1.0}
    guidance: float = 2.0


class LaterStargate(Stargate):
    presets = {
        name: LaterConfig.parse(config.model_dump()).override({"training.learning_rate": 0.5})
        for name, config in Stargate.presets.items()
    }


@pytest.mark.parametrize("name", GENERATORS)
def test_every_setting_added_since_the_first_release_declares_its_earlier_value(name):
    released = json.loads((resources.files("gestures.models") / "presets-0.1.json").read_bytes())
    config = get_generator_class(name).presets["base"]
    added_keys = config.to_flat_dict().keys() - flatten_mapping(released[name]["base"]).keys()
    assert added_keys == config.added_settings.keys()


def test_a_stored_model_ignores_the_default_of_a_new_setting(model_directories):
    generator, _ = load_generator(model_directories["stargate"], LaterStargate)
    assert generator.config.guidance == 1
    original, _ = load_generator(model_directories["stargate"])
    assert migrations.get_fingerprint_settings(generator.config) == original.config.to_flat_dict()


@pytest.mark.parametrize("records_presets", [True, False])
def test_a_run_resumes_with_its_original_defaults_and_still_refuses_changes(
    tmp_path, records_presets, request
):
    dataset = open_dataset(request.config.rootpath / "tests/stored/version-1/data")
    directory = storage.resolve_path(tmp_path)

    def open_run(model_class, preset="tiny", **changes):
        config = model_class.presets[preset].override({"audio_only": True} | changes)
        return TrainingRun(
            "stargate", config, dataset, directory, Placement(), model_class=model_class
        )

    original = open_run(Stargate, chunk_frames=10)
    fields = {"presets": migrations.dump_presets(Stargate)} if records_presets else {}
    run_record.create_record(
        directory / run_record.RUN_RECORD_FILE, original.identity, device="cpu", **fields
    )

    resumed_settings = open_run(LaterStargate, chunk_frames=10).generator.config.to_flat_dict()
    assert resumed_settings == original.generator.config.to_flat_dict() | {"guidance": 1}
    for changes, difference in [
        ({}, "chunk_frames was 10 and is now 15"),
        ({"chunk_frames": 10, "guidance": 3}, "guidance was 1.0 and is now 3.0"),
        ({"chunk_frames": 10, "preset": "base"}, "holds a different run"),
    ]:
        with pytest.raises(InputError, match=difference):
            open_run(LaterStargate, **changes)
