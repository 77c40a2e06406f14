"""Saves and loads a model directory: weights and JSON metadata. Loading needs no dataset."""

import hashlib
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError, add_error_context
from gestures.common.settings import Settings
from gestures.models.config import GeneratorConfig
from gestures.models.generator import IS_LOADING_WEIGHTS, DatasetMetadata, Generator, Tensors
from gestures.models.migrations import parse_stored_config
from gestures.models.registry import get_generator_class
from gestures.speech.text_encoder.word_embeddings import TextEncoder

FORMAT_VERSION = 1
METADATA_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
MODEL_SUBDIRECTORY = "model"  # The subdirectory of a run that contains its model.


class ModelMetadata(Settings):
    """The content of `model.json`."""

    format_version: int = FORMAT_VERSION
    generator: str
    config: dict[str, Any]
    text_encoder: TextEncoder | None  # Pinned to the revision that training used.
    trained_on: dict[str, Any]
    weights_sha256: str
    cast: DatasetMetadata

    def get_fine_tuning_config(self, generator_name: str) -> GeneratorConfig:
        """Return the stored config without its `data` selection, which fine-tuning replaces."""
        if generator_name != self.generator:
            raise InputError(f"--init names a {self.generator} model, not a {generator_name} one")
        return parse_stored_config(get_generator_class(generator_name), self.config | {"data": {}})


def encode_tensors(tensors: Tensors) -> bytes:
    return safetensors.torch.save(
        {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    )


def decode_tensors(data: bytes, sha256: str | None = None) -> Tensors:
    if sha256 and hashlib.sha256(data).hexdigest() != sha256:
        raise InputError("is damaged or incomplete: its SHA-256 checksum does not match")
    try:
        return safetensors.torch.load(data)
    except SafetensorError as error:
        raise InputError(f"is damaged ({error})") from None


def read_tensors(path: UPath, sha256: str | None = None) -> Tensors:
    data = storage.read_bytes(path)
    with add_error_context(path):
        return decode_tensors(data, sha256)


def save_model(
    directory: UPath,
    generator_name: str,
    generator: Generator,
    text_encoder: TextEncoder | None,
    trained_on: dict[str, Any],
) -> None:
    """Write the metadata file last, because its presence marks the directory as complete."""
    weights = encode_tensors(generator.state_dict())
    metadata = ModelMetadata(
        generator=generator_name,
        config=generator.config.model_dump(mode="json"),
        text_encoder=text_encoder,
        trained_on=trained_on,
        weights_sha256=hashlib.sha256(weights).hexdigest(),
        cast=generator.dataset_metadata,
    )
    storage.remove_file(directory / METADATA_FILE)
    storage.write_bytes(directory / WEIGHTS_FILE, weights)
    storage.write_json(directory / METADATA_FILE, metadata.model_dump(mode="json"))


def copy_model(source: UPath, destination: UPath) -> None:
    storage.remove_file(destination / METADATA_FILE)
    for name in (WEIGHTS_FILE, METADATA_FILE):
        storage.write_bytes(destination / name, storage.read_bytes(source / name))


def find_model(location: storage.Location) -> tuple[UPath, ModelMetadata]:
    """Return the model directory and its metadata. `location` may also be a finished run."""
    root = storage.resolve_path(location)
    directory = next(
        (
            path
            for path in (root, root / MODEL_SUBDIRECTORY)
            if storage.exists(path / METADATA_FILE)
        ),
        None,
    )
    if directory is None:
        raise InputError(f"{location}: is not a model directory or a finished run")
    content = storage.read_versioned_json(directory / METADATA_FILE, FORMAT_VERSION)
    with add_error_context(directory / METADATA_FILE):
        return directory, ModelMetadata.parse(content)


def load_generator(
    location: storage.Location, model_class: type[Generator] | None = None
) -> tuple[Generator, ModelMetadata]:
    """Load a frozen generator in eval mode. `model_class` is for one that is not registered."""
    directory, metadata = find_model(location)
    with add_error_context(directory / METADATA_FILE):
        model_class = model_class or get_generator_class(metadata.generator)
        config = parse_stored_config(model_class, metadata.config)
        token = IS_LOADING_WEIGHTS.set(True)
        try:
            # Weight initialization must not advance the caller's RNG state.
            with torch.random.fork_rng(devices=[]):
                generator = model_class(config, metadata.cast)
        finally:
            IS_LOADING_WEIGHTS.reset(token)
    weights = read_tensors(directory / WEIGHTS_FILE, metadata.weights_sha256)
    try:
        generator.load_state_dict(weights)
    except RuntimeError:
        raise InputError(
            f"{directory}: its weights do not match the config in {METADATA_FILE}"
        ) from None
    return generator.eval().requires_grad_(False), metadata
