"""Preparing and training in this process, on the embedded cluster."""

import csv
import hashlib
import json
import os
import shutil
from functools import partial

import numpy as np
import pytest
import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer

import gestures
from gestures import InputError
from gestures.common import storage
from gestures.common.output_lock import lock_output_directory
from gestures.corpus.dataset import open_dataset
from gestures.jobs.evaluate import evaluate
from gestures.jobs.prepare import prepare_dataset
from gestures.jobs.train.backend import BackendConfig, wrap_in_ddp
from gestures.jobs.train.run import TrainingRun, train_generator
from gestures.jobs.tune.sweep import run_sweep
from gestures.jobs.tune.sweep_file import SweepFile
from gestures.models.features import find_vocabulary_rows, set_statistics
from gestures.models.registry import get_generator_class, make_config
from gestures.ray_utils import resources
from gestures.ray_utils.cluster import TrainingCodeError
from gestures.ray_utils.resources import Placement
from gestures.training.trainer import StageTrainer
from tests.support import (
    GENERATORS,
    build_generator,
    make_random_batch,
    make_vocabulary,
    read_reference_positions,
    save_generator,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]


@pytest.fixture(scope="module")
def data(ray_cluster, corpus, tmp_path_factory):
    return prepare_dataset(corpus, tmp_path_factory.mktemp("data")).dataset.root


def make_short_config(name, encoders, **changes):
    return make_config(
        name,
        "tiny",
        {"text.encoder.name": encoders[name], "training.steps": 3, "training.batch_size": 4}
        | changes,
    )


def test_the_audit_lists_every_take_and_unchanged_shards_are_reused(corpus, tmp_path):
    source = shutil.copytree(corpus / "upright", tmp_path / "source")
    first, second, third, *other_paths = sorted(source.glob("*.bvh"))
    first.write_text(first.read_text().replace("Frames: ", "Frames: 1"))
    second.write_text(second.read_text().replace("\n0.00000 ", "\nnan ", 1))
    third.with_suffix(".wav").unlink()
    original = storage.list_files(storage.resolve_path(source))
    assert prepare_dataset(source, tmp_path / "data").reused_count == 0
    assert storage.list_files(storage.resolve_path(source)) == original

    with open(tmp_path / "data/audit.csv") as file:
        audit = [(row["status"], row["reason"]) for row in csv.DictReader(file)]
    assert [status for status, _ in audit] == [
        "repaired",
        "skipped",
        "skipped",
        *["ok"] * len(other_paths),
    ]
    assert (
        "header declares" in audit[0][1]
        and "contains nan" in audit[1][1]
        and "no audio" in audit[2][1]
    )

    second_result = prepare_dataset(source, tmp_path / "data", offsets={other_paths[0].stem: 0.5})
    assert (
        second_result.reused_count == len(other_paths)
        and second_result.dataset.manifest.takes[3].offset == 0.5
    )
    with pytest.raises(InputError, match="inside the source"):
        prepare_dataset(source, source / "data")


@pytest.mark.parametrize("name", [pytest.param("semgest", marks=pytest.mark.long), "stargate"])
def test_ranks_keep_equal_weights_when_one_has_no_labels_or_words(data, encoders, tmp_path, name):
    class RecordingGenerator(get_generator_class(name)):
        def standardize(self, batch, vocabulary):
            rank = torch.distributed.get_rank()
            assert "MASTER_PORT" not in os.environ  # The rendezvous opened no TCP port.
            if rank == 1:
                batch = batch | {
                    key: torch.full_like(batch[key], -1)
                    for key in ("emotion", "words")
                    if key in batch
                }
            weights = hashlib.sha256(
                b"".join(p.detach().numpy().tobytes() for p in self.parameters())
            ).hexdigest()
            if torch.is_grad_enabled():
                with open(tmp_path / f"rank{rank}", "a") as file:
                    print(
                        weights,
                        bool((batch["emotion"] >= 0).any()),
                        batch["first"].tolist(),
                        file=file,
                    )
            return super().standardize(batch, vocabulary)

    training = TrainingRun(
        name,
        make_short_config(name, encoders),
        open_dataset(data),
        storage.resolve_path(tmp_path / "run"),
        Placement(2),
        model_class=RecordingGenerator,
    )
    training.fit()
    ranks = [
        [line.split(" ", 2) for line in (tmp_path / f"rank{rank}").read_text().splitlines()]
        for rank in (0, 1)
    ]
    weights, has_labels, windows = (
        [[line[field] for line in rank] for rank in ranks] for field in range(3)
    )
    stages = [stage.name for stage in training.generator.stages()]
    assert weights[0] == weights[1] and len(set(weights[0])) == 3 * len(stages)
    assert list(map(set, has_labels)) == [{"True"}, {"False"}] and windows[0] != windows[1]
    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [row["stage"] for row in rows if row["step"] == 3 and row["val_loss"] > 0] == stages
    assert gestures.load(tmp_path / "run").speakers == ("leaning", "open", "upright")


