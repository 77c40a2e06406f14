"""GLB reader and writer. Output animates the built-in mesh or the user's character."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gestures.common.errors import InputError
from gestures.motion import kinematics, rotations
from gestures.motion.clip import Motion
from gestures.motion.formats.gltf.animation import add_animation, read_animation, to_rotation_tracks
from gestures.motion.formats.gltf.armature import Armature, Node
from gestures.motion.formats.gltf.container import ARRAY_BUFFER, ELEMENT_ARRAY_BUFFER, Glb
from gestures.motion.mesh import build_skinned_mesh, compute_rest_positions
from gestures.motion.retargeting.humanoid import rebase_to_t_pose
from gestures.motion.retargeting.t_pose import TPose


@dataclass(frozen=True, eq=False)
class Character:
    """A user's glTF file, and the subset of its armature that is animated."""

    glb: Glb
    armature: Armature


def decode(data: bytes, notify: Callable[[str], None]) -> Motion:
    glb = Glb.decode(data)
    motion = read_animation(glb)
    if (animation_count := len(glb.document["animations"])) > 1:
        notify(f"the file contains {animation_count} animations; only the first was read")
    return motion


def build_animated_skeleton(motion: Motion) -> Glb:
    """Return an animated GLB without a mesh, in which node *n* is joint *n* of `motion`."""
    glb, skeleton = Glb(), motion.skeleton
    for joint, children in zip(skeleton.joints, skeleton.children, strict=True):
        child_fields = {"children": children} if children else {}
        glb.add_object("nodes", {"name": joint.name, "translation": joint.offset} | child_fields)
    glb.document["scene"] = glb.add_object("scenes", {"nodes": [0]})
    translation_tracks = dict(
        zip(skeleton.translating_joints, motion.translations.unbind(1), strict=True)
    )
    add_animation(
        glb, dict(enumerate(to_rotation_tracks(motion.rotations))), translation_tracks, motion.fps
    )
    return glb


def encode(motion: Motion) -> bytes:
    """Encode `motion` with the built-in mesh. A humanoid's bind pose is a T-pose on the floor."""
    with contextlib.suppress(InputError):  # The skeleton is not humanoid.
        motion = rebase_to_t_pose(motion)
    glb, skeleton = build_animated_skeleton(motion), motion.skeleton
    mesh = build_skinned_mesh(skeleton)
    attributes = {
        "POSITION": mesh.vertices,
        "NORMAL": mesh.normals,
        "COLOR_0": mesh.colors**2.2,  # glTF vertex colors are linear.
        "JOINTS_0": mesh.joints,
        "WEIGHTS_0": mesh.weights,
    }
    primitive = {
        "attributes": {
            name: glb.add_array(values, ARRAY_BUFFER, with_bounds=name == "POSITION")
            for name, values in attributes.items()
        },
        "indices": glb.add_array(mesh.faces.reshape(-1, 1), ELEMENT_ARRAY_BUFFER),
        "material": glb.add_object(
            "materials",
            {
                "name": "figure",
                "pbrMetallicRoughness": {"metallicFactor": 0, "roughnessFactor": 0.8},
            },
        ),
    }
    inverse_bind_matrices = np.tile(np.eye(4, dtype=np.float32).ravel(), (len(skeleton.joints), 1))
    inverse_bind_matrices[:, 12:15] = -compute_rest_positions(skeleton)
    skin = {
        "joints": list(range(len(inverse_bind_matrices))),
        "inverseBindMatrices": glb.add_array(inverse_bind_matrices),
    }
    node = {
        "name": "figure",
        "mesh": glb.add_object("meshes", {"name": "figure", "primitives": [primitive]}),
        "skin": glb.add_object("skins", skin | {"name": "skeleton", "skeleton": 0}),
    }
    glb.document["scenes"][0]["nodes"].append(glb.add_object("nodes", node))
    return glb.encode()


def encode_with_character(character: Character, pose: TPose, motion: Motion) -> bytes:
    """Return the character's file with an animation added. `motion` uses `pose.skeleton`."""
    armature, joints = character.armature, list(pose.bones.values())
    glb = Glb(copy.deepcopy(character.glb.document), list(character.glb.binary_parts))
    parent_inverse, node_inverse = (
        rotations.invert(armature.parent_rotations),
        rotations.invert(armature.node_rotations),
    )
    local_rotations = kinematics.change_basis(
        motion.rotations[:, joints], parent_inverse[joints], node_inverse[joints]
    )
    nodes = [armature.nodes[joint] for joint in joints]
    hips = pose.bones["hips"]
    hip_translations = motion.translations[:, motion.skeleton.translating_joints.index(hips)]
    translation_tracks = {
        armature.nodes[hips]: rotations.rotate(parent_inverse[hips], hip_translations)
        / armature.parent_scales[hips]
    }
    add_animation(
        glb,
        dict(zip(nodes, to_rotation_tracks(local_rotations), strict=True)),
        translation_tracks,
        motion.fps,
    )
    for node in (glb.document["nodes"][index] for index in nodes):
        if node.get("matrix") is not None:  # glTF forbids `matrix` on an animated node.
            decomposed = Node.parse(node).decompose_matrix()
            node.update(
                translation=decomposed.translation,
                rotation=decomposed.rotation,
                scale=decomposed.scale,
            )
            del node["matrix"]
    return glb.encode()
