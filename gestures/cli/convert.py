"""`gestures convert`, and the output options that it shares with `generate`."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gestures.cli.console import print_message
from gestures.cli.train import DeviceFlag
from gestures.common.errors import InputError, add_error_context

if TYPE_CHECKING:
    from gestures.motion.retargeting.rig import Rig

FORMATS_HELP = ".bvh, .glb, .vrma, .npz, .html or .mp4"

Target = Annotated[
    str | None, Option(metavar="RIG", help="Your own character or skeleton: GLB, VRM or BVH.")
]
BoneMap = Annotated[
    str | None, Option(metavar="FILE", help="`bone: joint` lines, for a rig with unusual names.")
]
TranscriptFormat = Annotated[
    str | None,
    Option(metavar="NAME", help="A format, a time unit or both, as in csv:ms. Default: detected."),
]


def print_warning(text: str) -> None:
    print_message(f"warning: {text}", error=True)


def get_output_format(output: str, *inputs: str | None) -> str:
    """Return the format that the extension of `output` selects. It must not be one of `inputs`."""
    from gestures.motion.formats.files import infer_motion_format
    from gestures.pipeline.output import FORMATS

    format = infer_motion_format(output, FORMATS)
    check_no_overwrite([output], inputs)
    return format


def check_no_overwrite(outputs: Iterable[str], inputs: Iterable[str | None]) -> None:
    """Raise `InputError` if an output is an input, also through a link or another letter case."""
    from gestures.common import storage

    def get_file_identity(location: str) -> object:
        path = storage.resolve_path(location)
        if storage.is_remote(path) or not storage.exists(path):
            return str(path)
        status = os.stat(str(path))
        return status.st_dev, status.st_ino

    input_identities = set(map(get_file_identity, filter(None, inputs)))
    if conflict := next(
        (output for output in outputs if get_file_identity(output) in input_identities), None
    ):
        raise InputError(f"{conflict}: is also an input, which would be lost; choose another name")


def read_target(target: str | None, bone_map: str | None, format: str) -> Rig | None:
    if target is None:
        if bone_map:
            raise InputError("--bone-map describes a rig, so it needs --target")
        return None
    from gestures.motion.retargeting.rig import read_rig
    from gestures.pipeline.output import check_format

    rig = read_rig(target, bone_map)
    check_format(format, rig)
    if missing := rig.missing_parts:
        print_warning(f"{target}: no joint was recognised for the {', '.join(missing)}")
    return rig


def convert(
    motion: Annotated[str, Argument(help="A .bvh, .glb, .vrma or SMPL-X .npz file.")],
    output: Annotated[str, Option("--output", "-o", metavar="FILE", help=f"{FORMATS_HELP}.")],
    fps: Annotated[float | None, Option(help="Frame rate. Default: the motion's own.")] = None,
    target: Target = None,
    bone_map: BoneMap = None,
    audio: Annotated[
        str | None, Option(metavar="FILE", help="The audio of an .html or .mp4 file.")
    ] = None,
    transcript: Annotated[
        str | None, Option(metavar="FILE", help="Its words, to report_progress as captions.")
    ] = None,
    transcript_format: TranscriptFormat = None,
    device: DeviceFlag = "auto",
) -> None:
    """Change motion's format, rate or skeleton, or preview it."""
    from gestures.viewer import formats as previews

    format = get_output_format(output, motion, target, bone_map, audio, transcript)
    if transcript and not audio:
        raise InputError("--transcript needs --audio, which its times are checked against")
    if audio and format not in previews.FORMATS:
        raise InputError(f"{output}: cannot hold audio; --audio is for .html and .mp4")
    rig = read_target(target, bone_map, format)

    from gestures.motion.clip import check_fps
    from gestures.motion.formats.files import read_motion
    from gestures.pipeline.output import (
        check_output_size,
        describe_output,
        get_default_fps,
        write_motion,
    )

    if fps is not None:
        with add_error_context("--fps"):
            check_fps(fps)
    clip, decoded_audio, words = read_motion(motion), None, []
    fps = get_default_fps(format, clip.fps) if fps is None else fps
    with add_error_context(f"{motion} at {fps:g} fps"):
        check_output_size(clip.seconds, fps, clip.skeleton, format, rig)
        clip = clip.resample(fps)
    if audio:
        from gestures.common.devices import resolve_device
        from gestures.speech.audio.waveform import read_audio
        from gestures.speech.words import load_words

        decoded_audio = read_audio(audio)
        words = load_words(
            decoded_audio,
            transcript,
            transcript_format=transcript_format,
            allow_any_language=True,
            device=str(resolve_device(device if transcript else "cpu")),
        )
        if abs(decoded_audio.seconds - clip.seconds) > 0.25 * clip.seconds + 0.5:
            durations = (
                f"lasts {float(decoded_audio.seconds):.1f} s, and the motion {clip.seconds:.1f} s"
            )
            print_warning(f"{audio}: {durations}")
    write_motion(clip, output, rig, audio=decoded_audio, words=words, fps=fps)
    print_message(describe_output(output, clip))
