import itertools
import json

import pytest
from hypothesis import strategies as st

from gestures import InputError
from gestures.speech.alignment import forced_alignment as aligner
from gestures.speech.transcripts import cues as cues_module
from gestures.speech.transcripts.cues import Cue, distribute_words, fill_times
from gestures.speech.transcripts.language import is_english
from tests.properties import BYTE_EDITS, apply_edits, given_seeded
from tests.speech import transcript_files
from tests.speech.transcript_files import (
    WRITERS,
    assert_words_close,
    format_table,
    format_timestamp,
    load_transcript,
    make_word_records,
    write_transcript,
)

RAW_WORDS = [
    ("Welcome", 0.25, 0.8),
    ("home,", 0.8, 1.2),
    ("café's", 1.9, 2.45),
    ("open.", 2.5, 3.0),
]
WORDS = [(text.lower().strip(",."), start, end) for text, start, end in RAW_WORDS]


@pytest.fixture(autouse=True)
def aligner_calls(monkeypatch):
    """Stub the aligner, which is tested separately, and record its inputs."""
    calls = []

    def align_phrases(_samples, phrases, _device):
        calls.append(phrases)
        return [word for phrase in phrases for word in distribute_words(*phrase)]

    monkeypatch.setattr(aligner, "align_phrases", align_phrases)
    monkeypatch.setattr(aligner, "align_text", lambda _, texts, *__: calls.append(texts) or [])
    return calls


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_format_and_encoding_parses_to_the_same_words(name, encoding, aligner_calls):
    assert_words_close(
        load_transcript(write_transcript(name, RAW_WORDS).decode().encode(encoding)), WORDS
    )
    assert not aligner_calls


@st.composite
def draw_sentences(draw):
    texts = draw(st.lists(st.text("bcdéßжz", min_size=3, max_size=8), min_size=2, max_size=6))
    steps = [draw(st.integers(minimum, 300)) for _ in texts for minimum in (0, 80)]
    times = [total / 1000 for total in itertools.accumulate(steps)]
    return list(zip(texts, times[::2], times[1::2], strict=True))


@given_seeded(40, words=draw_sentences())
def test_random_words_round_trip_through_every_format(words):
    for name in WRITERS:
        assert_words_close(load_transcript(write_transcript(name, words)), words)


@pytest.mark.parametrize("name", WRITERS)
@given_seeded(40, edits=BYTE_EDITS)
def test_mutated_transcript_returns_valid_words_or_raises_input_error(name, edits):
    try:
        words = load_transcript(apply_edits(write_transcript(name, RAW_WORDS), edits))
    except InputError as error:
        assert str(error).startswith("transcript: ") and len(str(error)) < 400
        return
    times = [time for word in words for time in word[1:]]
    assert times == sorted(times) and all(0 <= time < 40 for time in times)
    assert all(word.text.encode() for word in words)


@pytest.mark.parametrize("untimed_indices", [[0], [1], [2], [3], [1, 2], [0, 1], [2, 3]])
def test_untimed_numerals_are_interpolated_from_neighbors(untimed_indices):
    timed_items = [("in", 0.5, 1.0), ("may", 1.0, 1.5), ("we", 1.5, 2.0), ("won", 2.0, 2.5)]
    words = [
        {"word": "19"} if index in untimed_indices else record
        for index, record in enumerate(make_word_records(timed_items))
    ]
    actual = load_transcript({"segments": [{"start": 0.5, "end": 2.5, "words": words}]})
    assert_words_close(
        actual,
        [
            ("19", *word[1:]) if index in untimed_indices else word
            for index, word in enumerate(timed_items)
        ],
    )


def test_zero_duration_word_splits_the_interval_of_its_neighbor():
    actual = load_transcript(
        make_word_records([("so", 0, 1), ("we", 1, 1), ("go", 1, 2), ("on", 2, 2)]), seconds=2
    )
    assert_words_close(actual, [("so", 0, 1), ("we", 1, 1.5), ("go", 1.5, 1.75), ("on", 1.75, 2)])


def test_hugging_face_last_chunk_may_have_no_end_time():
    chunks = [{"text": " Hi", "timestamp": [0, 1]}, {"text": " you", "timestamp": [1, None]}]
    assert_words_close(load_transcript({"chunks": chunks}, 1.5), [("hi", 0, 1), ("you", 1, 1.5)])


def test_character_chunks_without_audio_are_concatenated():
    timed_items = transcript_files.make_timed_characters([("welcome", 0, 0.7), ("home", 0.8, 1.2)])
    messages = [
        transcript_files.make_elevenlabs_message(*part, 0)
        for part in ((timed_items[:3], 0), ([], 0))
    ]
    messages.append(transcript_files.make_elevenlabs_message(timed_items[3:], 300, 0))
    assert_words_close(load_transcript(messages), [("welcome", 0, 0.7), ("home", 0.8, 1.2)])


