"""Blender script: imports files with the documented settings and prints measurements as JSON."""

import builtins
import json
import sys

import bpy
import numpy

# The importers of Debian 12's Blender use APIs that its Python and NumPy have removed.
numpy.bool = bool
builtin_open = builtins.open
builtins.open = lambda path, mode="r", *args, **kwargs: builtin_open(
    path, mode.replace("U", ""), *args, **kwargs
)


def import_and_measure(path):
    bpy.ops.wm.read_factory_settings(use_empty=True)
    scene = bpy.context.scene
    if path.endswith(".bvh"):
        bpy.ops.import_anim.bvh(
            filepath=path, global_scale=0.01, update_scene_fps=True, update_scene_duration=True
        )
    else:
        scene.render.fps = 30
        bpy.ops.import_scene.gltf(filepath=path)
    [armature] = [scene_object for scene_object in scene.objects if scene_object.type == "ARMATURE"]
    first_frame, last_frame = armature.animation_data.action.frame_range
    scene.frame_set(round(last_frame))
    return {
        "frames": last_frame - first_frame + 1,
        "fps": scene.render.fps / scene.render.fps_base,
        "positions": {
            bone.name: list(armature.matrix_world @ bone.head) for bone in armature.pose.bones
        },
        "skinned": any(scene_object.find_armature() for scene_object in scene.objects),
    }


if __name__ == "__main__":
    print(
        "RESULT",
        json.dumps([import_and_measure(path) for path in sys.argv[sys.argv.index("--") + 1 :]]),
    )
