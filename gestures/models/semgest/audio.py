"""The speech encoder, and the three pretraining tasks of the audio stage."""

import threading
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gestures.common.errors import InputError
from gestures.corpus.take import EMOTIONS
from gestures.models import cpu_modules
from gestures.models.generator import IS_LOADING_WEIGHTS
from gestures.models.layers import DilatedEncoder
from gestures.models.semgest import blocks
from gestures.models.semgest.config import FILTERBANK, SemGestConfig
from gestures.speech.pretrained import load_pretrained_strict

_ROWS_PER_TOKEN = 8
_TCN_LAYER_COUNT = 5
# The `ASTConfig` field for each `AudioConfig` field that a pretrained AST must match.
_AST_SIZE_FIELDS = {
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "feedforward": "intermediate_size",
    "patch": "patch_size",
    "band_stride": "frequency_stride",
    "time_stride": "time_stride",
}

_ast_build_lock = threading.Lock()


def _build_ast(config: SemGestConfig) -> Any:
    from transformers import ASTConfig, ASTModel

    audio = config.audio
    sizes = {field: getattr(audio, key) for key, field in _AST_SIZE_FIELDS.items()}
    ast = ASTModel(
        ASTConfig(
            **sizes,
            num_hidden_layers=audio.layers,
            hidden_dropout_prob=audio.dropout,
            max_length=config.filterbank_rows,
            num_mel_bins=FILTERBANK.channels,
        )
    )
    for module in (ast.embeddings, *ast.layers):
        module.dropout = cpu_modules.Dropout(audio.dropout)
    return ast


class _ParameterTree(nn.Module):
    """Holds any loaded weights under their own keys, so they can be saved, moved and counted."""

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for key, values in state_dict.items():
            name, is_nested, _ = key.removeprefix(prefix).partition(".")
            if not hasattr(self, name):  # `load_state_dict` visits a new submodule next.
                child = _ParameterTree() if is_nested else nn.Parameter(torch.empty_like(values))
                setattr(self, name, child)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _compute_pooled_tokens(layer: Any, hidden: Tensor) -> Tensor:
    """Return `layer(hidden)[:, :2]`. The AST pools only these two of its hundreds of tokens."""
    attention, normalized = layer.attention, layer.layernorm_before(hidden)
    projections = (
        attention.q_proj(normalized[:, :2]),
        attention.k_proj(normalized),
        attention.v_proj(normalized),
    )
    queries, keys, values = (
        projected.unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
        for projected in projections
    )
    attended = F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
    hidden = hidden[:, :2] + layer.dropout(attention.o_proj(attended))
    return hidden + layer.dropout(layer.mlp(layer.layernorm_after(hidden)))


