"""The parts of sweeps, tracking and cluster files that need no cluster."""

import json
import os
import pty
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import scipy.linalg
import torch
import yaml

from gestures import InputError
from gestures.common import storage
from gestures.common.settings import read_settings_file
from gestures.evaluation.metrics.fgd import compute_frechet_distance
from gestures.jobs.tune.sweep_file import read_sweep
from gestures.models.registry import make_config
from gestures.models.serialization import encode_tensors
from gestures.models.windows import Window
from gestures.training import metrics, wandb_sink
from gestures.training.trainer import StageTrainer
from gestures.training.window_sampling import FeatureSegment, WindowSampler
from tests.support import build_generator, make_random_batch, make_vocabulary

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tune_configs/*.yaml")), ids=lambda path: path.stem
)
def test_every_shipped_sweep_varies_real_settings(path):
    sweep = read_sweep(path)
    for key, dimension in sweep.space.items():
        assert sweep.build_config({key: dimension.example_values[0]}) != sweep.build_config(
            {key: dimension.example_values[-1]}
        )


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_config_loads(path):
    values = read_settings_file(path)
    assert make_config(path.stem.split("-")[0], values.pop("preset"), values).data.speakers


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("space: {loss.lambda: [1]}", "unknown setting loss.lambda"),
        ("space: {loss: {lambda_joint: [1, -1]}}", "loss.lambda_joint: Input should be greater"),
        ("space: {loss.velocity: {log_uniform: [0, 1]}}", "above zero"),
        ("space: {loss.velocity: {uniform: [0, 1]}}\nsearch: grid", "a grid needs a list"),
        ("space: {data.speakers: [[1], [2]]}", "different data"),
        ("space: {seed_frames: [4]}\ntrails: 3", "trails: unknown key"),
    ],
)
def test_an_invalid_sweep_is_refused_before_it_starts(tmp_path, text, cause):
    (tmp_path / "sweep.yaml").write_text(f"generator: semgest\n{text}")
    with pytest.raises(InputError, match=cause):
        read_sweep(tmp_path / "sweep.yaml")


@pytest.mark.parametrize(
    ("name", "change", "module"),
    [
        ("semgest", {"loss.lambda_joint": 50}, "prior_decoder"),
        ("semgest", {"diffusion.beta_start": 2e-3}, "denoiser"),
        ("semgest", {"diffusion.beta_end": 4e-3}, "denoiser"),
        ("semgest", {"chunk_frames": 34}, "prior_decoder"),
        ("stargate", {"chunk_frames": 10, "sequence_chunks": 6}, "decoder"),
    ],
)
def test_swept_settings_change_what_base_learns(name, change, module):
    def train_one_step(changes):
        generator, reference = build_generator(name, "base", changes), build_generator(name, "base")
        initial_weights = {
            key: value
            for key, value in reference.state_dict().items()
            if value.shape == generator.state_dict()[key].shape
        }
        generator.load_state_dict(initial_weights, strict=False)
        stage = generator.stages()[-1]
        full_batch = make_random_batch(
            reference, reference.stages()[-1]
        )  # The same data, truncated below.
        batch = {
            key: full_batch[key][:, : values.shape[1]] if values.ndim > 1 else values
            for key, values in make_random_batch(generator, stage).items()
        }
        StageTrainer(generator, stage, make_vocabulary(generator)).step(batch, 0.5)
        return torch.nn.utils.parameters_to_vector(generator.get_submodule(module).parameters())

    assert (
        train_one_step({}).equal(train_one_step({}))
        and (train_one_step({}) - train_one_step(change)).abs().max() > 1e-4
    )


@pytest.mark.parametrize(
    "change",
    [
        {"loss.lambda_joint": 50},
        {"diffusion.beta_end": 4e-3},
        {"layers.decoder": 2},
        {"history.noise": 0},
    ],
)
def test_ignored_settings_do_not_affect_a_shared_stage(change):
    first, second = build_generator("semgest"), build_generator("semgest", changes=change)
    for first_stage, second_stage in zip(first.stages()[:3], second.stages(), strict=False):
        assert any(f"{next(iter(change))}.".startswith(f"{key}.") for key in first_stage.ignores)
        trainers = (
            StageTrainer(first, first_stage, make_vocabulary(first)),
            StageTrainer(second, second_stage, make_vocabulary(second)),
        )
        for trainer in trainers:
            trainer.step(make_random_batch(first, first_stage), 0.5)
        torch.testing.assert_close(
            *(trainer.get_ema_state_dict() for trainer in trainers), atol=0, rtol=0
        )


def test_a_later_training_length_overrides_an_earlier_one():
    sweep = read_sweep(ROOT / "tune_configs/semgest-betas.yaml", {"training.steps": 40})
    assert (sweep.build_config({}).training.minutes, sweep.build_config({}).training.steps) == (
        None,
        40,
    )
    assert sweep.build_config({"training.epochs": 2}).training.steps is None


def test_the_frechet_distance_agrees_with_scipys_matrix_root():
    rng = np.random.default_rng(0)
    first, second = (
        rng.normal(size=(200, 6)),
        rng.normal(1, 2, (150, 6)) @ rng.normal(size=(6, 6)),
    )
    a, b = np.cov(first.T), np.cov(second.T)
    expected = ((first.mean(0) - second.mean(0)) ** 2).sum() + np.trace(
        a + b - 2 * scipy.linalg.sqrtm(a @ b).real
    )
    assert compute_frechet_distance(torch.tensor(first), torch.tensor(second)) == pytest.approx(
        expected
    )
    assert compute_frechet_distance(
        torch.tensor(first[:3]), torch.tensor(first[:3])
    ) == pytest.approx(0, abs=1e-5)


def test_windows_stay_inside_their_segment_and_a_new_seed_reshuffles_them(tmp_path):
    segments = []
    for index in range(40):
        poses = 1000 * index + torch.arange(50.0 + index)[:, None]
        (tmp_path / str(index)).write_bytes(
            encode_tensors({"poses": poses, "emotion": torch.zeros(len(poses))})
        )
        segments.append(FeatureSegment(str(tmp_path / str(index)), index, len(poses)))
    sampler = WindowSampler(segments, Window(30, 20, 0, 0, 0), {}, ("poses",), seed=1)

    def sample_epoch(sampler):
        return np.concatenate(
            [
                block["poses"][..., 0]
                for group_index in range(sampler.groups_per_epoch)
                for block in sampler.sample_group(group_index)
            ]
        )

    windows = sample_epoch(sampler)
    assert (np.diff(windows) == 1).all() and set(windows[:, 0] // 1000) == set(range(40))
    assert len(set(windows[:16, 0] // 1000)) > 6
    assert np.array_equal(windows, sample_epoch(sampler)) and not np.array_equal(
        windows, sample_epoch(replace(sampler, seed=2))
    )


@pytest.mark.slow
def test_metrics_are_written_when_wandb_is_unreachable(tmp_path, monkeypatch, caplog):
    import wandb

    key = "k" * 40
    for name, value in {
        "MODE": "online",
        "BASE_URL": "http://127.0.0.1:9",
        "API_KEY": key,
        "DIR": str(tmp_path),
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setattr(wandb_sink, "_TIMEOUT_SECONDS", 2)
    try:
        with metrics.MetricsLogger(
            storage.resolve_path(tmp_path / "run"),
            metrics.RunInfo("id", "run", {}),
            wandb_sink.WandbSink("tests"),
            None,
        ) as metrics_logger:
            metrics_logger.log({"stage": "one", "step": 1, "loss": 2.0}, is_checkpoint=True)
            metrics_logger.write_files(include_plot=True)
    finally:
        wandb.teardown()
    assert metrics.read_metrics(storage.resolve_path(tmp_path / "run")) == [
        {"stage": "one", "step": 1, "loss": 2.0}
    ]
    assert (tmp_path / "run/loss.png").exists()
    assert "training continues without it" in caplog.text and key not in caplog.text


def test_wandb_without_a_key_warns_and_never_prompts_in_a_terminal(tmp_path):
    script = """
from gestures.training.wandb_sink import RunInfo, WandbSink
sink = WandbSink("tests")
print("training starts")
sink.log(RunInfo("id", "run", {}), {"stage": "one", "step": 1})
"""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB_", "NETRC"))}
    environment |= {"HOME": str(tmp_path), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    controller, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    subprocess.run(
        [sys.executable, "-c", script],
        env=environment,
        cwd=tmp_path,
        timeout=60,
        check=True,
        **streams,
    )
    os.close(terminal)
    with open(controller, "rb", buffering=0) as screen:
        warning, initial_weights = screen.read(4096).decode().splitlines()
    assert "no API key is configured" in warning and initial_weights == "training starts"


def test_the_launcher_file_matches_rays_schema():
    import ray

    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load((ROOT / "cluster/aws.yaml").read_text()), schema)


@pytest.mark.parametrize("kind", ["rayjob", "rayservice"])
def test_the_kubernetes_files_match_kuberays_schemas(kind):
    if "KUBERAY_CRDS" not in os.environ:
        pytest.skip("KUBERAY_CRDS does not name KubeRay's ray-operator/config/crd/bases")

    def forbid_unknown_fields(schema):
        """Kubernetes drops unknown fields silently, which would hide a misspelt one."""
        if not isinstance(schema, dict):
            return schema
        restriction = (
            {"additionalProperties": False} if "properties" in schema and "type" in schema else {}
        )
        return restriction | {key: forbid_unknown_fields(value) for key, value in schema.items()}

    definition = yaml.safe_load(
        (Path(os.environ["KUBERAY_CRDS"]) / f"ray.io_{kind}s.yaml").read_text()
    )
    version = next(version for version in definition["spec"]["versions"] if version["name"] == "v1")
    jsonschema.validate(
        yaml.safe_load((ROOT / f"cluster/{kind}.yaml").read_text()),
        forbid_unknown_fields(version["schema"]["openAPIV3Schema"]),
    )
