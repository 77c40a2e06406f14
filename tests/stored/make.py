"""Write the version-1 fixtures with the code of commit 420cad2, on Python 3.11.

This script runs in a checkout of that commit and imports its modules and its `tests.support`. Do
not update the names that it imports, and do not import it from a test.

    cd CHECKOUT_OF_420CAD2
    PYTHONPATH=. python PATH/TO/make.py models OUTPUT_DIRECTORY
    PYTHONPATH=. python PATH/TO/make.py jobs OUTPUT_DIRECTORY    # Starts Ray.

`models` writes:

    data/                 a dataset with one take
    semgest/, stargate/   a model directory, with a checkpoint in `stage/`
    expected.safetensors  samples of the take, and the rotations that each model generates

`jobs` runs the commands on the files in `version-1/configs/`, and writes:

    dataset/              a prepared dataset, with three feature caches and an FGD extractor
    finished-run/         a STARGATE run
    interrupted-run/      a SemGest run, stopped after step 2 of 4 of its last stage
    sweep/                a SemGest sweep: trial 0000 finished, 0001 stopped at rung 1 of 2
    bundles/              the finished run and trial 0000, each with its text encoder
    outputs.safetensors   each bundle's joint positions, and the extractor's features

The finished run is trained on Ray Train. The other stages run the same worker function in the
calling process (`LocalTrainer`), to save start-up time.

`version-1/plugin.py` is a verbatim copy of that commit's `tests/jobs/third.py`, and
`version-1/examples.md` holds the Python examples of its docs.

All data is synthetic. A text encoder that is given as a directory is stored by its absolute path,
so the two random encoders have Hub names and are read from a temporary Hugging Face cache. The
tests rebuild that cache from the bundles.

Run IDs, timings and weights differ between executions. Never replace committed fixtures: when a
format version increases, add `version-N/` with a script for that release.
"""

import itertools
import json
import os
import queue
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub.constants
import torch
import torch.distributed as dist
import transformers
from open_clip.transformer import TextTransformer
from safetensors.torch import save_file

import gestures
from gestures import storage
from gestures.cli import app
from gestures.corpus import dataset, synthetic
from gestures.corpus.splits import Selection
from gestures.inference.model import Model
from gestures.jobs import sweep, training
from gestures.jobs.checkpoints import Checkpoint, StageFolder
from gestures.jobs.evaluate_extractor import trained_extractor
from gestures.jobs.resources import Placement
from gestures.models.folder import encode_tensors
from gestures.models.optimisation import StageTrainer
from tests.support import build, random_batch, save, take, vocabulary

CONFIG_DIRECTORY = Path(__file__).resolve().parent / "version-1" / "configs"
ENCODER_REVISION = "1" * 40
RESOURCE_TIMEOUT = 120  # Seconds. On a busy machine, a stage releases its CPUs slowly.
TAKE_SECONDS = 2.6  # The FGD of the validation take needs two windows of 32 frames at 15 fps.

TRANSFORMER_SIZES = {"width": 4, "heads": 1, "feedforward": 4}
MODEL_SIZES = {
    "semgest": {
        "chunk_frames": 12,
        "transformer": TRANSFORMER_SIZES,
        "audio": TRANSFORMER_SIZES | {"patch": 8},
        "frames.channels": [4, 4],
    },
    "stargate": {
        "speech": {"audio_channels": [4, 4], "text_channels": [4, 4]},
        "graph": {"channels": [2], "latent": 4},
        "decoder.width": 4,
    },
}


class CharacterEmbedder:
    def embed(self, words):
        return torch.tensor([[ord(c) / 10 - 11 for c in (word * 4)[:4]] for word in words])


