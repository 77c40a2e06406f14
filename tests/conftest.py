import json
import os
from pathlib import Path

# Set before the libraries that read them are imported. No test may call an external address.
os.environ.update(
    HF_HUB_OFFLINE="1",
    AWS_EC2_METADATA_DISABLED="true",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)
os.environ.pop("RAY_ADDRESS", None)

import pytest
import torch
from safetensors.torch import save_file

from gestures.common import cache
from gestures.corpus import synthetic


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["GESTURES_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def samples():
    directory = Path(os.environ.get("GESTURES_SAMPLES", "unset"))
    if not directory.is_dir():
        pytest.skip("GESTURES_SAMPLES does not name a directory of real recordings")
    return directory


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """Small random text encoders in the file formats of the real ones, by generator."""
    import transformers
    from open_clip.transformer import TextTransformer

    torch.manual_seed(0)
    bert_directory, clip_directory = (
        tmp_path_factory.mktemp("bert"),
        tmp_path_factory.mktemp("clip"),
    )
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    transformers.BertTokenizer(
        {token: index for index, token in enumerate(tokens)}
    ).save_pretrained(bert_directory)
    sizes = {
        "hidden_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 24,
    }
    config = transformers.BertConfig(vocab_size=len(tokens), initializer_range=0.3, **sizes)
    transformers.BertModel(config).save_pretrained(bert_directory)

    text_config = {"width": 16, "heads": 2, "layers": 1}
    save_file(
        TextTransformer(**text_config, output_dim=24).state_dict(),
        clip_directory / "open_clip_model.safetensors",
    )
    (clip_directory / "open_clip_config.json").write_text(
        json.dumps({"model_cfg": {"embed_dim": 24, "text_cfg": text_config}})
    )
    return {"stargate": str(bert_directory), "semgest": str(clip_directory)}


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    synthetic.write_corpus(directory, repeat_count=1, sentence_count=2)
    return directory


@pytest.fixture(scope="session")
def model_directories(tmp_path_factory, encoders):
    """An untrained `tiny` model of each generator, with the statistics of a synthetic take."""
    from tests.support import GENERATORS, build_generator, save_generator

    root = tmp_path_factory.mktemp("models")
    return {
        name: save_generator(root / name, name, build_generator(name, encoder=encoders[name]))
        for name in GENERATORS
    }


@pytest.fixture(scope="module")
def ray_cluster():
    """The embedded cluster. It stops with the module, so that only one Ray runs at a time."""
    import ray

    from gestures.ray_utils import cluster

    cluster.connect_to_ray()
    yield ray.get_runtime_context().gcs_address
    ray.shutdown()


@pytest.fixture
def s3(monkeypatch):
    import s3fs

    from gestures.common import storage
    from tests.harness import S3Server

    server = S3Server()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(storage, "_reachable_buckets", set())
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    s3fs.S3FileSystem.clear_instance_cache()
    yield server
    server.close()
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GESTURES_CACHE", str(tmp_path / "cache"))
    cache._get_fallback_directory.cache_clear()
    return cache.get_root_directory()
