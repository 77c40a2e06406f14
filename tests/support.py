"""Small generators, takes and files for tests."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from functools import cache

import httpx
import numpy as np
import torch
from pymotion.io.bvh import BVH
from pymotion.ops.skeleton import fk

from gestures.common import storage
from gestures.corpus import synthetic
from gestures.models.features import compute_moments, extract_take_features, set_statistics
from gestures.models.generator import DatasetMetadata
from gestures.models.registry import get_generator_class, make_config
from gestures.models.serialization import save_model
from gestures.motion.formats.smplx import SKELETON

GENERATORS = ["semgest", "stargate"]
SPEAKERS = ("1_first", "2_second")


@cache
def get_synthetic_take(seed=0, sentences=2):
    return synthetic.make_take("upright", "neutral", sentences, np.random.default_rng(seed))


def build_generator(
    name, preset="tiny", changes=None, encoder=None, skeleton=SKELETON, word_width=24, data=None
):
    """An untrained generator. On the synthetic skeleton it has a synthetic take's statistics."""
    config = make_config(
        name, preset, (changes or {}) | ({"text.encoder.name": encoder} if encoder else {})
    )
    torch.manual_seed(0)
    generator = get_generator_class(name)(
        config, DatasetMetadata(skeleton=skeleton, speakers=SPEAKERS, word_width=word_width)
    )
    if data or skeleton is SKELETON:
        torch.manual_seed(0)
        _, sums = extract_take_features(
            data or get_synthetic_take(), generator.features, generator.poses
        )
        set_statistics(
            generator,
            sums
            | {
                "pivot": generator.poses.pivot,
                "words": compute_moments(torch.randn(50, word_width)),
            },
        )
    return generator


def save_generator(path, name, generator):
    save_model(storage.resolve_path(path), name, generator, generator.features.text, {})
    return path


def make_random_batch(generator, stage, size=2, labelled=True):
    """Return a raw batch of training windows, with word indices into `make_vocabulary`."""
    rng, window = torch.Generator().manual_seed(1), generator.get_window(stage.chunks)

    def make_noise(*shape):
        return torch.randn(size, *shape, generator=rng)

    batch = {
        name: make_noise(len(window.get_track_rows(0, track.rate)), track.channels)
        * generator.get_scaler(name).scale
        + generator.get_scaler(name).mean
        for name, track in generator.features.tracks.items()
    }
    words = torch.randint(-1, 8, (size, len(window.get_speech_frames(0))), generator=rng)
    return batch | {
        "poses": make_noise(len(window.get_pose_frames(0)), generator.poses.channels)
        * generator.poses.scale
        + generator.poses.mean,
        "words": words if labelled else torch.full_like(words, -1),
        "emotion": torch.full((size,), 3 if labelled else -1),
        "first": torch.arange(size) * 7,
        "speaker": torch.arange(size) % 2,
    }


def make_vocabulary(generator):
    return torch.randn(
        8, generator.dataset_metadata.word_width, generator=torch.Generator().manual_seed(2)
    )


def read_reference_positions(path):
    """Read the joint names, (frames, joints, 3) positions in file units and fps with pymotion."""
    file = BVH()
    file.load(str(path))
    local_rotations, translations, parents, offsets, _, _ = file.get_data()
    positions, _ = fk(local_rotations, translations[:, 0], offsets, parents)
    return list(file.data["names"]), positions, 1 / file.data["frame_time"]


def build_command(*arguments):
    return [sys.executable, "-m", "gestures", *map(str, arguments)]


def run_command(*arguments, timeout=500, **environment):
    return subprocess.run(
        build_command(*arguments),
        capture_output=True,
        text=True,
        timeout=timeout,
        env=os.environ | environment,
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def connect_to_server(process, port):
    """Return an HTTP client for a `gestures serve` process, once its models are ready."""
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)

    def is_ready():
        assert process.poll() is None, "the server exited"
        with contextlib.suppress(httpx.TransportError):
            return client.get("/openapi.json").status_code == 200

    wait_until(is_ready)
    return client
