"""`gestures download` and `gestures prepare`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from gestures.cli.console import print_message, show_progress_bars
from gestures.cli.train import DeviceFlag, WaitOption
from gestures.common.errors import InputError

Speakers = Annotated[
    str,
    Option(metavar="2,4,6,8", help="Only these speakers, by number or name.", show_default=False),
]

_MAX_PRINTED_TAKES = 10


def _split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def download(
    resource: Annotated[
        Literal["beat", "beat2", "encoders", "speech"],
        Argument(help="A data set, the text encoders, or the aligner and Whisper."),
    ],
    directory: Annotated[
        Path | None, Argument(metavar="DIR", help="The destination of a data set.")
    ] = None,
    speakers: Speakers = "",
    repository: Annotated[
        str | None, Option(help="Another Hugging Face repository with the same layout.")
    ] = None,
) -> None:
    """Fetch BEAT, BEAT2 or pretrained models from the Hugging Face Hub."""
    if resource in ("encoders", "speech"):
        from gestures.speech.pretrained import ALIGNER, WHISPER
        from gestures.speech.text_encoder.word_embeddings import BERT, CLIP

        for model in (BERT, CLIP) if resource == "encoders" else (ALIGNER, WHISPER):
            print_message(f"{model.name} is in {model.get_directory()}")
        return
    if directory is None:
        raise InputError(f"DIR is required: gestures download {resource} DIR")
    from gestures.corpus.sources.download import download_release

    take_count = download_release(resource, directory, _split_names(speakers), repository)
    print_message(
        f"{take_count} takes are in {directory}. "
        "BEAT is by Haiyang Liu and colleagues; treat it as non-commercial."
    )


def prepare(
    source: Annotated[
        str, Argument(help="BEAT, BEAT2, or a directory of name.bvh beside name.wav.")
    ],
    out: Annotated[str, Option(metavar="DATA", help="The data set to write or update.")],
    speakers: Speakers = "",
    split: Annotated[
        str | None,
        Option(metavar="FILE", help="A CSV of id,type that replaces the source's split."),
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="TAKE", help="Exclude a take. Repeatable.")
    ] = None,
    offset: Annotated[
        list[str] | None,
        Option(metavar="TAKE=SECONDS", help="How far a take's motion lags its audio. Repeatable."),
    ] = None,
    transcribe: Annotated[
        bool, Option("--transcribe", help="Transcribe takes that have no transcript, with Whisper.")
    ] = False,
    transcript_format: Annotated[
        str | None,
        Option(metavar="FORMAT", help="Such as text, ms or csv:ms. Default: detected."),
    ] = None,
    wait: WaitOption = None,
    device: DeviceFlag = "auto",
) -> None:
    """Check recordings and turn them into a data set."""
    offsets = dict(map(_parse_offset, offset or ()))
    from gestures.corpus.dataset import AUDIT_FILE
    from gestures.corpus.splits import Selection, choose_spans
    from gestures.jobs.prepare import prepare_dataset

    excluded = [name for names in exclude or () for name in _split_names(names)]
    with show_progress_bars() as report_progress:
        result = prepare_dataset(
            source,
            out,
            _split_names(speakers),
            split,
            excluded,
            offsets,
            wait,
            lambda count, total: report_progress("prepare", count / total, {}),
            transcribe,
            transcript_format,
            device,
        )
    takes = result.dataset.manifest.takes
    takes_with_notes = sorted(
        (take for take in takes if take.notes), key=lambda take: take.status != "skipped"
    )
    for take in takes_with_notes[:_MAX_PRINTED_TAKES]:
        print_message(f"{take.status} {take.id}: {'; '.join(take.notes)}")
    reuse_note = f" ({result.reused_count} unchanged since the last run)" * bool(
        result.reused_count
    )
    counts = Counter(take.status for take in takes)
    print_message(
        f"{counts['ok']} ok, {counts['repaired']} repaired, {counts['skipped']} skipped"
        f"{reuse_note}; "
        f"every take is listed in {out.rstrip('/')}/{AUDIT_FILE}"
    )
    spans = choose_spans(takes, Selection())
    seconds = {
        name: sum(span.seconds for span in spans if span.split == name)
        for name in ("train", "val", "test")
    }
    print_message(", ".join(f"{name} {total / 60:.1f} min" for name, total in seconds.items()))
    usable = result.dataset.usable_entries
    if audio_only_count := sum(not take.words for take in usable):
        hint = "" if transcribe else "; --transcribe recognizes them where there is no transcript"
        print_message(f"no words were used for {audio_only_count} of {len(usable)} takes{hint}")
    if not seconds["train"]:
        print_message(
            "warning: no take is for training; to train on these, choose a split with --split FILE",
            error=True,
        )


def _parse_offset(text: str) -> tuple[str, float]:
    take, _, seconds = text.rpartition("=")
    try:
        if take and abs(float(seconds)) < 3600:
            return take, float(seconds)
    except ValueError:
        pass
    raise InputError(f"--offset {text}: must be TAKE=SECONDS")
