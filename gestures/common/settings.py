"""Typed, immutable settings, with overrides from YAML files and `KEY=VALUE` arguments."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context
from gestures.common.text_files import decode_plain_text, read_bytes_with_limit


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Any) -> Self:
        """Validate `values`. The `InputError` lists each validation error under its dotted key."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            messages = []
            for details in error.errors():
                key = ".".join(map(str, details["loc"]))
                cause = (
                    "unknown key"
                    if details["type"] == "extra_forbidden"
                    else details["msg"].removeprefix("Value error, ")
                )
                messages.append(f"{key}: {cause}" if key else cause)
            raise InputError("; ".join(messages)) from None

    def to_flat_dict(self) -> dict[str, Any]:
        return flatten_mapping(self.model_dump(mode="json"))

    def override(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy with `changes` applied. Keys may be nested, dotted or both."""
        values = self.to_flat_dict()
        for key, value in flatten_mapping(changes).items():
            if key not in values:
                child_keys = [name for name in values if name.startswith(f"{key}.")]
                if child_keys and value is None:
                    continue  # A YAML section whose lines are all commented out.
                suggestions = child_keys[:1] or difflib.get_close_matches(key, values, n=1)
                hint = f"; did you mean {suggestions[0]}?" if suggestions else ""
                raise InputError(f"unknown setting {key}{hint}")
            values[key] = value
        nested_values: dict[str, Any] = {}
        for key, value in values.items():
            *parents, leaf = key.split(".")
            section = nested_values
            for parent in parents:
                section = section.setdefault(parent, {})
            section[leaf] = value
        return self.parse(nested_values)


def flatten_mapping(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert nested mappings to one mapping with dotted keys."""
    return dict(_iterate_leaves(values))


def _iterate_leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _iterate_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def read_settings_file(location: storage.Location) -> dict[str, Any]:
    """Read a YAML or JSON mapping."""
    from gestures.common.yaml_parsing import MAX_BYTES, parse_yaml  # Generation does not need YAML.

    data = read_bytes_with_limit(location, MAX_BYTES)
    with add_error_context(location):
        values = parse_yaml(decode_plain_text(data))
        values = {} if values is None else values
        if not isinstance(values, dict):
            raise InputError("must contain `key: value` lines")
        for key, count in Counter(key for key, _ in _iterate_leaves(values)).items():
            if count > 1:
                raise InputError(f"sets {key} both as a dotted key and in a section; remove one")
    return values


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` arguments. Each value is YAML, so a list is written `[1, 2]`."""
    from gestures.common.yaml_parsing import parse_yaml

    values = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        with add_error_context(assignment):
            if not separator:
                raise InputError("must have the form KEY=VALUE")
            values[key.strip()] = parse_yaml(value)
    return values