def test_scrolling_vtt_captions_are_deduplicated():
    text = (
        "WEBVTT\nKind: captions\n\n00:00.000 --> 00:01.000\n \nso<00:00.400><c> we</c>\n\n"
        "00:01.000 --> 00:01.010\nso we\n \n\n"
        "00:01.010 --> 00:02.000\nso we\ngo<00:01.500><c> on</c>\n"
    )
    assert_words_close(
        load_transcript(text), [("so", 0, 0.4), ("we", 0.4, 1), ("go", 1.01, 1.5), ("on", 1.5, 2)]
    )


def test_markup_and_annotations_are_removed_before_alignment(aligner_calls):
    load_transcript(
        transcript_files.format_srt([("{\\an8}ANNA: Well (sighs)\nfish &amp; chips [music]", 1, 3)])
    )
    load_transcript("[laughs] Well—in 1990, <break time='1s'/> from start, to end, 你好")
    assert aligner_calls == [
        [(["Well", "fish", "chips"], 1, 3)],
        ["Well", "in", "1990,", "from", "start,", "to", "end,", "你", "好"],
    ]


def test_scrolling_srt_captions_are_deduplicated():
    cues = [(" \nso", 0, 1), ("so\n ", 1, 1.01), ("so\nwe", 1.01, 2), ("we\n ", 2, 2.01)]
    text = "".join(
        f"{index}\n{format_timestamp(start)} --> {format_timestamp(end)}\n{lines}\n\n"
        for index, (lines, start, end) in enumerate(cues, start=1)
    )
    assert_words_close(load_transcript(text), [("so", 0, 1), ("we", 1.01, 2)])
    repeated_words = [("no", 0, 1), ("no", 1, 2)]
    assert_words_close(load_transcript(transcript_files.format_srt(repeated_words)), repeated_words)


def test_speaker_prefixes_are_removed_from_subtitles(aligner_calls):
    cues = [("Anna Roy: so", 0, 1), ("Ben: we", 1, 2), ("Anna Roy: go", 2, 3)]
    assert_words_close(
        load_transcript(transcript_files.format_vtt(cues)),
        [("so", 0, 1), ("we", 1, 2), ("go", 2, 3)],
    )
    actual = load_transcript(transcript_files.format_vtt([("Listen: go", 0, 1), ("Now: on", 1, 2)]))
    assert [word.text for word in actual] == ["listen", "go", "now", "on"]


def test_ssml_entities_are_unescaped(aligner_calls):
    load_transcript("<speak>It&apos;s fish &amp; chips</speak>")
    assert aligner_calls == [["It's", "fish", "chips"]]


@pytest.mark.parametrize("label", ["<noise>", "</s>", "{LG}", "[laughs]", "<unk>"])
def test_noise_labels_are_dropped(label):
    assert_words_close(
        load_transcript(write_transcript("textgrid", [(label, 0, 1), ("so", 1, 2)])), [("so", 1, 2)]
    )


def test_fill_times_is_linear_in_the_number_of_pending_words(monkeypatch):
    calls = []
    monkeypatch.setattr(cues_module, "estimate_spoken_length", lambda text: calls.append(text) or 3)
    assert len(fill_times([Cue("so", 1)] * 500, 60)) == 500
    assert len(calls) < 5 * 500


def test_literal_quotation_mark_does_not_merge_rows():
    assert_words_close(
        load_transcript('0\t1\t"so\n1\t2\twe\n2\t3\tgo"\n'),
        [("so", 0, 1), ("we", 1, 2), ("go", 2, 3)],
    )


def test_title_row_is_not_parsed_as_a_header():
    assert_words_close(load_transcript("My talk\n0\t1\tso\n1\t2\twe"), [("so", 0, 1), ("we", 1, 2)])


def test_end_times_are_inferred_for_a_table_with_only_start_times():
    assert_words_close(load_transcript("word,start\nso,1\nwe,2"), [("so", 1, 2), ("we", 2, 2.24)])


def scale_word_times(factor):
    return [
        (text, round(start * factor, 6), round(end * factor, 6)) for text, start, end in RAW_WORDS
    ]


@pytest.mark.parametrize("seconds", [4, 3600])
def test_milliseconds_are_detected_with_a_warning(seconds, caplog):
    assert_words_close(load_transcript(format_table(scale_word_times(1000)), seconds), WORDS)
    assert "read as milliseconds" in caplog.text


