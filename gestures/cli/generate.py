"""`gestures generate`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gestures.cli import convert
from gestures.cli.console import print_message
from gestures.cli.train import DeviceFlag
from gestures.common.errors import InputError

if TYPE_CHECKING:
    from gestures.pipeline.batch import Task, TaskResult
    from gestures.pipeline.provenance import Provenance


def generate(
    run: Annotated[str, Argument(help="A finished run, or a model directory.")],
    audio: Annotated[str, Argument(help="A recording of speech, or a directory of them.")],
    output: Annotated[
        str,
        Option("--output", "-o", metavar="FILE", help=f"{convert.FORMATS_HELP}; or a directory."),
    ],
    transcript: Annotated[
        str | None, Option(metavar="FILE", help="The words, timed or not; or a directory of them.")
    ] = None,
    speaker: Annotated[
        str | None,
        Option(metavar="NAME", help="The speaker whose style is used. Default: the model's first."),
    ] = None,
    transcribe: Annotated[
        bool, Option("--transcribe", help="Without a transcript, transcribe with Whisper.")
    ] = False,
    transcript_format: convert.TranscriptFormat = None,
    seed: Annotated[int, Option(help="Chooses among SemGest's possible results.")] = 0,
    fps: Annotated[float | None, Option(help="Frame rate. Default: the model's own.")] = None,
    smooth: Annotated[
        bool | None, Option(help="Kalman smoothing. Default: the model's setting.")
    ] = None,
    intensity: Annotated[float, Option(help="The size of the gestures, from 0 to 3.")] = 1.0,
    joints: Annotated[
        str | None,
        Option(metavar="NAMES", help="The sets and joints that move, as in upper or arms,wrists."),
    ] = None,
    in_place: Annotated[bool, Option("--in-place", help="Hold the hips and legs still.")] = False,
    start_pose: Annotated[
        str | None, Option(metavar="FILE", help="Begin from the last frame of this motion.")
    ] = None,
    target: convert.Target = None,
    bone_map: convert.BoneMap = None,
    format: Annotated[
        str | None, Option(metavar="NAME", help="For a directory: what to write. Default: bvh.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="For a directory: keep existing results of the same options.")
    ] = False,
    workers: Annotated[
        int | None,
        Option(min=1, metavar="N", help="For a directory: distribute it over N Ray workers."),
    ] = None,
    wait: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="How long to wait for those workers.")
    ] = None,
    device: DeviceFlag = "auto",
) -> None:
    """Turn a recording, or a directory of them, into motion."""
    from gestures.common import storage

    option_files = {"--target": target, "--bone-map": bone_map, "--start-pose": start_pose}
    is_directory = storage.exists(source := storage.resolve_path(audio)) and source.is_dir()
    if is_directory:
        format = _get_directory_format(output, format)
    else:
        if workers or resume:
            raise InputError(f"{audio}: is not a directory, which --workers and --resume require")
        extension = convert.get_output_format(output, audio, transcript, *option_files.values())
        if format and format.lstrip(".").lower() != extension:
            raise InputError(f"{output}: its extension does not match --format {format}")
        if not storage.exists(source):
            raise InputError(f"{audio}: no such file")
        format = extension

    from gestures.inference.model import load
    from gestures.motion.controls import Controls
    from gestures.motion.formats.files import read_motion
    from gestures.pipeline import batch
    from gestures.pipeline.provenance import Provenance, describe_options
    from gestures.pipeline.request import GenerationOptions
    from gestures.speech.transcripts.formats import parse_format

    # Loading the model takes longest, so everything else is validated first.
    parse_format(transcript_format)
    controls = Controls.parse(
        {"intensity": intensity, "joints": joints, "in_place": in_place}
        | {"fps": fps, "smooth": smooth}
    )
    options = GenerationOptions(
        format,
        controls,
        speaker=speaker,
        seed=seed,
        start_pose=read_motion(start_pose) if start_pose else None,
        target=convert.read_target(target, bone_map, format),
        transcribe=transcribe,
        transcript_format=transcript_format,
    )
    if not is_directory:
        result = batch.run_task(load(run, device), batch.Task(audio, transcript, output), options)
        return _print_results([result], None)

    tasks = batch.find_tasks(audio, transcript, output, format, convert.print_warning)
    inputs = [*option_files.values(), *(task.audio for task in tasks)]
    convert.check_no_overwrite((task.output for task in tasks), inputs)
    provenance = Provenance(
        storage.resolve_path(output), describe_options(run, options, option_files)
    )
    if resume and not (tasks := _find_pending_tasks(tasks, provenance, output, format)):
        return None
    if workers:
        from gestures.jobs.generate import generate_on_ray
        from gestures.ray_utils.resources import Placement

        results = generate_on_ray(run, tasks, options, provenance, Placement(workers, device, wait))
    else:
        options.check_model(model := load(run, device))
        results = (batch.run_task(model, task, options, provenance) for task in tasks)
    return _print_results(results, audio)


def _get_directory_format(output: str, format: str | None) -> str:
    from gestures.common import storage
    from gestures.pipeline.output import FORMATS, check_format

    if (extension := storage.resolve_path(output).suffix[1:].lower()) in FORMATS:
        raise InputError(
            f"-o {output}: must be a directory when the input is one; add --format {extension}"
        )
    return check_format((format or "bvh").lstrip("."))


def _find_pending_tasks(
    tasks: list[Task], provenance: Provenance, output: str, format: str
) -> list[Task]:
    """Return the tasks without a result, after checking that the existing results match."""
    from gestures.common import storage

    existing = {
        t.output: t.transcript for t in tasks if storage.exists(storage.resolve_path(t.output))
    }
    if unrecorded := provenance.check_results(existing, format):
        convert.print_warning(
            f"{output}: {len(unrecorded)} results, such as {unrecorded[0]}, have no record of "
            "their model and options, and are kept"
        )
    print_message(f"{output}: has {len(existing)} of {len(tasks)} results already")
    return [task for task in tasks if task.output not in existing]


def _print_results(results: Iterable[TaskResult], audio_directory: str | None) -> None:
    """In a directory, an invalid recording does not stop the others, but the command fails."""
    failures = []
    for result in results:
        for warning in result.warnings:
            convert.print_warning(warning)
        if result.failed and not audio_directory:
            raise InputError(result.message)
        print_message(f"{'skipped: ' * result.failed}{result.message}", error=result.failed)
        failures.append(result.failed)
    if any(failures):
        raise InputError(
            f"{audio_directory}: {sum(failures)} of {len(failures)} recordings were skipped"
        )
