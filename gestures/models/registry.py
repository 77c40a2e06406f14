"""Looks up generators by name. Plug-ins register through the `gestures.generators` entry point."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from gestures.common.errors import InputError
from gestures.common.settings import flatten_mapping

if TYPE_CHECKING:
    from gestures.models.config import GeneratorConfig
    from gestures.models.generator import Generator

GENERATORS = {
    "semgest": "gestures.models.semgest.generator:SemGest",
    "stargate": "gestures.models.stargate.generator:Stargate",
}
_ENTRY_POINT_GROUP = "gestures.generators"


def get_generator_class(name: str) -> type[Generator]:
    import_paths = (
        GENERATORS
        if name in GENERATORS
        else GENERATORS | {e.name: e.value for e in entry_points(group=_ENTRY_POINT_GROUP)}
    )
    if name not in import_paths:
        raise InputError(
            f"there is no generator named {name}; choose from {', '.join(import_paths)}"
        )
    return EntryPoint(name, import_paths[name], _ENTRY_POINT_GROUP).load()


def make_config(
    name: str, preset: str | GeneratorConfig = "base", overrides: Mapping[str, Any] | None = None
) -> GeneratorConfig:
    """Apply `overrides` to `preset`, which is the name of a preset or a config instance."""
    presets = get_generator_class(name).presets
    if isinstance(preset, str) and preset not in presets:
        raise InputError(f"{name} has no preset named {preset}; choose from {', '.join(presets)}")
    base_config = presets[preset] if isinstance(preset, str) else preset
    return base_config.override(merge_overrides(overrides or {}))


def merge_overrides(*overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `overrides` into one flat dict in which later values replace earlier ones.

    Setting a training length also clears the length keys that would take precedence over it.
    """
    length_keys = ["training.minutes", "training.steps", "training.epochs"]
    merged: dict[str, Any] = {}
    for layer in map(flatten_mapping, overrides):
        set_indices = [index for index, key in enumerate(length_keys) if layer.get(key) is not None]
        merged |= dict.fromkeys(length_keys[: min(set_indices, default=0)]) | layer
    return merged
