"""Downloads BEAT or BEAT2 from the Hugging Face Hub."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, snapshot_download

from gestures.common.errors import InputError
from gestures.corpus.sources import beat
from gestures.corpus.speakers import match_speaker

# For each release: its repository, its English directory, and the suffixes that `prepare` reads.
RELEASES = {
    "beat": ("H-Liu1997/BEAT", beat.BEAT_DIRECTORY, {".bvh", ".wav", ".TextGrid", ".csv", ".txt"}),
    "beat2": ("H-Liu1997/BEAT2", beat.BEAT2_DIRECTORY, {".npz", ".wav", ".TextGrid", ".txt"}),
}


def download_release(
    release: str,
    output_directory: Path,
    speakers: Sequence[str] = (),
    repository: str | None = None,
) -> int:
    """Download the takes of `speakers`, skipping complete files. Return the number of takes."""
    default_repository, english_directory, suffixes = RELEASES[release]
    repository = repository or default_repository
    try:
        paths = [
            path
            for path in map(PurePosixPath, HfApi().list_repo_files(repository, repo_type="dataset"))
            if english_directory in path.parts
        ]
        take_paths = [
            path
            for path in paths
            if path.suffix in suffixes and beat.TAKE_NAME_PATTERN.fullmatch(path.stem)
        ]
        if not take_paths:
            raise InputError(
                f"{repository}: has no {english_directory} takes; "
                "specify another repository with --repository"
            )
        available_speakers = {beat.get_speaker(path.stem) for path in take_paths}
        selected_speakers = {
            match_speaker(name, available_speakers) for name in speakers
        } or available_speakers
        take_paths = [
            path for path in take_paths if beat.get_speaker(path.stem) in selected_speakers
        ]
        patterns = {
            f"{path.parent}/{beat.get_speaker(path.stem)}_*{path.suffix}" for path in take_paths
        }
        patterns |= {str(path) for path in paths if path.name == beat.BEAT2_SPLIT_FILE}
        snapshot_download(
            repository,
            repo_type="dataset",
            local_dir=output_directory,
            allow_patterns=sorted(patterns),
        )
        if missing_paths := [path for path in take_paths if not (output_directory / path).exists()]:
            raise InputError(
                f"{repository}: {len(missing_paths)} files were not downloaded; "
                "run the command again"
            )
    except InputError:
        raise
    # `huggingface_hub` propagates the exceptions of several HTTP libraries.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{repository}: the download failed ({type(error).__name__}: {cause})"
        ) from None
    return len({path.stem for path in take_paths})
