"""The schema and parser of a sweep's YAML file."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from gestures.common import storage
from gestures.common.errors import add_error_context
from gestures.common.settings import Settings, flatten_mapping, read_settings_file
from gestures.models.config import GeneratorConfig
from gestures.models.registry import make_config, merge_overrides

ConfigValues = dict[str, Any]  # Settings by dotted key.


class Dimension(Settings):
    """One search space dimension: a list of choices, or an inclusive range."""

    choices: tuple[Any, ...] = ()
    uniform: tuple[float, float] | None = None
    log_uniform: tuple[float, float] | None = None
    integer: tuple[int, int] | None = None

    @model_validator(mode="after")
    def _check_distribution(self) -> Self:
        if sum(bool(value) for _, value in self) != 1:
            raise ValueError(
                "must be a list, or one of uniform, log_uniform, integer with [low, high]"
            )
        if (
            not self.choices
            and not (0 if self.log_uniform else -1e308)
            < self.example_values[0]
            < self.example_values[1]
        ):
            raise ValueError("a range must go from low to high, and above zero for log_uniform")
        if len(set(map(json.dumps, self.choices))) < len(self.choices):
            raise ValueError(
                f"{list(self.choices)} repeats a value; write decimals with a point, as in 0.5"
            )
        return self

    @property
    def example_values(self) -> tuple[Any, ...]:
        return self.choices or self.uniform or self.log_uniform or self.integer or ()

    def to_search_value(self, value: Any) -> Any:
        """Encode a choice as JSON, because the search libraries mishandle lists and None."""
        return json.dumps(value) if self.choices else value

    def from_search_value(self, value: Any) -> Any:
        return json.loads(value) if self.choices else value


def _parse_search_space(space: Any, prefix: str = "") -> Any:
    """Flatten `space` to one dimension per dotted key. Keys may be dotted or nested."""
    if not isinstance(space, dict):
        return space
    dimensions: ConfigValues = {}
    for key, value in space.items():
        if isinstance(value, dict) and not value.keys() & Dimension.model_fields.keys():
            dimensions |= _parse_search_space(value, f"{prefix}{key}.")
        else:
            dimensions[f"{prefix}{key}"] = {"choices": value} if isinstance(value, list) else value
    return dimensions


class EarlyStopping(Settings):
    """ASHA settings. The last stage is scored `rungs` times, at equal intervals."""

    rungs: PositiveInt = 4  # With 1, no trial is stopped.
    grace: PositiveInt = 1  # The first rung at which a trial may be stopped.
    reduction: Annotated[int, Field(ge=2)] = (
        2  # One in `reduction` trials continues past each rung.
    )


class SweepFile(Settings):
    generator: str
    preset: str = "base"
    settings: Annotated[
        ConfigValues,
        BeforeValidator(
            lambda decode_values: (
                flatten_mapping(decode_values) if isinstance(decode_values, dict) else decode_values
            )
        ),
    ] = {}
    space: Annotated[
        dict[str, Dimension], BeforeValidator(_parse_search_space), Field(min_length=1)
    ]
    search: Literal["optuna", "grid"] = "optuna"
    trials: PositiveInt = 20  # Optuna only. A grid runs one trial per combination.
    seed: int = 0
    early_stopping: EarlyStopping = EarlyStopping()
    extractor_steps: PositiveInt = 2000

    @model_validator(mode="after")
    def _check_space(self) -> Self:
        for key, dimension in self.space.items():
            if self.search == "grid" and not dimension.choices:
                raise ValueError(f"space.{key}: a grid needs a list of values")
            if key.split(".")[0] == "data":
                raise ValueError(f"space.{key}: trials on different data cannot be ranked together")
        return self

    @property
    def example_values(self) -> ConfigValues:
        return {key: dimension.example_values[0] for key, dimension in self.space.items()}

    def build_config(
        self, values: ConfigValues, preset: GeneratorConfig | None = None
    ) -> GeneratorConfig:
        return make_config(
            self.generator, preset or self.preset, merge_overrides(self.settings, values)
        )

    def decode_values(self, trial_config: ConfigValues) -> ConfigValues:
        return {
            key: dimension.from_search_value(trial_config[key])
            for key, dimension in self.space.items()
        }


def read_sweep(location: storage.Location, changes: ConfigValues | None = None) -> SweepFile:
    """Read a sweep, apply `changes` to its settings, and validate every choice and range bound."""
    file_values = read_settings_file(location)
    with add_error_context(location):
        sweep = SweepFile.parse(file_values)
        sweep = sweep.model_copy(
            update={"settings": merge_overrides(sweep.settings, changes or {})}
        )
        baseline = sweep.example_values

        def validate_value(key: str, value: Any, overrides: ConfigValues) -> Any:
            # YAML 1.2 reads yes, no, on and off as strings. For a boolean setting, store the
            # boolean, so that the spelling does not affect the identity in sweep.json.
            validated = sweep.build_config(overrides).to_flat_dict().get(key)
            return validated if isinstance(value, str) and isinstance(validated, bool) else value

        space = {}
        for key, dimension in sweep.space.items():
            values = [
                validate_value(key, value, baseline | {key: value})
                for value in dimension.example_values
            ]
            space[key] = Dimension.parse({"choices": values}) if dimension.choices else dimension
        settings = {
            key: validate_value(key, value, baseline) for key, value in sweep.settings.items()
        }
    return sweep.model_copy(update={"space": space, "settings": settings})
