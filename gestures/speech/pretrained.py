"""Download and loading of pretrained models, and the default aligner and speech recognizer."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gestures.common.errors import StorageError

_COMMON_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")
# Checkpoints often omit wav2vec 2.0's training mask and BERT's pooler. Neither is used here.
_UNUSED_KEYS = re.compile(r"masked_spec_embed$|^pooler\.")


def download_model(name: str, files: Sequence[str], hint: str, revision: str | None = None) -> Path:
    """Return the cache directory of a Hugging Face repository. Only missing `files` are fetched."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        for file in files:
            path = try_to_load_from_cache(name, file, revision=revision)
            if not isinstance(path, str):
                path = hf_hub_download(name, file, revision=revision)
    except Exception as error:  # The Hub client propagates errors from several HTTP libraries.
        raise StorageError(
            f"the model {name} is not a directory, and could not be downloaded "
            f"({type(error).__name__}); {hint} with network access"
        ) from None
    return Path(str(path)).parent


class PretrainedModel(NamedTuple):
    environment_variable: str  # Selects another repository, or a directory.
    default_name: str
    files: Sequence[str]

    @property
    def name(self) -> str:
        return os.environ.get(self.environment_variable) or self.default_name

    def get_directory(self) -> Path:
        name = self.name
        if os.path.isdir(name):
            if missing_files := [file for file in self.files if not Path(name, file).exists()]:
                raise StorageError(
                    f"{self.environment_variable} names {name}, which has no {missing_files[0]}"
                )
            return Path(name).absolute()
        hint = f"set {self.environment_variable} to a directory, or run `gestures download speech`"
        return download_model(name, self.files, hint)


ALIGNER = PretrainedModel(
    "GESTURES_ALIGNER", "facebook/wav2vec2-base-960h", (*_COMMON_FILES, "vocab.json")
)
# The smallest Whisper that is reliable for non-English speech, and the largest that suits a CPU.
WHISPER = PretrainedModel(
    "GESTURES_WHISPER",
    "openai/whisper-small",
    (*_COMMON_FILES, "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
)


def load_pretrained_strict(model_class: Any, source: str | Path, **options: Any) -> Any:
    """Call `from_pretrained` in float32, and raise `ValueError` if `source` lacks any weight.

    `transformers` would initialize the missing weights randomly.
    """
    import torch

    model, loading_info = model_class.from_pretrained(
        source, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **options
    )
    missing_keys = [key for key in loading_info["missing_keys"] if not _UNUSED_KEYS.search(key)]
    if missing_keys:
        raise ValueError(f"missing keys: {', '.join(sorted(missing_keys))}")
    return model


def load_speech_model(class_name: str, directory: Path, device: str) -> Any:
    """Load the `transformers` class `class_name` from `directory`, in float32 on `device`."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = load_pretrained_strict(getattr(transformers, class_name), directory)
    except (ValueError, OSError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise StorageError(f"{directory}: cannot be loaded as {class_name} ({cause})") from None
    return model.eval().to(device)
