"""BERT and CLIP text models that embed many independent words in one forward pass.

The words are packed into one sequence, with an attention mask that restricts each token to its own
word. This needs no padding, and reads the weights from memory once for all words.
"""

import html
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from gestures.common import cache
from gestures.common.errors import InputError
from gestures.speech.pretrained import load_pretrained_strict

MAX_TOKENS = 32  # Per word, including special tokens. Longer words are truncated.

type TensorDict = dict[str, Tensor]
type TokenizeFunction = Callable[[str], list[int]]  # The IDs include the start and end tokens.


def pack_words(words: Sequence[Sequence[int]], is_causal: bool) -> TensorDict:
    """Build `TextModel` inputs from token IDs. `pooling` has (words, tokens) averaging weights."""
    # In a causal model the start token attends only to itself, so all words share one.
    rows = [(-1, 0, words[0][0])] if is_causal else []
    rows += [
        (word_index, position, token)
        for word_index, word in enumerate(words)
        for position, token in list(enumerate(word))[is_causal:]
    ]
    word_indices, positions, tokens = np.array(rows, np.int64).T.copy()
    can_attend = word_indices[:, None] == word_indices
    last_positions = np.array([len(word) - 1 for word in words])[:, None]
    if is_causal:
        can_attend = (can_attend | (word_indices < 0)) & (positions[:, None] >= positions)
        is_pooled = positions == last_positions
    else:  # Pool the subword tokens, or the special tokens if the tokenizer dropped the whole word.
        is_pooled = (positions > 0) & (positions < last_positions) | (last_positions == 1)
    is_pooled = is_pooled & (np.arange(len(words))[:, None] == word_indices)
    arrays = {
        "tokens": tokens,
        "positions": positions,
        "mask": np.where(can_attend, np.float32(0), np.float32(-1e30)),
        "pooling": (is_pooled / is_pooled.sum(1, keepdims=True)).astype(np.float32),
    }
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def _export_clip_tokenizer(directory: Path) -> None:
    """Write `open_clip`'s byte-pair encoding as `tokenizer.json`, for the `tokenizers` library."""
    from open_clip.tokenizer import SimpleTokenizer
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

    source = SimpleTokenizer()
    start, end = ((source.decoder[i], i) for i in (source.sot_token_id, source.eot_token_id))
    tokenizer = Tokenizer(
        models.BPE(source.encoder, list(source.bpe_ranks), end_of_word_suffix="</w>")
    )
    tokenizer.add_special_tokens([start[0], end[0]])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(f"(?i){source.pat.pattern}"), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.post_processor = processors.BertProcessing(end, start)
    (directory / "tokenizer.json").write_bytes(tokenizer.to_str().encode())


class TextModel(nn.Module):
    """`forward` takes the output of `pack_words`, and returns (words, width) `vectors`."""

    files: tuple[str, ...]  # The config first, then the weights, then any others.
    library: str
    is_causal: bool

    def __init__(self, directory: Path):
        super().__init__()

    @staticmethod
    def load_tokenizer(directory: Path) -> TokenizeFunction:
        """Load the tokenizer without importing `library`, which takes seconds."""
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        except Exception as error:  # `tokenizers` raises plain `Exception`.
            raise InputError(f"{directory / 'tokenizer.json'}: cannot be read ({error})") from None
        tokenizer.no_padding()
        tokenizer.enable_truncation(MAX_TOKENS)
        return lambda word: tokenizer.encode(word).ids

    def embed_unpacked(self, tokens: Tensor) -> Tensor:
        """Embed one word with the library's own forward pass, as a reference for packing."""
        raise NotImplementedError


class BertTextModel(TextModel):
    files = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
    library, is_causal = "transformers", False

    def __init__(self, directory: Path):
        import transformers

        super().__init__(directory)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self.model = load_pretrained_strict(
                transformers.AutoModel, directory, attn_implementation="eager"
            )
        except ValueError as error:
            raise InputError(f"{directory}: cannot be loaded as a text encoder ({error})") from None
        # In the RoBERTa family, position IDs start at `padding_idx + 1`.
        self.position_offset = getattr(self.model.embeddings, "padding_idx", -1) + 1

    def forward(self, inputs: TensorDict) -> TensorDict:
        hidden = self.model(
            inputs["tokens"][None],
            attention_mask=inputs["mask"][None, None],
            position_ids=inputs["positions"][None] + self.position_offset,
        ).last_hidden_state
        return {"vectors": inputs["pooling"] @ hidden[0]}

    def embed_unpacked(self, tokens: Tensor) -> Tensor:
        return self.model(tokens[None]).last_hidden_state[0, 1:-1].mean(0)


class ClipTextModel(TextModel):
    files = ("open_clip_config.json", "open_clip_model.safetensors")
    library, is_causal = "open_clip_torch", True

    def __init__(self, directory: Path):
        from open_clip.transformer import QuickGELU, TextTransformer
        from safetensors import safe_open

        super().__init__(directory)
        config = json.loads((directory / self.files[0]).read_text())["model_cfg"]
        with torch.device("meta"):
            self.model = TextTransformer(
                **config["text_cfg"],
                output_dim=config["embed_dim"],
                act_layer=QuickGELU if config.get("quick_gelu") else nn.GELU,
            )
        with safe_open(directory / self.files[1], "pt") as weights:
            text_weights = {key: weights.get_tensor(key).float() for key in self.model.state_dict()}
        self.model.load_state_dict(text_weights, assign=True)
        self.model.attn_mask = torch.full((MAX_TOKENS, MAX_TOKENS), -torch.inf).triu(1)

    @staticmethod
    def load_tokenizer(directory: Path) -> TokenizeFunction:
        """Load a cached export, because `open_clip` imports torchvision, timm and transformers."""
        import ftfy

        key, libraries = cache.compute_checksum([Path(__file__)]), ["open_clip_torch", "tokenizers"]
        tokenize = TextModel.load_tokenizer(
            cache.get_or_build_directory("clip-tokenizer", key, libraries, _export_clip_tokenizer)
        )
        # The same text cleaning as `open_clip`, which a `tokenizers` normalizer cannot express.
        return lambda word: tokenize(
            " ".join(html.unescape(html.unescape(ftfy.fix_text(word))).split()).lower()
        )

    def forward(self, inputs: TensorDict) -> TensorDict:
        model = self.model
        hidden = model.token_embedding(inputs["tokens"])
        hidden = hidden + model.positional_embedding[inputs["positions"]]
        hidden = model.transformer(hidden[None], attn_mask=inputs["mask"])[0]
        return {"vectors": model.ln_final(inputs["pooling"] @ hidden) @ model.text_projection}

    def embed_unpacked(self, tokens: Tensor) -> Tensor:
        return self.model(tokens[None])[0]


TEXT_MODELS: dict[str, type[TextModel]] = {"bert": BertTextModel, "clip": ClipTextModel}
