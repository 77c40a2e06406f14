import shutil

import pytest
import torch
from hypothesis import strategies as st

from gestures import InputError
from gestures.speech.text_encoder import word_embeddings
from gestures.speech.text_encoder.text_models import MAX_TOKENS, TEXT_MODELS
from gestures.speech.text_encoder.word_embeddings import TextEncoder
from tests.properties import given_seeded

WORDS = ["up", "don't", "extraordinarily", "你好", "new line", "x" * 90, "Café", "\u200b"]
GENERATOR_BY_KIND = {"bert": "stargate", "clip": "semgest"}


@pytest.mark.parametrize("kind", GENERATOR_BY_KIND)
def test_compiled_packed_embeddings_match_unpacked_reference(kind, encoders, monkeypatch):
    monkeypatch.setattr(word_embeddings, "MIN_WEIGHT_BYTES_TO_COMPILE", 0)
    encoder = TextEncoder(
        kind=kind, name=encoders[GENERATOR_BY_KIND[kind]], revision="not yet loaded"
    )
    vectors = encoder.embed(WORDS * 5)  # Requires more than one batch.
    assert word_embeddings._get_compiled_model(encoder) and vectors.isfinite().all()
    model, tokenize = (
        word_embeddings._get_model(encoder, "cpu"),
        word_embeddings._get_tokenizer(encoder),
    )
    expected = torch.stack(
        [model.embed_unpacked(torch.tensor(tokenize(word))) for word in WORDS[:-1]]
    )
    torch.testing.assert_close(vectors[-len(WORDS) : -1], expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        vectors, encoder.to_pytorch(torch.device("cpu")).embed(WORDS * 5), atol=1e-5, rtol=0
    )
    assert encoder.embed([]).shape == (0, encoder.get_width())


def test_token_ids_match_transformers_and_open_clip(encoders):
    import open_clip
    import transformers

    bert_directory = TextEncoder(kind="bert", name=encoders["stargate"]).get_directory()
    reference = transformers.AutoTokenizer.from_pretrained(bert_directory)
    expected = reference(WORDS, truncation=True, max_length=MAX_TOKENS)["input_ids"]
    assert list(map(TEXT_MODELS["bert"].load_tokenizer(bert_directory), WORDS)) == expected
    padded = open_clip.tokenize(WORDS, MAX_TOKENS)
    expected = [row[: row.argmax() + 1].tolist() for row in padded]
    assert list(map(TEXT_MODELS["clip"].load_tokenizer(bert_directory), WORDS)) == expected


@pytest.fixture(scope="module")
def clip_tokenizers(tmp_path_factory):
    from open_clip.tokenizer import SimpleTokenizer

    return TEXT_MODELS["clip"].load_tokenizer(tmp_path_factory.mktemp("unused")), SimpleTokenizer()


FRAGMENTS = st.sampled_from(
    [*WORDS, "'S", "'ll", "’t", "&amp;amp;", "Ã©", "1990", "٣", "ß", "İ", "ﬁ", "🙂", "नहीं", "</w>"]
)


@given_seeded(
    300, fragments=st.lists(FRAGMENTS | st.text(st.characters(max_codepoint=0x52F), max_size=5))
)
def test_cached_clip_tokenizer_matches_open_clip_on_random_text(clip_tokenizers, fragments):
    (tokenize, reference), text = clip_tokenizers, "".join(fragments)
    expected = reference.encode(text)[: MAX_TOKENS - 2]
    assert tokenize(text) == [reference.sot_token_id, *expected, reference.eot_token_id]


@pytest.mark.parametrize("missing_file", ["model.safetensors", "tokenizer.json"])
def test_incomplete_encoder_error_names_the_missing_file(encoders, tmp_path, missing_file):
    directory = shutil.copytree(encoders["stargate"], tmp_path / "bert")
    (directory / missing_file).unlink()
    with pytest.raises(InputError, match=missing_file):
        TextEncoder(kind="bert", name=str(directory)).embed(["up"])
