"""Keeps the meaning of a stored config when a later release adds a setting or changes a default.

- To add a setting, list it in the config's `added_settings`, with the value that reproduces the
  behavior without it. Stored configs then load with that value.
- A preset may change freely. A run or sweep records the presets that it started with, and resumes
  with those.
"""

import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

from gestures.common.settings import flatten_mapping
from gestures.models.config import GeneratorConfig
from gestures.models.generator import Generator


def parse_stored_config(model_class: type[Generator], values: dict[str, Any]) -> GeneratorConfig:
    """Parse a complete config that this release, or an earlier one, has written."""
    config, stored_values = type(model_class.presets["base"]).parse(values), flatten_mapping(values)
    return config.override(
        {key: value for key, value in config.added_settings.items() if key not in stored_values}
    )


def get_fingerprint_settings(config: GeneratorConfig) -> dict[str, Any]:
    """Return the flat settings, as the earliest release that could express them would have."""
    return {
        key: value
        for key, value in config.to_flat_dict().items()
        if (key, value) not in config.added_settings.items()
    }


def dump_presets(model_class: type[Generator]) -> dict[str, Any]:
    return {name: config.model_dump(mode="json") for name, config in model_class.presets.items()}


def load_stored_presets(
    name: str, model_class: type[Generator], record: dict[str, Any]
) -> dict[str, GeneratorConfig]:
    """Return the presets of generator `name` as they were when the run's `record` was written."""
    # A record without `presets` is from release 0.1.
    released = json.loads((resources.files(__package__) / "presets-0.1.json").read_bytes())
    presets = record.get("presets") or released.get(name) or dump_presets(model_class)
    return {key: parse_stored_config(model_class, values) for key, values in presets.items()}


def restore_stored_defaults(
    requested: GeneratorConfig,
    stored: GeneratorConfig,
    current_presets: Mapping[str, GeneratorConfig],
    stored_presets: dict[str, GeneratorConfig],
) -> GeneratorConfig:
    """Return `requested` without its differences from `stored` that a changed preset explains."""
    requested_values, stored_values = requested.to_flat_dict(), stored.to_flat_dict()
    candidates = [
        {
            key: value
            for key, value in stored_presets[name].to_flat_dict().items()
            if value == stored_values[key] != requested_values[key] == current_values[key]
        }
        for name in sorted(current_presets.keys() & stored_presets.keys())
        for current_values in [current_presets[name].to_flat_dict()]
    ]
    return requested.override(max(candidates, key=len, default={}))
