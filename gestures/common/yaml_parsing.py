"""YAML 1.2 parsing with size limits. Scalars that may be names keep their source text."""

import re
from typing import Any

from ruamel.yaml import YAML, ScalarNode, YAMLError, events
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError

from gestures.common.errors import InputError

MAX_BYTES = 1 << 18

_MAX_VALUES = 50_000
_MAX_DEPTH = 30
# Reverts the typographic substitutions of word processors.
_ASCII_EQUIVALENTS = str.maketrans("\xa0\N{MINUS SIGN}“”", ' -""')
# Decimal forms only. ruamel.yaml would also read the names 2_1 and 0x1F as 21 and 31.
_INTEGER = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:_\d{3})+)")
_FLOAT = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|\.inf)")


class _SourceText:
    """Mixin for a number whose `str()` is its source text, so that 007 can also be a name."""

    def __init__(self, text: str):
        self.text = text

    def __str__(self) -> str:
        return self.text


class _SourceInt(_SourceText, int): ...


class _SourceFloat(_SourceText, float): ...


class _Constructor(SafeConstructor):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        # The base class skips its own duplicate check in a mapping that has a merge key.
        keys = set()
        for key, _ in node.value:
            if isinstance(key, ScalarNode):
                if key.value in keys:
                    raise InputError(f"line {key.start_mark.line + 1} sets {key.value} again")
                keys.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_value(self, node: ScalarNode) -> object:
        """Convert decimal numbers, `true` and `false`. Dates and other scalars stay strings."""
        text = self.construct_scalar(node)
        if _INTEGER.fullmatch(text):
            return _SourceInt(text)
        if _FLOAT.fullmatch(text):
            return _SourceFloat(text.replace(".inf", "inf"))
        return {"true": True, "false": False}.get(text.lower(), text)


class _StringConstructor(_Constructor): ...


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_value)
for _tag in ("bool", "int", "float", "null"):
    _StringConstructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_scalar)


def parse_yaml(text: str, as_text: bool = False) -> Any:
    """Parse YAML or JSON. `str()` of a number returns its source text, such as "007".

    With `as_text`, every scalar is a string, including numbers, booleans and `null`.
    """
    mixes_indents = re.search(r"^\t", text, re.M) and re.search(r"^ +[^\s#]", text, re.M)
    hint = "; some lines are indented with tabs and some with spaces" if mixes_indents else ""
    text = text.translate(_ASCII_EQUIVALENTS).expandtabs()
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _StringConstructor if as_text else _Constructor
    try:
        _check_limits(text)
        return yaml.load(text)
    except InputError:
        raise
    except MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"is not valid YAML: {line}{str(error.problem)[:150]}{hint}") from None
    except (YAMLError, ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        raise InputError(f"is not valid YAML: {' '.join(str(error).split())[:200]}") from None


def _check_limits(text: str) -> None:
    """Count values with aliases expanded, because nested aliases grow exponentially."""
    value_count = 0
    anchor_sizes: dict[str | None, int] = {}
    stack: list[tuple[str | None, int]] = []
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            stack.append((event.anchor, value_count))
            anchor_sizes[event.anchor] = _MAX_VALUES  # A recursive alias exceeds the limit.
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start_count = stack.pop()
            anchor_sizes[anchor] = value_count - start_count
        value_count += (
            anchor_sizes.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        )
        if value_count > _MAX_VALUES or len(stack) > _MAX_DEPTH:
            raise InputError(
                f"contains over {_MAX_VALUES:,} values, or nests over {_MAX_DEPTH} deep"
            )
