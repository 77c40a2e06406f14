"""Records the model and options behind each result of a directory, for `generate --resume`."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from upath import UPath

from gestures.common import storage
from gestures.common.errors import InputError
from gestures.models.serialization import find_model
from gestures.pipeline.request import GenerationOptions

FORMAT_VERSION = 1

_RECORD_DIRECTORY = ".provenance"


def describe_options(
    run: str, options: GenerationOptions, files: dict[str, str | None]
) -> dict[str, Any]:
    """Return everything that affects a result, by flag. `files` maps flags to their paths."""
    _, metadata = find_model(run)
    names = ("speaker", "seed", "transcribe", "transcript_format")
    values = options.controls.model_dump(mode="json") | {n: getattr(options, n) for n in names}
    return {
        "the model": storage.compute_fingerprint([metadata.weights_sha256, metadata.config]),
        **{f"--{name.replace('_', '-')}": value for name, value in values.items()},
        **{flag: _hash_file(location) for flag, location in files.items()},
    }


def _hash_file(location: storage.Location | None) -> str | None:
    return hashlib.sha256(storage.read_bytes(location)).hexdigest()[:16] if location else None


@dataclass(frozen=True)
class Provenance:
    """One JSON record for each result. A result never exists beside another result's record."""

    output_directory: UPath
    options: dict[str, Any]  # From `describe_options`.

    def _get_record_path(self, output: storage.Location) -> UPath:
        name = (
            str(storage.resolve_path(output)).removeprefix(str(self.output_directory)).lstrip("/")
        )
        return self.output_directory / _RECORD_DIRECTORY / f"{name}.json"

    def write_result(self, output: str, transcript: str | None, data: bytes) -> None:
        options = self.options | {"--transcript": _hash_file(transcript)}
        storage.remove_file(storage.resolve_path(output))
        record = {"format_version": FORMAT_VERSION, "options": options}
        storage.write_json(self._get_record_path(output), record)
        storage.write_bytes(output, data)

    def check_results(self, transcripts: dict[str, str | None], extension: str) -> Sequence[str]:
        """Raise `InputError` if an existing result of this `extension` had other options.

        `transcripts` maps the existing outputs that this command would skip to their transcripts.
        Returns those outputs that have no record.
        """
        record_directory = self.output_directory / _RECORD_DIRECTORY
        unchecked = {str(self._get_record_path(output)): output for output in transcripts}
        for name in storage.list_files(record_directory):
            result_path = self.output_directory / name.removesuffix(".json")
            expected = self.options
            if output := unchecked.pop(str(record_directory / name), None):
                expected = expected | {"--transcript": _hash_file(transcripts[output])}
            elif result_path.suffix != f".{extension}" or not storage.exists(result_path):
                continue
            stored = storage.read_versioned_json(record_directory / name, FORMAT_VERSION)["options"]
            if differences := [
                f"{key} was {stored[key]} and is now {value}"
                for key, value in expected.items()
                if stored.get(key, value) != value
            ]:
                raise InputError(
                    f"{result_path}: was generated differently ({'; '.join(differences)}); "
                    "omit --resume to replace the results, or choose another -o"
                )
        return list(unchecked.values())