def test_thousands_separators_are_not_parsed_as_decimal_separators():
    rows = [(text, f"{start:,.0f}", f"{end:,.0f}") for text, start, end in scale_word_times(1000)]
    assert_words_close(
        load_transcript(format_table([("word", "start_ms", "end_ms"), *rows])), WORDS
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            {"words": make_word_records(scale_word_times(1000))},
            "until 3000 s, and the audio lasts 4.0 s; if they are mil",
        ),
        (
            format_table([("word", "start_ms", "end_ms"), *RAW_WORDS]),
            "lasts 0.00053 s.*if they are seconds",
        ),
        (
            format_table(scale_word_times(30)),
            "belongs to other audio, or uses an unknown time unit",
        ),
        (format_table(scale_word_times(3)), "belongs to other audio"),
        ("word,start,end\nhi,0,soon", "line 2 has 'soon' for its end"),
        ("#REF!\t1\tso\n1\t2\twe\n2\t3\tgo", "line 1 has '#REF!' for its start"),
        ("word,end\nso,0.5\nwe,1.0\ngo,1.5\non,2.0", "layout that is not recognized"),
        ("start,end,text\n0,2,Well, yes\n2,3,on", "line 2 has more cells than the header"),
        ("word,start,end\nhi,2,1", "line 2 ends at 1, before its start"),
        ('{"words": [{"word": "hi", ', "is not valid JSON: line 1"),
        ({"error": "quota"}, r"not a known kind of transcript \(its keys: error\)"),
        ({"words": ["a"], "wtimes": [], "wdurations": []}, "lists of equal length"),
        ("1\n00:00:01,000 --> 00:00:0x\nhi", "line 2 is not a valid time range"),
        ("[00:01.00]so [00:01.50]we [00:02.00]go [00:02.50]on", "layout that is not recognized"),
        ('```json\n{"words": ["so"], "wtimes": [0], "wdurations": [500]}\n```', "JSON on line 2"),
        ('// mine\n[\n{"Text": "so", "AudioOffset": 0, "Duration": 500}]', "JSON on line 3"),
        ("start\tend\n0\t500\n500\t900\n900\t1500", "layout that is not recognized"),
        (b"PK\x03\x04", "save it as plain text or CSV"),
        (" \n", "is empty"),
    ],
)
def test_invalid_transcript_error_states_the_cause(content, cause):
    with pytest.raises(InputError, match=cause):
        load_transcript(content)


def test_transcript_format_overrides_format_and_unit_detection(aligner_calls, caplog):
    assert_words_close(
        load_transcript(
            {"words": make_word_records(scale_word_times(1000))}, transcript_format="ms"
        ),
        WORDS,
    )
    assert_words_close(
        load_transcript(format_table(scale_word_times(1000)), transcript_format="CSV:ms"), WORDS
    )
    assert not caplog.text
    load_transcript("1 2 go", transcript_format="text")
    assert aligner_calls == [["1", "2", "go"]]
    for transcript_format, cause in [
        ("csv:s", "until 3000 s"),
        ("srt", "no subtitle"),
        ("doc", "choose from"),
    ]:
        with pytest.raises(InputError, match=cause):
            load_transcript(
                format_table(scale_word_times(1000)), transcript_format=transcript_format
            )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("welcome home", True),
        ("we met josé at the café in los angeles", True),
        ("hola me llamo ana y vivo en la ciudad", False),
        ("ich habe das nicht gewusst", False),
        ("你 好", False),
        ("привет мир", False),
    ],
)
def test_non_english_text_is_detected(text, expected):
    assert is_english(text.split()) is expected


def test_declared_language_warns_unless_any_language_is_allowed(caplog):
    content = json.dumps({"language": "finnish", "words": make_word_records([("kiitos", 0, 1)])})
    assert load_transcript(content, allow_any_language=True) and not caplog.text
    assert load_transcript(content) and "does not seem to be English" in caplog.text


@pytest.mark.parametrize(
    ("last_times", "expected_count"), [((5.45, 7.45), 0), (("", 7.45), 0), ((3.1, 3.5), 1)]
)
def test_spreadsheet_totals_row_is_dropped(last_times, expected_count):
    actual = load_transcript(
        format_table([("word", "start", "end"), *RAW_WORDS, ("Total", *last_times)]), 10
    )
    assert_words_close(actual, WORDS + [("total", *last_times)] * expected_count)


def test_real_genea_and_textgrid_files_are_parsed(samples):
    directory = samples / "transcripts"
    rows = [line.split("\t") for line in (directory / "genea.tsv").read_text().splitlines()]
    genea = load_transcript(directory / "genea.tsv", 60)
    assert [word[1:] for word in genea] == [(float(start), float(end)) for start, end, _ in rows]
    mary = load_transcript(directory / "mary.TextGrid")
    assert [word.text for word in mary] == ["mary", "rolled", "the", "barrel"]
    assert_words_close(load_transcript(directory / "mary_longfile.TextGrid"), mary)
    bobby = load_transcript(directory / "bobby_words_with_newlines.TextGrid")
    assert [word.text for word in bobby[:2]] == ["bobby noun", "ripped verb"]