def test_one_worker_and_two_make_the_same_update_in_every_stage(tmp_path):
    deterministic_settings = {
        "history.dropout": 0,
        "history.noise": 0,
        "text.dropout": 0,
        "pose.mirror": 0,
        "training.precision": "float32",
    }
    generators = {
        name: build_generator(name, changes=deterministic_settings) for name in GENERATORS
    }
    cases = []
    for generator in generators.values():
        for stage in generator.stages():
            batch = make_random_batch(generator, stage, size=4)
            batch["emotion"][:3], batch["words"][:2] = -1, -1  # Rank 0 has no labels and no text.
            cases.append((generator, stage.name, batch, make_vocabulary(generator)))

    def compute_updates(rank, world_size):
        from unittest import mock

        def make_identical_noise(like):
            return torch.arange(like[0].numel()).sin().view_as(like[0]).expand_as(like)

        results = []
        with mock.patch.multiple(
            torch,
            randn_like=make_identical_noise,
            randint=lambda _, size, **__: torch.full(size, 500),
        ):
            for generator, name, batch, words in cases:
                stage = next(stage for stage in generator.stages() if stage.name == name)
                original = {key: value.clone() for key, value in generator.state_dict().items()}
                trainer = StageTrainer(
                    generator, stage, words, wrap_in_ddp if world_size > 1 else None
                )
                rank_batch = {key: values.chunk(world_size)[rank] for key, values in batch.items()}
                trainer.step(rank_batch, 0.5, rank)
                gradient = torch.cat([p.grad.flatten() for p in trainer.parameters.values()])
                change = torch.cat(
                    [
                        (p.detach() - original[key]).flatten()
                        for key, p in trainer.parameters.items()
                    ]
                )
                results.append((gradient, change))
                assert trainer.step(rank_batch, 0.5, rank)  # The second step reuses DDP's buckets.
                generator.load_state_dict(original)
        return results

    def run_worker():
        rank = ray.train.get_context().get_world_rank()
        torch.save(compute_updates(rank, 2), tmp_path / f"{rank}.pt")

    TorchTrainer(
        run_worker,
        torch_config=BackendConfig(),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path)),
    ).fit()
    for (gradient, change), (ddp_gradient, ddp_change) in zip(
        compute_updates(0, 1), torch.load(tmp_path / "1.pt"), strict=True
    ):
        torch.testing.assert_close(ddp_gradient, gradient, atol=1e-6, rtol=1e-3)
        is_significant = (
            gradient.abs() > 1e-6
        )  # Adam's first step is the gradient's sign, so rounding decides the rest.
        torch.testing.assert_close(
            ddp_change[is_significant], change[is_significant], atol=1e-5, rtol=0
        )


