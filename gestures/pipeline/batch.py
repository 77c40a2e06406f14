"""The work of `gestures generate`: pairs recordings with transcripts, and writes their results."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from gestures.common import storage
from gestures.common.errors import InputError, StorageError, add_error_context
from gestures.corpus.sources.plain import find_takes, get_take_id
from gestures.inference.model import Model
from gestures.pipeline import output
from gestures.pipeline.provenance import Provenance
from gestures.pipeline.request import GenerationOptions, generate_file
from gestures.speech.audio.waveform import read_audio


@dataclass(frozen=True)
class Task:
    audio: str
    transcript: str | None
    output: str


@dataclass(frozen=True)
class TaskResult:
    message: str
    warnings: tuple[str, ...] = ()
    failed: bool = False


def find_tasks(
    audio_directory: str,
    transcript_directory: str | None,
    output_directory: str,
    format: str,
    warn: Callable[[str], None],
) -> list[Task]:
    """Return a task for each recording, with the transcript of the same name if there is one."""
    source, destination = (
        storage.resolve_path(audio_directory),
        storage.resolve_path(output_directory),
    )
    is_nested = storage.is_within(destination, source)
    if is_nested and storage.is_within(source, destination):
        raise InputError(f"-o {output_directory}: must not be the directory of recordings")

    def is_result(name: str) -> bool:
        """A video from an earlier run is not a recording."""
        has_output_extension = name.rpartition(".")[2] in output.FORMATS
        return is_nested and has_output_extension and storage.is_within(source / name, destination)

    def join_path(directory: str, name: str) -> str:
        return f"{directory.rstrip('/')}/{name}"

    names = [name for name in storage.list_files(source) if not is_result(name)]
    # Files are passed singly, because a take would keep only one of a.wav and a.mp3.
    takes = [take for name in names for take in find_takes([name])]
    stems = {take.files["audio"]: take.id for take in takes if "audio" in take.files}
    if not stems:
        raise InputError(f"{audio_directory}: holds no file with an audio or video extension")
    transcript_names = (
        storage.list_files(storage.resolve_path(transcript_directory))
        if transcript_directory
        else names
    )
    transcripts = {
        take.id: join_path(transcript_directory or audio_directory, take.files["transcript"])
        for take in find_takes(transcript_names)
        if "transcript" in take.files
    }
    if transcript_directory and transcripts.keys().isdisjoint(stems.values()):
        raise InputError(
            f"--transcript {transcript_directory}: must be a directory of transcripts that are "
            "named after the recordings"
        )
    if unknown_names := [name for name in names if get_take_id(name) == name]:
        others = f" and {len(unknown_names) - 1} more" * (len(unknown_names) > 1)
        warn(f"{join_path(audio_directory, unknown_names[0])}{others}: skipped (unknown extension)")

    stem_counts = Counter(map(str.casefold, stems.values()))  # Many file systems ignore case.
    tasks = []
    for name, stem in stems.items():
        # The stem of a.wav.mp3 may collide with the result for a.wav, so it keeps its extension.
        keeps_extension = stem_counts[stem.casefold()] > 1 or stem in stems
        output_path = join_path(output_directory, f"{name if keeps_extension else stem}.{format}")
        tasks.append(Task(join_path(audio_directory, name), transcripts.get(stem), output_path))
    return tasks


def run_task(
    model: Model, task: Task, options: GenerationOptions, provenance: Provenance | None = None
) -> TaskResult:
    """An invalid recording gives a failed result. `StorageError` affects all, so it propagates."""
    warnings: list[str] = []
    try:
        message, failed = _write_result(model, task, options, provenance, warnings.append), False
    except StorageError:
        raise
    except InputError as error:
        message, failed = str(error), True
    return TaskResult(message, tuple(warnings), failed)


def _write_result(
    model: Model,
    task: Task,
    options: GenerationOptions,
    provenance: Provenance | None,
    warn: Callable[[str], None],
) -> str:
    audio = read_audio(task.audio, lambda warning: warn(f"{task.audio}: {warning}"))
    fps = options.get_output_fps(model)
    with add_error_context(f"{task.audio} at {fps:g} fps"):
        output.check_output_size(
            float(audio.seconds), fps, model.skeleton, options.format, options.target
        )
    result = generate_file(
        model,
        audio,
        task.transcript,
        options,
        lambda warning: warn(f"{task.transcript or task.audio}: {warning}"),
        storage.resolve_path(task.output).stem,
    )
    if provenance:
        provenance.write_result(task.output, task.transcript, result.data)
    else:
        storage.write_bytes(task.output, result.data)
    if not model.uses_words:
        inputs = "audio alone; no words were used, because this model takes none"
    elif result.word_count:
        inputs = f"audio and {result.word_count} word{'s' * (result.word_count > 1)}"
    else:
        hint = "" if task.transcript or options.transcribe else " (see --transcript, --transcribe)"
        inputs = f"audio alone; no words were used{hint}"
    return f"{output.describe_output(task.output, result.motion)}, from {inputs}"
