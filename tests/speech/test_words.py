import numpy as np
import pytest
import torch
from praatio import textgrid

from gestures import InputError, Word
from gestures.speech.text_encoder.word_embeddings import BERT, CLIP, TextEncoder
from gestures.speech.transcripts.timed_words import find_interval_indices, normalize_words
from tests.speech.transcript_files import load_transcript


def make_textgrid(tmp_path, tiers, file_format="long_textgrid"):
    file = textgrid.Textgrid()
    for name, entries in tiers.items():
        file.addTier(textgrid.IntervalTier(name, entries, 0, 3))
    file.save(str(tmp_path / "t.TextGrid"), file_format, includeBlankSpaces=True)
    return (tmp_path / "t.TextGrid").read_text("utf-8")


@pytest.mark.parametrize("file_format", ["long_textgrid", "short_textgrid"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_textgrid_format_encoding_and_newline_parses_to_the_same_words(
    tmp_path, file_format, encoding, newline
):
    words = [(0.1, 0.5, "Café"), (0.5, 0.7, "sp"), (0.7, 1.0, '"so"'), (1.5, 2.0, "new\nline")]
    text = make_textgrid(tmp_path, {"phones": [(0, 1, "k")], "words": words}, file_format).replace(
        "\n", newline
    )
    assert load_transcript(text.encode(encoding)) == [
        Word("café", 0.1, 0.5),
        Word("so", 0.7, 1.0),
        Word("new line", 1.5, 2.0),
    ]


def test_ambiguous_word_tier_is_rejected(tmp_path):
    with pytest.raises(InputError, match="its interval tiers: anna, ben"):
        load_transcript(
            make_textgrid(tmp_path, {"anna": [(0, 1, "a")], "ben": [(0, 1, "b")]}).encode()
        )


def test_word_tier_is_selected_by_name(tmp_path, caplog):
    text = make_textgrid(tmp_path, {"keywords": [(0, 1, "a")], "WORDS": [], "words": [(0, 1, "b")]})
    assert load_transcript(text.encode()) == [("b", 0, 1)] and "2 tiers named words" in caplog.text
    with pytest.raises(InputError, match="its interval tiers: phones"):
        load_transcript(make_textgrid(tmp_path, {"phones": [(0, 1, "hh")]}).encode())


@pytest.mark.parametrize(("start_text", "start"), [("-0.2", 0), ("5e-05", 5e-5)])
def test_textgrid_times_may_have_signs_and_exponents(tmp_path, start_text, start):
    text = make_textgrid(tmp_path, {"words": [(0, 1, "a")]}).replace(
        "xmin = 0 ", f"xmin = {start_text} "
    )
    assert load_transcript(text.encode()) == [("a", start, 1)]


def test_truncated_textgrid_is_rejected(tmp_path):
    text = make_textgrid(
        tmp_path, {"words": [(index / 10, (index + 1) / 10, "word") for index in range(30)]}
    )
    with pytest.raises(InputError, match="is a truncated TextGrid"):
        load_transcript(text[: text.index("intervals [20]")].encode())


def test_short_textgrid_without_a_final_newline_keeps_its_last_word(tmp_path):
    text = make_textgrid(tmp_path, {"words": [(0, 1, "a"), (1, 3, "b")]}, "short_textgrid")
    assert load_transcript(text.rstrip().encode()) == [("a", 0, 1), ("b", 1, 3)]


def test_overlaps_are_clamped_and_empty_intervals_dropped():
    assert normalize_words([("b", 0.999, 2), ("a", 0, 1), ("c", 2, 2)]) == [
        ("a", 0, 0.999),
        ("b", 0.999, 2),
    ]


def test_interval_index_is_minus_one_in_gaps():
    times = np.array([-1, 0, 0.9, 1, 2.5, 3])
    assert find_interval_indices([Word("a", 0, 1), Word("b", 2, 3)], times).tolist() == [
        -1,
        0,
        0,
        -1,
        1,
        -1,
    ]
    assert find_interval_indices([], times).tolist() == [-1] * 6


def test_real_beat_textgrid_matches_praatio(samples):
    path = next(samples.glob("beat/*/2/2_scott_0_1_1.TextGrid"))
    expected = (
        textgrid.openTextgrid(str(path), includeEmptyIntervals=False).getTier("words").entries
    )
    assert load_transcript(path, 64) == [
        (word.label, word.start, word.end) for word in expected if word.label != "<unk>"
    ]


def test_embedding_is_independent_of_other_words_in_the_batch(encoders):
    for kind, directory in (("bert", encoders["stargate"]), ("clip", encoders["semgest"])):
        encoder = TextEncoder(kind=kind, name=directory)
        batched = encoder.embed(["up", "extraordinarily", "on", "你好"])
        assert batched.shape == (4, encoder.get_width()) and batched.isfinite().all()
        torch.testing.assert_close(batched[2], encoder.embed(["on"])[0], atol=1e-5, rtol=0)


def test_missing_encoder_error_names_the_download_command():
    with pytest.raises(InputError, match="gestures download encoders"):
        TextEncoder(kind="bert", name="nobody/nothing").get_directory()


@pytest.mark.slow
def test_clip_embeddings_match_open_clip_with_padding():
    import open_clip

    words = ["up", "extraordinarily", "don't"]
    weights = str(CLIP.get_directory() / "open_clip_model.safetensors")
    model = open_clip.create_model("ViT-B-32-quickgelu", pretrained=weights).eval()
    with torch.no_grad():
        torch.testing.assert_close(
            CLIP.embed(words), model.encode_text(open_clip.tokenize(words)), atol=1e-4, rtol=0
        )


@pytest.mark.slow
def test_bert_embeddings_reflect_similarity_and_revision_is_pinned():
    big, large, garden = torch.nn.functional.normalize(
        BERT.pin_revision().embed(["big", "large", "garden"])
    )
    assert big @ large > big @ garden and len(BERT.pin_revision().revision) == 40


def test_tier_column_filters_rows_and_is_not_parsed_as_words():
    table = "Begin,End,Label,Type\n0,0.5,up,words\n0.5,1,now,ｗｏｒｄｓ\n0,0.2,AH1,phones\n"
    assert load_transcript(table.encode()) == [("up", 0, 0.5), ("now", 0.5, 1)]
    with pytest.raises(InputError, match="no column of words; its header is 'Begin,End,Type'"):
        load_transcript(b"Begin,End,Type\n0,0.5,words\n0.5,1,words\n0,0.2,phones\n")
