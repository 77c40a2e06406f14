"""Selects and validates the takes and the official protocol, before any take is scored."""

from collections.abc import Sequence

from gestures.common.errors import InputError, add_error_context
from gestures.corpus.dataset import Dataset
from gestures.corpus.splits import Selection, Span, choose_spans
from gestures.evaluation.metrics.official.beat import BeatProtocol, is_beat_skeleton
from gestures.evaluation.metrics.official.beat2 import Beat2Protocol
from gestures.evaluation.metrics.official.body_model import read_body_model
from gestures.evaluation.metrics.official.encoders import (
    Beat2Encoder,
    BeatEncoder,
    OfficialEncoder,
    read_encoder,
)
from gestures.evaluation.options import Options
from gestures.evaluation.systems import MotionDirectory, NoteCallback, Run, System
from gestures.motion.formats import smplx

type OfficialProtocol = BeatProtocol | Beat2Protocol


def replace_speakers(selection: Selection, speakers: str) -> Selection:
    """Return `selection` with `speakers`, which is a comma-separated list or "all"."""
    return Selection.parse(
        {"speakers": () if speakers == "all" else speakers, "split": selection.split}
    )


def resolve_selection(systems: Sequence[System], dataset: Dataset, options: Options) -> Selection:
    """Return the speakers and split in `options`, defaulting to those the runs were trained on."""
    run_selections = [run.generator.config.data for run in systems if isinstance(run, Run)]
    splits = {options.percentages} if options.percentages else {s.split for s in run_selections}
    if len(splits) > 1:
        raise InputError(
            "the runs were trained on different splits, so one run's test takes may be another's "
            "training takes; evaluate them separately, or choose a split with --percentages"
        )
    with add_error_context("--percentages"):
        selection = Selection.parse({"split": next(iter(splits), None)})
    if options.speakers:
        selection = replace_speakers(selection, options.speakers)
        with add_error_context("--speakers"):
            choose_spans(dataset.usable_entries, selection)
        return selection
    with add_error_context(
        "the runs' speakers are not in this dataset; choose others with --speakers"
    ):
        speaker_sets = {
            frozenset(span.speaker for span in choose_spans(dataset.usable_entries, run_selection))
            for run_selection in run_selections
        }
    if len(speaker_sets) > 1:
        raise InputError("the runs were trained on different speakers; choose some with --speakers")
    return selection.model_copy(update={"speakers": (run_selections or [selection])[0].speakers})


def select_takes(
    spans: Sequence[Span],
    selection: Selection,
    systems: Sequence[System],
    dataset: Dataset,
    split: str,
    add_note: NoteCallback,
) -> list[Span]:
    """Return the spans in `split` for which every motion directory has a file."""
    durations = {entry.id: entry.seconds for entry in dataset.usable_entries}
    requested = [span for span in spans if span.split == split]
    if split == "all":
        requested = [*{s.take: s._replace(start=0, end=durations[s.take]) for s in spans}.values()]
    if not requested:
        alternatives = " or ".join(sorted({span.split for span in spans}))
        # Percentages assign whole takes, so a small percentage of few takes rounds to zero.
        if selection.split and split != "all":
            raise InputError(
                f"the split {','.join(map(str, selection.split))} (the runs' data.split, or "
                f"--percentages) assigns none of the {len({span.take for span in spans})} takes to "
                f"{split}; try --split {alternatives}, or train with a larger {split} percentage"
            )
        raise InputError(f"{dataset.root} has no {split} takes; try --split {alternatives}")
    selected = requested
    for directory in (system for system in systems if isinstance(system, MotionDirectory)):
        missing = [span.take for span in requested if span.take not in directory.files]
        if len(missing) == len(requested):
            available = sorted({span.split for span in spans if span.take in directory.files})
            hint = f"try --split {' or '.join(available)}" if available else "check --speakers"
            raise InputError(f"{directory.root} contains none of the {split} takes; {hint}")
        if missing:
            add_note(
                f"{directory.name} lacks {len(missing)} of the {len(requested)} takes, such as "
                f"{missing[0]}, so every row excludes them"
            )
        selected = [span for span in selected if span.take in directory.files]
    if not selected:
        raise InputError("the motion directories have no take in common; evaluate them separately")
    for run in (system for system in systems if isinstance(system, Run)):
        training_takes = set(run.metadata.trained_on.get("takes", ()))
        # The end of a training take may have been held out for validation.
        if leaked := [
            span.take
            for span in selected
            if span.take in training_takes and not (span.split == "val" and span.start)
        ]:
            add_note(f"{run.name} was trained on {len(leaked)} of these takes, such as {leaked[0]}")
    return selected


def select_protocol(
    dataset: Dataset, options: Options
) -> tuple[OfficialProtocol, OfficialEncoder | None]:
    """Return the official protocol, and the encoder in `options.fgd_checkpoint` if it is set."""
    is_smplx = dataset.skeleton.names == smplx.SKELETON.names
    name = options.official or ("beat2" if is_smplx else "beat")
    encoder = read_encoder(options.fgd_checkpoint) if options.fgd_checkpoint else None
    if isinstance(encoder, BeatEncoder) and not is_beat_skeleton(dataset.skeleton):
        raise InputError(
            f"--fgd-checkpoint {options.fgd_checkpoint} is BEAT's encoder, but {dataset.root} "
            "does not use BEAT's skeleton"
        )
    if isinstance(encoder, Beat2Encoder) and name == "beat":
        raise InputError(
            f"--fgd-checkpoint {options.fgd_checkpoint} is BEAT2's encoder, which cannot be used "
            "with --official beat"
        )
    if isinstance(encoder, Beat2Encoder) and options.extractor_speakers:
        raise InputError(
            "--extractor-speakers does not apply to BEAT2's encoder, which needs no statistics"
        )
    if name == "beat":
        if options.smplx_model:
            raise InputError("--smplx-model requires --official beat2 or evaltools, got beat")
        return BeatProtocol(dataset.skeleton), encoder
    if not is_smplx:
        raise InputError(
            f"--official {name} requires the SMPL-X skeleton, but {dataset.root} uses another"
        )
    body_model = read_body_model(options.smplx_model) if options.smplx_model else None
    return Beat2Protocol(body_model, use_evaltools=name == "evaltools"), encoder
