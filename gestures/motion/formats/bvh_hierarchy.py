"""Parser and writer for the HIERARCHY section of a BVH file."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from gestures.common.errors import InputError
from gestures.common.text_files import parse_number
from gestures.motion.skeleton import Joint, Skeleton, Vector

MAX_JOINTS = 2000
MAX_DEPTH = 200
_MAX_OFFSET = 1e9
_MAX_LINES = 50 * MAX_JOINTS
_CHANNEL_PATTERN = re.compile(r"[XYZ](POSITION|ROTATION|SCALE)")
# Most files have one statement per line. Joint names may contain keywords, so they are not split.
_STATEMENT_PATTERN = re.compile(
    r"[{}]|(?:ROOT|JOINT)\b[^{}]*|[^\s{}]++(?:\s++(?!OFFSET|CHANNELS|JOINT|ROOT|END\s)[^\s{}]++)*+",
    re.I,
)


def parse_hierarchy(
    text: str, notify: Callable[[str], None]
) -> tuple[list[Joint], list[list[str]]]:
    """Return the joints, in file units, and each one's channel names in upper case."""
    joints: list[dict[str, Any]] = []
    channels: list[list[str]] = []
    open_blocks: list[int | None] = []  # Stack of joint indices; None is an End Site.
    pending_block: list[int | None] = []  # The block that the next brace opens.
    for line_number, line, (keyword, *tokens) in _iter_statements(text):
        keyword = keyword.upper()
        try:
            if keyword in ("ROOT", "JOINT"):
                if keyword == "ROOT" and joints:
                    raise InputError("contains more than one ROOT; export one skeleton per file")
                parent = open_blocks[-1] if joints else -1
                if pending_block or parent is None:
                    raise ValueError
                pending_block = [len(joints)]
                joints.append({"name": " ".join(tokens), "parent": parent})
                channels.append([])
            elif keyword in ("END", "ENDSITE") and open_blocks and not pending_block:
                pending_block = [None]
            elif keyword == "{":
                open_blocks.append(pending_block.pop())
            elif keyword == "}":
                open_blocks.pop()
            elif keyword == "OFFSET":
                offset = tuple(map(parse_number, tokens))
                if len(offset) != 3 or not all(abs(value) < _MAX_OFFSET for value in offset):
                    raise ValueError
                field, stack_index = ("tip", -2) if open_blocks[-1] is None else ("offset", -1)
                joints[open_blocks[stack_index] or 0][field] = offset
            elif keyword == "CHANNELS":
                names = [token.upper() for token in tokens[1:]]
                if (
                    not len(set(filter(_CHANNEL_PATTERN.fullmatch, names)))
                    == len(names)
                    == int(tokens[0])
                    or open_blocks[-1] != len(joints) - 1
                ):
                    raise ValueError
                channels[-1] = names
            elif keyword != "HIERARCHY":
                raise ValueError
        except InputError:
            raise
        except ValueError, IndexError:
            raise InputError(f"line {line_number} is not valid BVH: {line.strip()[:120]}") from None
        if len(joints) > MAX_JOINTS or len(open_blocks) > MAX_DEPTH:
            raise InputError(f"has over {MAX_JOINTS} joints, or chains of over {MAX_DEPTH}")
    if open_blocks or pending_block or not any(channels):
        raise InputError("the HIERARCHY section is incomplete")
    for joint, names in zip(joints, channels, strict=True):
        if "offset" not in joint:
            raise InputError(f"joint {joint['name'][:60]} has no OFFSET")
        rotation_axes = "".join(name[0] for name in names if name.endswith("ROTATION"))
        joint["order"] = "".join(dict.fromkeys(rotation_axes + "ZXY"))
        joint["translates"] = any(name.endswith("POSITION") for name in names)
    _make_names_unique(joints, notify)
    return [Joint.parse(joint) for joint in joints], channels


def _iter_statements(text: str) -> Iterator[tuple[int, str, list[str]]]:
    if text.count("\n") > _MAX_LINES:
        raise InputError(f"the HIERARCHY section has over {_MAX_LINES:,} lines")
    for line_number, line in enumerate(text.split("\n"), start=1):
        if not line.lstrip().startswith(("#", "//", ";")):
            for statement in _STATEMENT_PATTERN.finditer(line):
                yield line_number, line, statement[0].split()


def _make_names_unique(joints: list[dict[str, Any]], notify: Callable[[str], None]) -> None:
    """Rename empty and duplicate joint names in place, because joints are looked up by name."""
    original_names, used_names = {joint["name"] for joint in joints}, {""}
    renamed = []
    for index, joint in enumerate(joints):
        if joint["name"] in used_names:
            joint["name"] = f"{joint['name'] or 'joint'}_{index}"
            while joint["name"] in original_names | used_names:
                joint["name"] += "_"
            renamed.append(joint["name"])
        used_names.add(joint["name"])
    if renamed:
        notify(
            f"joints with empty or duplicate names were renamed to {', '.join(renamed[:4])[:200]}"
        )


def format_joint(skeleton: Skeleton, position_joints: Collection[int], index: int = 0) -> list[str]:
    """Return the lines of joint `index`. Joints in `position_joints` get position channels."""

    def format_offset(offset: Vector) -> str:
        return "OFFSET " + " ".join(f"{value / skeleton.file_unit:.6f}" for value in offset)

    joint = skeleton.joints[index]
    channels = [f"{axis}position" for axis in "XYZ"] if index in position_joints else []
    channels += [f"{axis}rotation" for axis in joint.order]
    block_lines = [format_offset(joint.offset), f"CHANNELS {len(channels)} {' '.join(channels)}"]
    for child in skeleton.children[index]:
        block_lines += format_joint(skeleton, position_joints, child)
    if joint.tip or not skeleton.children[index]:
        block_lines += ["End Site", "{", "\t" + format_offset(joint.tip or (0, 0, 0)), "}"]
    # A name from another format may contain a brace or a newline, which BVH cannot represent.
    name = " ".join(re.sub(r"[{}]", "_", joint.name).split())
    return [
        f"{'JOINT' if index else 'ROOT'} {name}",
        "{",
        *("\t" + line for line in block_lines),
        "}",
    ]
