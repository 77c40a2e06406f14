"""`gestures demo`."""

from typing import Annotated

from typer import Option

from gestures.cli import data, generate, train
from gestures.cli.console import print_message

# Longer than any sentence that the corpus's grammar can produce, so no model has seen it.
SENTENCE = "today you found our big yellow basket and the children never carried that up"


def demo(
    out: Annotated[str, Option(metavar="DIR", help="The output directory.")] = "demo",
    minutes: Annotated[float | None, Option(help="Training time for each generator.")] = None,
    device: train.DeviceFlag = "auto",
) -> None:
    """Run the whole job on a small synthetic corpus."""
    import numpy as np

    from gestures.common import storage
    from gestures.corpus import synthetic
    from gestures.corpus.sources import plain

    out = out.rstrip("/")
    print_message(f"1/4  Making a synthetic corpus in {out}/corpus")
    if not storage.exists(storage.resolve_path(out) / "corpus" / plain.SPLIT_FILE):
        synthetic.write_corpus(f"{out}/corpus")
    print_message("2/4  Preparing it with Ray Data")
    data.prepare(f"{out}/corpus", f"{out}/data")
    for name in ("stargate", "semgest"):
        print_message(f"3/4  Training a tiny {name} with Ray Train")
        train.train(
            name, f"{out}/data", f"{out}/{name}", preset="tiny", minutes=minutes, device=device
        )

    print_message(f'4/4  Generating for a new sentence: "{SENTENCE}"')
    utterance = synthetic.synthesize_speech([SENTENCE.split()], "neutral", np.random.default_rng(1))
    synthetic.write_speech(f"{out}/sentence", utterance.audio, utterance.words)
    audio_path, transcript_path = f"{out}/sentence.wav", f"{out}/sentence.TextGrid"
    for name in ("stargate", "semgest"):
        for format in ("bvh", "html"):
            generate.generate(
                f"{out}/{name}",
                audio_path,
                f"{out}/{name}.{format}",
                transcript_path,
                "upright",
                device=device,
            )
    print_message(
        "\nThese models are toys: they know one synthetic voice and a few invented rules, and say "
        "nothing about quality on real speech. The README gives the commands for BEAT.\n"
        f"Try them live with: gestures serve {out}/stargate {out}/semgest\n"
        f"Open {out}/stargate.html or {out}/semgest.html in a browser to watch the sentence."
    )
