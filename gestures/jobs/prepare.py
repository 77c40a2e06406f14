"""`gestures prepare`: converts recordings to a data set, with a few takes per Ray Data task."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray.data
from upath import UPath

from gestures.common import storage
from gestures.common.devices import DeviceOption, resolve_device
from gestures.common.errors import InputError, StorageError
from gestures.common.output_lock import lock_output_directory
from gestures.corpus import dataset
from gestures.corpus.dataset import Dataset, Manifest, ManifestEntry, ReferenceTake
from gestures.corpus.duplicates import compute_content_hash, find_duplicates
from gestures.corpus.loading import choose_reference, load_take
from gestures.corpus.sources.discovery import Source, open_source
from gestures.corpus.splits import Selection, choose_spans
from gestures.corpus.tables import encode_csv
from gestures.corpus.take import Recording
from gestures.ray_utils import cluster, resources
from gestures.ray_utils.tasks import create_task_dataset
from gestures.speech.acoustics import SAMPLE_RATE
from gestures.speech.pretrained import ALIGNER, WHISPER

_TAKES_PER_TASK = 16  # A few seconds of work.
_GPUS_PER_ACTOR = 0.25  # Whisper and the aligner need about 2 GB together.


@dataclass(frozen=True)
class PrepareResult:
    dataset: Dataset
    reused_count: int  # Takes whose shards already existed.


def prepare_dataset(
    source: storage.Location,
    out: storage.Location,
    speakers: Sequence[str] = (),
    split: storage.Location | None = None,
    exclude: Sequence[str] = (),
    offsets: Mapping[str, float] | None = None,
    timeout: float | None = None,
    on_progress: Callable[[int, int], None] = lambda completed_count, total_count: None,
    transcribe: bool = False,
    transcript_format: str | None = None,
    device: DeviceOption = "auto",
) -> PrepareResult:
    """Write or update the data set in `out`. Only new and changed takes are read."""
    root, source_root = storage.resolve_path(out), storage.resolve_path(source)
    if storage.is_within(root, source_root) or storage.is_within(
        source_root, root / dataset.SHARD_DIRECTORY
    ):
        raise InputError(f"{out}: is inside the source, which is read-only; choose another --out")
    opened_source = open_source(
        source, speakers, split, exclude, offsets, transcribe, transcript_format
    )
    with lock_output_directory(root):
        previous = (
            dataset.open_dataset(root).manifest
            if storage.exists(root / dataset.MANIFEST_FILE)
            else None
        )
        reference = _reuse_reference(previous, opened_source) or choose_reference(opened_source)
        placement = resources.Placement(device=device, timeout=timeout)
        results, reused_count = _prepare_takes(
            opened_source, root, reference, placement, on_progress
        )
        duplicates = find_duplicates(
            (r for r in opened_source.recordings if not r.skip and results[r.id].shard),
            lambda recording: results[recording.id].content_hash,
            opened_source.links,
            {entry.id for entry in previous.takes if entry.shard} if previous else (),
        )
        entries = [
            _make_skipped_entry(r, reason)
            if (reason := r.skip or duplicates.get(r.id))
            else results[r.id].model_copy(update={"split": r.split, "cut": r.cut})
            for r in opened_source.recordings
        ]
        if not any(entry.shard for entry in entries):
            failed_entry = next(iter(results.values()))
            raise InputError(
                f"{source}: no take can be used ({failed_entry.id}: {failed_entry.notes[0]})"
            )
        manifest = Manifest(kind=opened_source.kind, reference=reference, takes=tuple(entries))
        storage.write_bytes(root / dataset.AUDIT_FILE, _encode_audit(entries))
        storage.write_json(root / dataset.MANIFEST_FILE, manifest.model_dump(mode="json"))
    return PrepareResult(Dataset(root, manifest), reused_count)


def _prepare_takes(
    source: Source,
    root: UPath,
    reference: ReferenceTake,
    placement: resources.Placement,
    on_progress: Callable[[int, int], None],
) -> tuple[dict[str, ManifestEntry], int]:
    """Return the entry of each take that is not skipped, by id, and the count of reused shards."""
    recordings = [recording for recording in source.recordings if not recording.skip]
    rig_fingerprint = storage.compute_fingerprint(reference.model_dump(exclude={"take", "stamp"}))
    items = [
        {
            "recording": recording.model_dump_json(),
            "shard": f"{dataset.SHARD_DIRECTORY}/{key}.parquet",
        }
        for recording in recordings
        for key in [source.compute_fingerprint(recording, rig_fingerprint)]
    ]
    cluster.connect_to_ray()
    resources.check_shared_directory(source.root)
    resources.check_shared_output(root)
    use_gpu = (
        any(map(_needs_speech_model, recordings)) and placement.resolve_device().device == "gpu"
    )
    resources.wait_for_resources(
        resources.WorkerResources(1, 1, _GPUS_PER_ACTOR * use_gpu), placement.timeout
    )

    transcribes = any(recording.recogniser for recording in recordings)
    tasks = create_task_dataset(items, items_per_task=1 if transcribes else _TAKES_PER_TASK)
    model_variables = {
        m.environment_variable: m.name for m in (ALIGNER, WHISPER) if m.name != m.default_name
    }
    arguments = source.root, root, reference
    runtime_env = {"env_vars": model_variables} if model_variables else None
    if use_gpu:
        pool = ray.data.ActorPoolStrategy(min_size=1, max_size=len(items))
        tasks = tasks.map(
            _GpuPreparer,  # type: ignore[arg-type]
            fn_args=arguments,
            compute=pool,
            num_cpus=1,
            num_gpus=_GPUS_PER_ACTOR,
            runtime_env=runtime_env,
        )
    else:
        tasks = tasks.map(lambda item: _prepare_take(item, *arguments), runtime_env=runtime_env)
    entries: dict[str, ManifestEntry] = {}
    reused_count = 0
    with cluster.unwrap_remote_errors():
        for row in tasks.iter_rows():
            entry = ManifestEntry.model_validate_json(row["entry"])
            entries[entry.id] = entry
            reused_count += bool(row["reused"])
            on_progress(len(entries), len(items))
    return entries, reused_count


def _needs_speech_model(recording: Recording) -> bool:
    """Whether the take needs Whisper, or has a kind of transcript that goes to the aligner."""
    transcript = recording.files.get("transcript", "").lower()
    return bool(recording.recogniser) or transcript.endswith((".txt", ".lab", ".srt", ".vtt"))


class _GpuPreparer:
    """An actor keeps the speech models loaded. Ray starts a new process for each GPU task."""

    def __call__(
        self, item: dict[str, Any], source: UPath, root: UPath, reference: ReferenceTake
    ) -> dict[str, Any]:
        return _prepare_take(item, source, root, reference, str(resolve_device("gpu")))


def _reuse_reference(previous: Manifest | None, source: Source) -> ReferenceTake | None:
    """Return the previous reference if its file is unchanged, which keeps the shards valid."""
    for recording in source.recordings:
        if previous and recording.id == previous.reference.take and not recording.skip:
            is_unchanged = source.file_stamps[recording.files["motion"]] == previous.reference.stamp
            return previous.reference if is_unchanged else None
    return None


def _make_skipped_entry(recording: Recording, reason: str) -> ManifestEntry:
    return ManifestEntry(
        id=recording.id, speaker=recording.speaker, status="skipped", notes=(reason,)
    )


def _prepare_take(
    item: dict[str, Any], source: UPath, root: UPath, reference: ReferenceTake, device: str = "cpu"
) -> dict[str, Any]:
    recording, shard = Recording.model_validate_json(item["recording"]), root / item["shard"]
    if entry := dataset.read_shard_entry(shard):
        if not entry.content_hash:
            content_hash = compute_content_hash(dataset.read_shard(shard, reference.skeleton))
            entry = entry.model_copy(update={"content_hash": content_hash})
        return {"entry": entry.model_dump_json(), "reused": True}
    notes: list[str] = []

    def add_note(text: str) -> None:
        notes.append(text.replace(f"{source}/", ""))  # The source's path may change later.

    try:
        take = load_take(source, recording, reference, add_note, device)
    except StorageError:
        raise
    except InputError as error:
        add_note(str(error))
        return {
            "entry": _make_skipped_entry(recording, notes[-1]).model_dump_json(),
            "reused": False,
        }
    entry = ManifestEntry(
        id=recording.id,
        speaker=recording.speaker,
        status="repaired" if notes else "ok",
        notes=tuple(notes),
        offset=recording.offset,
        shard=item["shard"],
        seconds=len(take.audio) / SAMPLE_RATE,
        words=len(take.words),
        has_emotions=bool(take.emotions),
        has_semantics=bool(take.semantics),
        content_hash=compute_content_hash(take),
    )
    dataset.write_shard(shard, entry, take)
    return {"entry": entry.model_dump_json(), "reused": False}


def _encode_audit(entries: list[ManifestEntry]) -> bytes:
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for span in choose_spans(entries, Selection()):
        seconds[span.take, span.split] += span.seconds
    splits = ("train", "val", "test")
    header = [
        "id",
        "speaker",
        "status",
        *(f"{split}_seconds" for split in splits),
        "words",
        "reason",
    ]
    rows = [
        [
            e.id,
            e.speaker,
            e.status,
            *(round(seconds[e.id, split], 2) for split in splits),
            e.words,
            "; ".join(e.notes),
        ]
        for e in entries
    ]
    return encode_csv([header, *rows])