def write_models(root):
    recording, skeleton = dataset.excerpt(take(), 0.4, 1.6), take().motion.skeleton
    entry = dataset.Entry(
        id="take",
        speaker="upright",
        status="ok",
        split="train",
        shard="takes/0.parquet",
        seconds=1.2,
    )
    dataset.write_shard(root / "data" / entry.shard, entry, recording)
    reference = dataset.Reference(take="take", stamp="", skeleton=skeleton, heading=0)
    manifest = dataset.Manifest(kind="folder", reference=reference, takes=(entry,))
    storage.write_json(root / "data" / dataset.MANIFEST, manifest.model_dump(mode="json"))
    intervals = [*recording.words, *recording.emotions, *recording.semantics]
    expected = {
        "audio": torch.from_numpy(recording.audio[::100].copy()),
        "positions": recording.motion.positions()[::10],
        "times": torch.tensor([interval[1:] for interval in intervals]),
    }
    for name, sizes in MODEL_SIZES.items():
        generator = build(name, changes=sizes | {"pose.joints": "elbows"}, word_width=4)
        stage = generator.stages()[-1]
        trainer = StageTrainer(generator, stage, vocabulary(generator))
        trainer.step(random_batch(generator, stage), 0.5)
        StageFolder(root / name / "stage").save(Checkpoint(trainer.state(), 1, 2.0, [{"step": 1}]))
        save(root / name, name, generator)
        model = Model(generator.eval(), CharacterEmbedder())
        motion = model.generate(gestures.Audio(recording.audio, 16_000), recording.words)
        expected[name] = motion.rotations[:, generator.poses.joints]
    storage.write_bytes(root / "expected.safetensors", encode_tensors(expected))


def create_hub_snapshot(cache_directory, name):
    repository = cache_directory / f"models--gestures-tests--{name}"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(ENCODER_REVISION)
    snapshot = repository / "snapshots" / ENCODER_REVISION
    snapshot.mkdir(parents=True)
    return snapshot


def write_text_encoders(cache_directory):
    torch.manual_seed(0)
    bert = create_hub_snapshot(cache_directory, "bert")
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    token_ids = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(token_ids).save_pretrained(bert)
    config = transformers.BertConfig(
        vocab_size=len(tokens),
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=4,
        max_position_embeddings=32,
        initializer_range=0.3,
    )
    transformers.BertModel(config).save_pretrained(bert)

    clip = create_hub_snapshot(cache_directory, "clip")
    sizes = {"width": 4, "heads": 1, "layers": 1}
    weights = TextTransformer(**sizes, output_dim=4).half().state_dict()  # 49,408 tokens.
    save_file(weights, clip / "open_clip_model.safetensors")
    (clip / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": {"embed_dim": 4, "text_cfg": sizes}})
    )


def write_corpus(corpus_directory):
    for seed, split in enumerate(["train", "val"]):
        recording = dataset.excerpt(take(seed), 0.4, 0.4 + TAKE_SECONDS)
        synthetic.write_take(storage.locate(corpus_directory / "upright" / split), recording)
    (corpus_directory / "split.csv").write_text("id,type\nupright/train,train\nupright/val,val\n")


def run_cli(*arguments):
    app(list(map(str, arguments)), standalone_mode=False)


def run_training(generator_name, data_directory, run_directory):
    config = CONFIG_DIRECTORY / f"{generator_name}.yaml"
    paths = ["--config", config, "--data", data_directory, "--out", run_directory]
    run_cli("train", generator_name, *paths, "--wait", RESOURCE_TIMEOUT)


class LocalQueue(queue.Queue):
    def __init__(self, actor_options):
        super().__init__()

    def shutdown(self, force):
        """There is no actor to stop."""


class LocalTrainer:
    """Replaces `TorchTrainer`: runs the released worker function in this process, as rank 0."""

    def __init__(self, train_loop, train_loop_config, datasets, **options):
        self.train_loop, self.loop_config = train_loop, train_loop_config
        self.cutter = datasets["train"]

    def iterate_batches(self, batch_size):
        windows = self.cutter.evenly(batch_size)
        return itertools.repeat({name: torch.tensor(values) for name, values in windows.items()})

    def fit(self):
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        context = SimpleNamespace(get_world_rank=lambda: 0, get_world_size=lambda: 1)
        with (
            mock.patch("gestures.jobs.worker._batches", self.iterate_batches),
            mock.patch("ray.train.get_context", return_value=context),
            mock.patch("ray.train.torch.get_device", return_value=torch.device("cpu")),
            mock.patch("ray.train.report"),
        ):
            self.train_loop(self.loop_config)


def enable_local_training():
    """Avoid starting Ray Train's processes for each stage. They write none of the stored files."""
    mock.patch.multiple(
        "gestures.jobs.stage",
        TorchTrainer=LocalTrainer,
        Queue=LocalQueue,
        _windows=lambda cutter, workers: cutter,
    ).start()