def test_fine_tuning_adds_speakers_and_a_changed_command_is_refused(data, encoders, tmp_path):
    dataset = open_dataset(data)
    initial_generator = build_generator(
        "stargate",
        encoder=encoders["stargate"],
        skeleton=dataset.skeleton,
        data=dataset.read_take(dataset.usable_entries[0].id),
    )
    source = save_generator(tmp_path / "source", "stargate", initial_generator)
    config = make_short_config("stargate", encoders, **{"training.learning_rate": 1e-6})
    train_generator("stargate", config, data, tmp_path / "tuned", init=source)
    original, fine_tuned = gestures.load(source), gestures.load(tmp_path / "tuned")
    assert fine_tuned.speakers == ("leaning", "open", "upright", *original.speakers)
    torch.testing.assert_close(
        fine_tuned.generator.decoder.state_dict(),
        original.generator.decoder.state_dict(),
        atol=1e-4,
        rtol=0,
    )
    torch.testing.assert_close(
        fine_tuned.generator.style.speakers.weight[3:],
        original.generator.style.speakers.weight,
        atol=1e-4,
        rtol=0,
    )

    longer_config = config.override({"training.minutes": 9})
    assert train_generator(
        "stargate", longer_config, data, tmp_path / "tuned", init=source
    ).exists()
    with pytest.raises(InputError, match="chunk_frames was 15 and is now 10"):
        train_generator(
            "stargate", config.override({"chunk_frames": 10}), data, tmp_path / "tuned", init=source
        )
    with pytest.raises(InputError, match="dataset.fingerprint was"):
        train_generator(
            "stargate",
            config.override({"data.speakers": ["open"]}),
            data,
            tmp_path / "tuned",
            init=source,
        )


def test_a_non_finite_loss_never_replaces_a_valid_checkpoint(data, encoders, tmp_path):
    class DivergingGenerator(get_generator_class("stargate")):
        call_count = 0

        def compute_loss(self, batch):
            self.call_count += self.training
            return {
                name: term + (torch.inf if self.call_count > 5 else 0)
                for name, term in super().compute_loss(batch).items()
            }

    config = make_short_config("stargate", encoders, **{"training.steps": 48})
    with pytest.raises(InputError, match="stopped being finite by step 25"):
        TrainingRun(
            "stargate",
            config,
            open_dataset(data),
            storage.resolve_path(tmp_path),
            Placement(),
            model_class=DivergingGenerator,
        ).fit()
    assert [path.name[:14] for path in tmp_path.glob("stages/motion/*")] == ["step-000000004"]


def test_an_exception_in_the_loss_fails_at_once_with_its_traceback(data, encoders, tmp_path):
    class RaisingGenerator(get_generator_class("stargate")):
        def compute_loss(self, batch):
            with open(tmp_path / "calls", "a") as file:
                file.write("x")
            return batch["no_such_key"]

    config, run_directory = (
        make_short_config("stargate", encoders),
        storage.resolve_path(tmp_path / "run"),
    )
    training = TrainingRun(
        "stargate",
        config,
        open_dataset(data),
        run_directory,
        Placement(),
        model_class=RaisingGenerator,
    )
    with pytest.raises(
        TrainingCodeError, match=r"(?s)raised KeyError.*Traceback.*, in compute_loss"
    ):
        training.fit()
    assert (tmp_path / "calls").read_text() == "x"


def test_links_and_copies_are_prepared_once_and_listed_in_the_audit(corpus, tmp_path):
    source = tmp_path / "source"
    (source / "007").mkdir(parents=True)
    for path in corpus.glob(f"upright/{next(corpus.glob('upright/*.bvh')).stem}.*"):
        shutil.copy(path, source / "007" / f"a{''.join(path.suffixes)}")
    (source / "latest").symlink_to("007")
    (source / "loop").symlink_to(".")
    backup = shutil.copytree(source / "007", source / "backup") / "a.bvh"
    backup.write_bytes(backup.read_bytes().replace(b"\n", b"\r\n"))
    assert [
        entry.id for entry in prepare_dataset(source, tmp_path / "data").dataset.usable_entries
    ] == ["007/a"]
    with open(tmp_path / "data/audit.csv") as file:
        assert {row["id"]: row["reason"] for row in csv.DictReader(file)} == {
            "007/a": "",
            "backup/a": "it is a duplicate of 007/a",
            "latest/a": "it is a duplicate of 007/a",
        }


def test_every_job_refuses_a_locked_output_directory(corpus, data, encoders, tmp_path):
    dataset = open_dataset(data)
    generator = build_generator("stargate", skeleton=dataset.skeleton, changes={"audio_only": True})
    model_directory = save_generator(tmp_path / "model", "stargate", generator)
    sweep = SweepFile.parse({"generator": "stargate", "space": {"chunk_frames": [10]}})
    output_directory = tmp_path / "out"
    with lock_output_directory(storage.resolve_path(output_directory)):
        for job in (
            partial(prepare_dataset, corpus),
            partial(train_generator, "stargate", make_short_config("stargate", encoders), data),
            partial(run_sweep, sweep, data),
            partial(evaluate, [model_directory], data),
        ):
            with pytest.raises(InputError, match="is locked by another gestures command"):
                job(output_directory)
    assert not output_directory.exists()


