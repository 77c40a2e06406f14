"""Converts glTF nodes to a `Skeleton` whose zero pose is the file's default pose."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from gestures.common.errors import InputError
from gestures.motion import kinematics, rotations
from gestures.motion.formats.bvh_hierarchy import MAX_DEPTH, MAX_JOINTS
from gestures.motion.formats.gltf.container import Glb, GltfObject, get_item
from gestures.motion.retargeting.bones import BONE_PARENTS, BoneMap
from gestures.motion.skeleton import Joint, Skeleton, Vector

VIRTUAL_ROOT = -1  # Node index of the joint that is inserted as the parent of several roots.
# Maximum ratio between a node's axis scales. At this ratio, a limb's direction error is under 3°.
_MAX_SCALE_RATIO = 1.1
# VRM 0.x thumb bone names are shifted by one joint relative to VRM 1.0.
_VRM0_THUMB_NAMES = {"ThumbProximal": "ThumbMetacarpal", "ThumbIntermediate": "ThumbProximal"}


class Node(GltfObject):
    name: str | None = None
    children: list[NonNegativeInt] = Field(default=[], fail_fast=True)
    translation: Vector = (0, 0, 0)
    rotation: tuple[float, float, float, float] = (0, 0, 0, 1)
    scale: Vector = (1, 1, 1)
    matrix: list[float] | None = Field(default=None, min_length=16, max_length=16)

    def decompose_matrix(self) -> Node:
        if self.matrix is None:
            return self
        columns = torch.tensor(self.matrix, dtype=torch.float64).view(4, 4)[:, :3].clamp(-1e9, 1e9)
        scale = columns[:3].norm(dim=1) * columns[:3].det().sign()
        rotation = kinematics.from_matrix(
            (columns[:3] / scale[:, None]).nan_to_num(0, 0, 0).T[None]
        )[0]
        components = {"translation": columns[3], "rotation": rotation, "scale": scale}
        return self.model_copy(
            update={key: value.tolist() for key, value in components.items()} | {"matrix": None}
        )


class _Skin(GltfObject):
    joints: list[NonNegativeInt] = Field(fail_fast=True)


class _HumanBone(GltfObject):
    node: int = -1
    bone: str = ""


class _Humanoid(GltfObject):
    humanBones: dict[str, _HumanBone] | list[_HumanBone] = Field(default=[], max_length=200)


class _Vrm(GltfObject):
    humanoid: _Humanoid = _Humanoid()


class _Extensions(GltfObject):
    VRMC_vrm: _Vrm | None = None
    VRMC_vrm_animation: _Vrm | None = None
    VRM: _Vrm | None = None


class _Scene(GltfObject):
    nodes: list[Node] = Field(default=[], fail_fast=True)
    skins: list[_Skin] = Field(default=[], fail_fast=True)
    extensions: _Extensions = _Extensions()

    def get_human_bones(self) -> dict[str, int]:
        """Return the node index of each humanoid bone that a VRM file declares."""
        vrm = next((vrm for _, vrm in self.extensions if vrm), _Vrm())
        if isinstance(bones := vrm.humanoid.humanBones, list):
            parts = (bone.bone.partition("Thumb") for bone in bones)
            names = (
                side + _VRM0_THUMB_NAMES.get(thumb + segment, thumb + segment)
                for side, thumb, segment in parts
            )
            bones = dict(zip(names, bones, strict=True))
        return {
            name: bone.node
            for name, bone in bones.items()
            if name in BONE_PARENTS and bone.node >= 0
        }


@dataclass(frozen=True, eq=False)
class Armature:
    """A skeleton with world-aligned, unscaled joints, and the transforms of its glTF nodes."""

    skeleton: Skeleton
    nodes: list[int]  # Node index of each joint.
    node_rotations: Tensor  # (joints, 4) world rotation of the node in the rest pose
    parent_rotations: Tensor  # (joints, 4) world rotation of the parent node
    parent_scales: Tensor  # (joints, 3) world scale of the parent node
    vrm_bones: BoneMap  # The humanoid bones that a VRM file declares.

    def select_joints(self, joint_indices: list[int]) -> Self:
        """Keep only `joint_indices`, which must include the root."""
        return replace(
            self,
            skeleton=kinematics.prune_skeleton(self.skeleton, joint_indices),
            nodes=[self.nodes[joint] for joint in joint_indices],
            node_rotations=self.node_rotations[joint_indices],
            parent_rotations=self.parent_rotations[joint_indices],
            parent_scales=self.parent_scales[joint_indices],
        )

    def check_scales(self) -> None:
        """Reject negative and non-uniform parent scales, which distort a rotated child."""
        for joint, scale in zip(self.skeleton.joints, self.parent_scales.tolist(), strict=True):
            if min(scale) <= 0 or max(scale) > _MAX_SCALE_RATIO * min(scale):
                raise InputError(
                    f"{self.skeleton.names[joint.parent]} has a negative, zero or non-uniform "
                    "scale; apply its scale and export again"
                )


def read_armature(glb: Glb, required_nodes: Iterable[int] = ()) -> Armature:
    """Read skin joints, VRM bones, `required_nodes` and their ancestors; if none, all nodes."""
    scene = _Scene.parse(glb.document)
    vrm_bones = scene.get_human_bones()
    joints = {
        *vrm_bones.values(),
        *required_nodes,
        *(j for skin in scene.skins for j in skin.joints),
    }
    node_indices, parents = _sort_nodes(scene.nodes, joints or set(range(len(scene.nodes))))
    nodes = [
        Node(name="scene")
        if node_index == VIRTUAL_ROOT
        else scene.nodes[node_index].decompose_matrix()
        for node_index in node_indices
    ]

    local_rotations = torch.tensor([node.rotation for node in nodes], dtype=torch.float64)
    node_rotations = kinematics.compute_world_rotations(
        parents, local_rotations / local_rotations.norm(dim=1, keepdim=True)
    )
    parent_rotations = kinematics.gather_parent_values(parents, node_rotations)
    scales = torch.tensor([node.scale for node in nodes], dtype=torch.float64)
    parent_scales = torch.ones_like(scales)
    for joint, parent in enumerate(parents[1:], start=1):
        parent_scales[joint] = parent_scales[parent] * scales[parent]
    translations = torch.tensor([node.translation for node in nodes], dtype=torch.float64)
    offsets = rotations.rotate(parent_rotations, parent_scales * translations)
    if not (
        node_rotations.isfinite().all()
        and (offsets.abs() < 1e6).all()
        and (parent_scales < 1e9).all()
    ):
        raise InputError("is corrupt: a node's translation, rotation or scale is out of range")

    names = _deduplicate_names(
        [
            node.name or f"node{node_index}"
            for node, node_index in zip(nodes, node_indices, strict=True)
        ]
    )
    skeleton = Skeleton(
        joints=tuple(
            Joint(name=name, parent=parent, offset=offset)
            for name, parent, offset in zip(names, parents, offsets.tolist(), strict=True)
        )
    )
    bones = {bone: names[node_indices.index(node)] for bone, node in vrm_bones.items()}
    return Armature(
        skeleton,
        node_indices,
        node_rotations.float(),
        parent_rotations.float(),
        parent_scales.float(),
        bones,
    )


def _sort_nodes(nodes: list[Node], joints: set[int]) -> tuple[list[int], list[int]]:
    """Return `joints` and their ancestors, parents first, and their parent indices."""
    if not joints:
        raise InputError("contains no skeleton")
    parent_by_node: dict[int, int] = {}
    for index, node in enumerate(nodes):
        for child in node.children:
            if parent_by_node.setdefault(child, index) != index:
                raise InputError(f"is corrupt: node {child} has two parents")
    paths: dict[int, list[int]] = {}
    for joint in joints:
        get_item(nodes, joint, "node")
        path = [joint]
        while path[-1] in parent_by_node:
            path.append(parent_by_node[path[-1]])
            if len(path) > MAX_DEPTH:
                raise InputError(f"the node hierarchy has a cycle, or a depth of over {MAX_DEPTH}")
        paths |= {
            node: path[position:][::-1] for position, node in enumerate(path) if node not in paths
        }
        if len(paths) > MAX_JOINTS:
            raise InputError(f"has over {MAX_JOINTS} joints")
    node_indices = sorted(paths, key=paths.__getitem__)
    if sum(node not in parent_by_node for node in node_indices) > 1:
        node_indices.insert(0, VIRTUAL_ROOT)
    joint_by_node = {node: position for position, node in enumerate(node_indices)}
    return node_indices, [
        -1,
        *(joint_by_node[parent_by_node.get(node, VIRTUAL_ROOT)] for node in node_indices[1:]),
    ]


def _deduplicate_names(names: list[str]) -> list[str]:
    seen: dict[str, None] = {}
    for name in names:
        while name in seen:
            name += f".{len(seen)}"
        seen[name] = None
    return list(seen)