class LocalTrial(sweep.Trial):
    def setup(self, config, plan):
        enable_local_training()
        super().setup(config, plan)


class InterruptingStageFolder(StageFolder):
    """Ends the run in place of writing the joint stage's third checkpoint."""

    def save(self, checkpoint, final=False):
        if self.path.name == "joint" and checkpoint.step == 3:
            raise gestures.InputError("interrupted")
        super().save(checkpoint, final)


def write_interrupted_run(data_directory, run_directory):
    shutil.rmtree(run_directory, ignore_errors=True)
    with mock.patch.object(training, "StageFolder", InterruptingStageFolder):
        try:
            run_training("semgest", data_directory, run_directory)
        except gestures.InputError as error:
            if str(error) != "interrupted":
                raise


def write_interrupted_sweep(data_directory, live_directory, output_directory):
    """Copy the sweep while trial 0001 waits for ASHA's first decision, as SIGKILL would leave it.

    Ray Train's scratch directory is omitted: it holds absolute paths and is never read again.
    """
    record_result = sweep._Recorder.on_trial_result

    def record_and_copy(recorder, iteration, trials, trial, result, **info):
        record_result(recorder, iteration, trials, trial, result, **info)
        if (str(trial), result["rung"]) == ("0001", 1):
            shutil.copytree(live_directory, output_directory, ignore=shutil.ignore_patterns("ray"))

    with (
        mock.patch.object(sweep._Recorder, "on_trial_result", record_and_copy),
        mock.patch.object(sweep, "Trial", LocalTrial),
    ):
        paths = [CONFIG_DIRECTORY / "sweep.yaml", "--data", data_directory, "--out", live_directory]
        run_cli("tune", *paths, "--concurrent", 1, "--wait", RESOURCE_TIMEOUT)


def remove_unread_files(root):
    """Save space: resuming reads neither plots nor the last checkpoint of a finished stage."""
    paths = list(root.rglob("loss.png"))
    for result_path in root.glob("sweep/**/final-*"):
        paths += result_path.parent.glob("step-*")
    for path in paths:
        path.unlink()


def write_jobs(root, scratch):
    hub_cache, data_directory = scratch / "hub", root / "dataset"
    # The variables are for Ray's workers. This process has already read them into the constants.
    os.environ.update(HF_HUB_CACHE=str(hub_cache), HF_HUB_OFFLINE="1")
    huggingface_hub.constants.HF_HUB_CACHE = str(hub_cache)
    write_text_encoders(hub_cache)
    if not (data_directory / dataset.MANIFEST).exists():  # A second execution resumes the first.
        write_corpus(scratch / "corpus")
        run_cli("prepare", scratch / "corpus", "--out", data_directory)
    run_training("stargate", data_directory, root / "finished-run")
    enable_local_training()
    write_interrupted_run(data_directory, root / "interrupted-run")
    # Trained before the sweep, which then holds a copy of its model but not its 2 MB checkpoint.
    prepared = dataset.open_dataset(data_directory)
    placement = Placement(wait=RESOURCE_TIMEOUT)
    extractor = trained_extractor(prepared, Selection(), 2, storage.locate(scratch), placement)
    write_interrupted_sweep(data_directory, scratch / "sweep", root / "sweep")
    remove_unread_files(root)

    recording = prepared.read("upright/val")
    outputs = {"extractor": extractor.embed(recording.motion)}
    for name, run in {"stargate": "finished-run", "semgest": "sweep/trials/0000"}.items():
        run_cli("bundle", root / run, "--out", root / "bundles" / name)
        model = gestures.load(root / "bundles" / name, device="cpu", fast=False)
        motion = model.generate(gestures.Audio(recording.audio, 16_000), recording.words, seed=1)
        outputs[name] = motion.positions()[::4]
    storage.write_bytes(storage.locate(root / "outputs.safetensors"), encode_tensors(outputs))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["models", output_directory]:
            write_models(storage.locate(output_directory))
        case ["jobs", output_directory]:
            with tempfile.TemporaryDirectory() as scratch:
                write_jobs(Path(output_directory).resolve(), Path(scratch))
        case _:
            sys.exit("usage: make.py models|jobs OUTPUT_DIRECTORY")