@pytest.mark.long
def test_an_optuna_sweep_ranks_its_trials_and_can_be_extended(data, tmp_path):
    settings = {"audio_only": True, "training.steps": 4, "training.batch_size": 4}
    space = {
        "training.learning_rate": {"log_uniform": [1e-4, 1e-2]},
        "graph.channels": [[4], [4, 4]],
    }
    sweep = {
        "generator": "stargate",
        "preset": "tiny",
        "settings": settings,
        "space": space,
        "extractor_steps": 5,
        "early_stopping": {"rungs": 1},
    }
    (first,) = run_sweep(SweepFile.parse(sweep | {"trials": 1}), data, tmp_path)
    modification_time = (tmp_path / "trials/0000/model/model.json").stat().st_mtime_ns
    best, other = run_sweep(SweepFile.parse(sweep | {"trials": 2}), data, tmp_path)
    assert first in (best, other) and best.values != other.values and best.fgd < other.fgd
    assert (tmp_path / "trials/0000/model/model.json").stat().st_mtime_ns == modification_time
    assert (
        gestures.load(tmp_path / "best").generator.config.training.learning_rate
        == best.values["training.learning_rate"]
    )


def test_too_few_chunks_and_missing_gpus_are_refused(data, encoders, tmp_path):
    with pytest.raises(InputError, match="too few chunks for --workers 500"):
        train_generator(
            "stargate", make_short_config("stargate", encoders), data, tmp_path, Placement(500)
        )
    with pytest.raises(InputError, match="need 999 CPU and 999 GPU, and the cluster has"):
        resources.wait_for_workers(Placement(999, "gpu", timeout=0))


@pytest.mark.parametrize("release", ["beat2", "beat"])
def test_models_train_on_real_recordings_and_generate_for_new_audio(
    samples, encoders, tmp_path, release
):
    """Ray Data prepares them. The steps run here, because Ray Train's start-up is tested above."""
    split = tmp_path / "split.csv" if release == "beat" else None
    if split:
        official_dataset = prepare_dataset(samples / release, tmp_path / "data").dataset
        with pytest.raises(InputError, match="has no training takes"):
            train_generator(
                "stargate",
                make_short_config("stargate", encoders),
                official_dataset.root,
                tmp_path / "run",
            )
        split.write_text("id,type\n2_scott_0_1_1,train\n")
    dataset = prepare_dataset(samples / release, tmp_path / "data", split=split).dataset
    for name in GENERATORS:
        training = TrainingRun(
            name,
            make_short_config(name, encoders),
            dataset,
            storage.resolve_path(tmp_path / name),
            Placement(),
        )
        generator, cache = training.generator, training.load_features()
        set_statistics(generator, cache.load_statistics())
        words = cache.vocabulary
        for stage in generator.stages():
            batch = {
                key: torch.tensor(values)
                for key, values in cache.create_sampler(generator, stage, "train")
                .sample_evenly(4)
                .items()
            }
            if "words" in batch:
                batch["words"] = find_vocabulary_rows(words, batch["words"])
            assert StageTrainer(generator, stage, words["vectors"]).step(batch, 0.5)
        model = gestures.load(save_generator(tmp_path / name, name, generator))
        for audio, transcript, seconds in (
            ("2_scott_0_4_4.wav", samples / "speech/2_scott_0_4_4.TextGrid", 67),
            ("2_scott_0_5_5.wav", None, 77),
        ):
            gestures.write_motion(
                model.generate(samples / "speech" / audio, transcript), tmp_path / "out.bvh"
            )
            names, positions, fps = read_reference_positions(tmp_path / "out.bvh")
            assert sorted(names) == sorted(dataset.skeleton.names) and len(positions) == round(
                seconds * fps
            )
            head, foot = (
                positions[:, names.index(joint), 1].mean()
                for joint in (
                    ("head", "left_ankle") if release == "beat2" else ("Head", "LeftFoot")
                )
            )
            assert np.isfinite(positions).all() and 130 < head - foot < 175
