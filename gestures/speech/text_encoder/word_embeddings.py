"""Pretrained word embeddings from BERT or from CLIP's text model.

Each word is embedded without context, because a live stream has no future words and training
inputs must match those of generation.
"""

import inspect
import json
import math
import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from gestures.common.cache import compute_checksum
from gestures.common.errors import InputError
from gestures.common.settings import Settings
from gestures.speech.pretrained import download_model
from gestures.speech.text_encoder.text_models import (
    TEXT_MODELS,
    TensorDict,
    TextModel,
    TokenizeFunction,
    pack_words,
)

MIN_WEIGHT_BYTES_TO_COMPILE = 20 << 20  # A model with a smaller weights file is not compiled.
_TOKENS_PER_BATCH = 192  # The cost of attention is quadratic in this value.
_EXAMPLE_WORDS = ("up", "extraordinarily", "don't")


class TextEncoder(Settings):
    kind: Literal["bert", "clip"]
    name: str  # A Hugging Face repository, or a directory with the same files.
    revision: str | None = None

    def get_directory(self) -> Path:
        """Return the directory of the encoder's files, downloading any that are not cached."""
        if os.path.isdir(self.name):
            return Path(self.name)
        files = TEXT_MODELS[self.kind].files
        return download_model(self.name, files, "run `gestures download encoders`", self.revision)

    def pin_revision(self) -> TextEncoder:
        """Return a copy with an absolute path or a commit hash, which identifies the weights."""
        if os.path.isdir(self.name):
            return self.model_copy(update={"name": os.path.abspath(self.name)})
        return self.model_copy(update={"revision": self.get_directory().name})

    def load_tokenizer(self) -> TokenizeFunction:
        return _get_tokenizer(self)

    def embed(self, words: Sequence[str]) -> Tensor:
        """Return (len(words), width) float32 embeddings."""
        return self._embed_in_batches(words, _get_compiled_model(self) or _get_model(self, "cpu"))

    def to_pytorch(self, device: torch.device) -> TextEncoder:
        """Return a copy that runs uncompiled on `device`. It still returns CPU tensors."""
        return _PyTorchTextEncoder.parse(self.model_dump() | {"device": str(device)})

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def _embed_in_batches(
        self, words: Sequence[str], forward: Callable[[TensorDict], TensorDict]
    ) -> Tensor:
        if not words:
            return torch.zeros(0, self.get_width())
        tokens = list(map(self.load_tokenizer(), words))
        batch_count = math.ceil(sum(map(len, tokens)) / _TOKENS_PER_BATCH)
        batch_size = math.ceil(len(tokens) / batch_count)
        batches = (
            pack_words(tokens[i : i + batch_size], TEXT_MODELS[self.kind].is_causal)
            for i in range(0, len(tokens), batch_size)
        )
        return torch.cat([forward(batch)["vectors"] for batch in batches])

    def get_width(self) -> int:
        config = json.loads((self.get_directory() / TEXT_MODELS[self.kind].files[0]).read_text())
        return config["hidden_size"] if self.kind == "bert" else config["model_cfg"]["embed_dim"]


class _PyTorchTextEncoder(TextEncoder):
    device: str

    def embed(self, words: Sequence[str]) -> Tensor:
        def forward(inputs: TensorDict) -> TensorDict:
            inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
            return _get_model(self, self.device)(inputs)

        return self._embed_in_batches(words, forward).cpu()


BERT = TextEncoder(kind="bert", name="google-bert/bert-base-uncased")
# OpenAI's ViT-B/32, which `open_clip` calls ViT-B-32-quickgelu.
CLIP = TextEncoder(kind="clip", name="timm/vit_base_patch32_clip_224.openai")


@cache
def _get_tokenizer(encoder: TextEncoder) -> TokenizeFunction:
    return TEXT_MODELS[encoder.kind].load_tokenizer(encoder.get_directory())


@torch.no_grad()
def _build_model(encoder: TextEncoder) -> TextModel:
    model = TEXT_MODELS[encoder.kind](encoder.get_directory()).eval().requires_grad_(False)
    tokens = list(map(encoder.load_tokenizer(), _EXAMPLE_WORDS))
    vectors = model(pack_words(tokens, model.is_causal))["vectors"]
    if not torch.allclose(vectors[-1], model.embed_unpacked(torch.tensor(tokens[-1])), atol=1e-3):
        raise InputError(f"the text encoder {encoder.name} is not compatible with {encoder.kind}")
    return model


@cache
def _get_model(encoder: TextEncoder, device: str) -> TextModel:
    return _build_model(encoder).to(device)


@cache
def _get_compiled_model(encoder: TextEncoder) -> Callable[[TensorDict], TensorDict] | None:
    model_class, directory = TEXT_MODELS[encoder.kind], encoder.get_directory()
    try:
        files = [(directory / name).resolve() for name in model_class.files[:2]]
        file_stats = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror})") from None
    if file_stats[1][1] < MIN_WEIGHT_BYTES_TO_COMPILE:
        return None
    from gestures.runtime.onnx.program import ExportSpec, compile_program

    def create_spec() -> ExportSpec:
        model, tokens = _build_model(encoder), list(map(encoder.load_tokenizer(), _EXAMPLE_WORDS))
        examples = [pack_words(ids, model.is_causal) for ids in (tokens, tokens[:1], 3 * tokens)]
        return ExportSpec(model, model, examples)

    key = [file_stats, compute_checksum([Path(inspect.getfile(TextModel))])]
    description = f"the {encoder.kind.upper()} text encoder"
    return compile_program(description, key, [model_class.library], create_spec)
