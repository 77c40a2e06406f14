"""Bundles: model directories that include their text encoder, and so load without a network."""

from pathlib import Path

from upath import UPath

from gestures.common import storage
from gestures.models.serialization import copy_model, find_model
from gestures.speech.text_encoder.word_embeddings import TextEncoder

_ENCODER_DIRECTORY = "text_encoder"
_MANIFEST_FILE = "bundle.json"
_FORMAT_VERSION = 1
_ENCODER_SUFFIXES = (".json", ".safetensors", ".txt")


def create_bundle(model: storage.Location, destination: storage.Location | None = None) -> UPath:
    """Copy the text encoder into the model's directory, or into a copy of it at `destination`.

    Return the directory that contains the bundle.
    """
    model_directory, metadata = find_model(model)
    output_directory = model_directory if destination is None else storage.resolve_path(destination)
    if metadata.text_encoder:
        source = resolve_text_encoder(model_directory, metadata.text_encoder).get_directory()
        target = output_directory / _ENCODER_DIRECTORY
        names = sorted(
            path.name
            for path in source.iterdir()
            if path.suffix in _ENCODER_SUFFIXES and path.name != _MANIFEST_FILE
        )
        storage.remove_file(target / _MANIFEST_FILE)
        for name in names:
            storage.write_bytes(target / name, (source / name).read_bytes())
        manifest = {"encoder": metadata.text_encoder.model_dump(mode="json"), "files": names}
        storage.write_json(target / _MANIFEST_FILE, {"format_version": _FORMAT_VERSION, **manifest})
    if output_directory != model_directory:
        copy_model(model_directory, output_directory)
    return output_directory


def resolve_text_encoder(model_directory: UPath, encoder: TextEncoder) -> TextEncoder:
    """Return the copy of `encoder` in `model_directory` if there is one, or else `encoder`."""
    encoder_directory = model_directory / _ENCODER_DIRECTORY
    if not storage.exists(encoder_directory / _MANIFEST_FILE):
        return encoder
    manifest = storage.read_versioned_json(encoder_directory / _MANIFEST_FILE, _FORMAT_VERSION)
    if manifest.get("encoder") != encoder.model_dump(mode="json"):
        return encoder  # The model was retrained with a different encoder after it was bundled.
    local_path = str(encoder_directory)
    if storage.is_remote(encoder_directory):
        from gestures.common import cache

        def download_files(target: Path) -> None:
            for name in manifest["files"]:
                (target / Path(name).name).write_bytes(storage.read_bytes(encoder_directory / name))

        key = [local_path, storage.list_files(encoder_directory)]
        local_path = str(cache.get_or_build_directory("bundle", key, (), download_files))
    return encoder.model_copy(update={"name": local_path, "revision": None})