class AudioEncoder(nn.Module):
    """An Audio Spectrogram Transformer (AST) from `transformers`, and a linear projection.

    `transformers` takes seconds to import, and a compiled model never calls this module. In a
    loaded model, `ast` therefore holds only the weights until `get_ast` is first called.
    """

    def __init__(self, config: SemGestConfig):
        super().__init__()
        self._config = config
        self.ast: Any = _ParameterTree() if IS_LOADING_WEIGHTS.get() else _build_ast(config)
        self.output = nn.Linear(config.audio.width, config.transformer.width)

    def get_ast(self) -> Any:
        """Return the `ASTModel`. If necessary, build it around the loaded `Parameter` objects."""
        if isinstance(self.ast, _ParameterTree):
            with _ast_build_lock, torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                if isinstance(self.ast, _ParameterTree):  # Another thread may have built it.
                    ast = _build_ast(self._config).train(self.training)
                    try:
                        ast.requires_grad_(self.output.weight.requires_grad).load_state_dict(
                            self.ast.state_dict(keep_vars=True), assign=True
                        )
                    except RuntimeError:
                        raise InputError(
                            "the model's audio_encoder.ast weights do not match its config"
                        ) from None
                    self.ast = ast
        return self.ast

    def forward(self, filterbank: Tensor) -> Tensor:
        """(batch, rows, 128) -> (batch, width)."""
        ast, is_unfused = self.get_ast(), cpu_modules.is_cpu_autocast_training(self, filterbank)
        hidden, (*layers, last_layer) = ast.embeddings(filterbank), ast.layers
        with cpu_modules.use_unfused_attention() if is_unfused else nullcontext():
            for layer in layers:
                hidden = layer(hidden)
            return self.output(ast.layernorm(_compute_pooled_tokens(last_layer, hidden)).mean(1))

    def load_pretrained(self, name: str) -> None:
        """Copy the first layers of a pretrained AST, and crop its position embeddings in time."""
        ast = self.get_ast()
        try:
            source = load_pretrained_strict(type(ast), name)
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"audio.pretrained: {name} cannot be loaded ({cause})") from None
        required_settings = [
            f"audio.{key}={getattr(source.config, field)}"
            for key, field in _AST_SIZE_FIELDS.items()
            if getattr(ast.config, field) != getattr(source.config, field)
        ]
        if ast.config.num_hidden_layers > source.config.num_hidden_layers:
            required_settings.append(f"audio.layers={source.config.num_hidden_layers}")
        if required_settings:
            raise InputError(f"audio.pretrained: {name} needs {', '.join(required_settings)}")
        band_count, time_count = ast.embeddings.get_shape(ast.config)
        source_shape = source.embeddings.get_shape(source.config)
        if band_count != source_shape[0] or time_count > source_shape[1]:
            raise InputError(
                f"audio.pretrained: {name} has {source_shape[0]} × {source_shape[1]} patches in "
                f"frequency and time, but a chunk needs {band_count} × {time_count} or longer"
            )
        weights, key = source.state_dict(), "embeddings.position_embeddings"
        special_tokens, patches = weights[key].tensor_split([2], dim=1)
        patches = patches.unflatten(1, source_shape)[:, :, :time_count].flatten(1, 2)
        weights[key] = torch.cat([special_tokens, patches], 1)
        ast.load_state_dict({key: weights[key] for key in ast.state_dict()})


class TcnAudioEncoder(nn.Module):
    """The temporal convolutional network that replaces the AST in one ablation."""

    def __init__(self, config: SemGestConfig):
        super().__init__()
        width, self.padding = config.audio.width, 2**_TCN_LAYER_COUNT - 1
        self.encoder = DilatedEncoder(
            FILTERBANK.channels, [width] * _TCN_LAYER_COUNT, self.padding, self.padding
        )
        self.output = nn.Linear(width, config.transformer.width)

    def forward(self, filterbank: Tensor) -> Tensor:
        """(batch, rows, 128) -> (batch, width)."""
        padded = F.pad(filterbank, (0, 0, self.padding, self.padding))
        return self.output(self.encoder(padded).mean(1))


class AudioTaskHeads(nn.Module):
    """Predicts the filterbank, the power and the emotion from the speech latent."""

    def __init__(self, config: SemGestConfig):
        super().__init__()
        width = config.transformer.width
        self.token_count = -(-config.filterbank_rows // _ROWS_PER_TOKEN)
        self.decoder = blocks.build_encoder(config.transformer, config.audio.layers)
        self.filterbank = nn.Linear(width, _ROWS_PER_TOKEN * FILTERBANK.channels)
        self.power = nn.Linear(width, _ROWS_PER_TOKEN)
        self.emotion = nn.Linear(width, len(EMOTIONS))

    def compute_losses(
        self, latent: Tensor, filterbank: Tensor, power: Tensor, emotion: Tensor
    ) -> dict[str, Tensor]:
        """The targets are (batch, rows, 128), (batch, rows) and (batch,) classes, -1 for none."""
        tokens = latent[:, None].expand(-1, self.token_count, -1)
        hidden, row_count = self.decoder(blocks.add_positional_encoding(tokens)), power.shape[1]
        reconstructed = self.filterbank(hidden).reshape(latent.shape[0], -1, FILTERBANK.channels)
        # Unlabeled samples count as 0. The default reduction gives 0/0 for an unlabeled batch.
        emotion_losses = F.cross_entropy(
            self.emotion(latent), emotion, ignore_index=-1, reduction="none"
        )
        return {
            "filterbank": F.mse_loss(reconstructed[:, :row_count].float(), filterbank),
            "power": F.mse_loss(self.power(hidden).flatten(1)[:, :row_count].float(), power),
            "emotion": emotion_losses.mean(),
        }
