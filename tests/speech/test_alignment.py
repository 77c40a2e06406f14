import numpy as np
import pytest

from gestures import Audio, InputError
from gestures.speech.alignment import ctc_alignment
from gestures.speech.alignment.ctc_alignment import align_words
from gestures.speech.alignment.ctc_scores import ALPHABET, BLANK, SPACE
from gestures.speech.audio.voice_activity import detect_speech_intervals
from gestures.speech.audio.waveform import read_audio
from gestures.speech.words import load_words
from tests.speech.transcript_files import assert_words_close, format_srt, load_transcript


def make_ideal_scores(words):
    """Return the scores of an error-free acoustic model, and each word's expected span."""
    symbols, spans = [BLANK] * 5, []
    for word in words:
        spans.append((len(symbols), len(symbols) + 2 * len(word) - 1))
        symbols += [symbol for letter in word for symbol in (ALPHABET.index(letter), BLANK)]
        symbols += [SPACE, BLANK, BLANK]
    return np.where(np.arange(SPACE + 1) == np.array(symbols)[:, None], 0, -10.0), spans


def make_random_words(count):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(list(ALPHABET), 5)) for _ in range(count)]


def test_wildcards_misspellings_and_omissions_do_not_shift_other_words():
    spoken_words = make_random_words(40)
    scores, spans = make_ideal_scores(spoken_words)
    text = [
        "",
        *spoken_words[1:8],
        "",
        *spoken_words[9:15],
        spoken_words[15][:2] + "q" + spoken_words[15][3:],
        *spoken_words[16:20],
    ]
    assert align_words(scores, text + spoken_words[30:]) == spans[:20] + spans[30:]


def test_one_hour_is_aligned_with_only_short_viterbi_searches(monkeypatch):
    spoken_words = make_random_words(14_000)
    scores, spans = make_ideal_scores(spoken_words)
    run_viterbi, lengths = ctc_alignment._run_viterbi, []
    monkeypatch.setattr(
        ctc_alignment,
        "_run_viterbi",
        lambda segment, states: lengths.append(len(segment)) or run_viterbi(segment, states),
    )
    assert (
        align_words(scores, [word if index % 50 else "" for index, word in enumerate(spoken_words)])
        == spans
    )
    assert len(scores) > 3600 * 50 and max(lengths) < 50


def test_text_without_anchors_is_bisected_to_fit_the_trellis_limit(monkeypatch):
    monkeypatch.setattr(ctc_alignment, "_MAX_TRELLIS_CELLS", 50_000)
    spoken_words = make_random_words(100)
    scores, spans = make_ideal_scores(spoken_words)
    actual = align_words(scores, [word[:2] + word[3:] for word in spoken_words])
    assert np.abs(np.subtract(actual, spans)).max() <= 2


def make_noise_signals():
    rng, time = np.random.default_rng(0), np.arange(80_000) / 16000
    hiss = rng.normal(0, 0.05, len(time))
    return {
        "silence": 0 * time,
        "hiss": hiss,
        "hum": np.sin(314 * time) / 4,
        "bursts": hiss * (time % 1 < 0.3),
    }


@pytest.mark.parametrize("name", ["silence", "hiss", "hum"])
def test_stationary_noise_is_not_detected_as_speech(name):
    assert detect_speech_intervals(make_noise_signals()[name]) == []


def test_missing_aligner_interpolates_phrases_and_rejects_plain_text(monkeypatch, caplog):
    monkeypatch.setenv("GESTURES_ALIGNER", "nobody/nothing")
    assert_words_close(
        load_transcript(format_srt([("so we", 1, 2)])), [("so", 1, 1.5), ("we", 1.5, 2)]
    )
    assert "spread evenly" in caplog.text
    with pytest.raises(InputError, match="gestures download speech"):
        load_transcript("so we")


def test_heavily_overlapping_phrases_are_rejected():
    with pytest.raises(InputError, match="its phrases overlap"):
        load_transcript(format_srt([("so we go", 0, 4)] * 100))


def test_excessive_word_rate_is_rejected():
    with pytest.raises(InputError, match="100 words cannot be spoken in the audio's 4.0 s"):
        load_transcript("so " * 100)


@pytest.fixture(scope="module")
def speech(samples):
    """Eleven seconds of real speech that end in a pause, with BEAT2's reference word times."""
    directory = next(samples.glob("beat2/*/"))
    full_audio = read_audio(directory / "wave16k/2_scott_0_1_1.wav")
    words = load_words(full_audio, directory / "textgrid/2_scott_0_1_1.TextGrid")
    pairs = enumerate(zip(words, words[1:], strict=False), start=1)
    count = next(
        index
        for index, (word, next_word) in pairs
        if word.end > 10 and next_word.start - word.end > 0.2
    )
    return Audio(full_audio.samples[: int(16000 * (words[count - 1].end + 0.2))], 16000), words[
        :count
    ]


def compute_time_errors(actual, words):
    return np.abs(np.subtract([word[1:] for word in actual], [word[1:] for word in words]))


@pytest.mark.slow
def test_aligned_text_and_subtitles_match_textgrid_times(speech, caplog):
    audio, words = speech
    texts = [{2: "1990", 8: "wéekends"}.get(index, word.text) for index, word in enumerate(words)]
    phrases = [
        (" ".join(texts[segment]), words[segment][0].start, words[segment][-1].end)
        for segment in (slice(10), slice(10, None))
    ]
    for transcript in (" ".join(texts), format_srt(phrases)):
        actual = load_words(audio, transcript.encode())
        assert [word.text for word in actual] == texts
        assert (
            compute_time_errors(actual, words).mean() < 0.05
            and compute_time_errors(actual, words)[2].max() < 0.1
        )
    assert not caplog.text


@pytest.mark.slow
def test_unrelated_english_text_is_rejected_and_other_languages_are_accepted(speech, caplog):
    unrelated_text = (
        b"We hope that you and your family will be with us for the party in June, at our house."
    )
    with pytest.raises(InputError, match="does not match the speech.*which begins 'the first"):
        load_words(speech[0], unrelated_text)
    actual = load_words(speech[0], "我周末喜欢做的第一件事".encode())
    assert "".join(word.text for word in actual) == "我周末喜欢做的第一件事"
    assert "does not seem to be English" in caplog.text


@pytest.fixture
def tiny_whisper(monkeypatch):
    monkeypatch.setenv("GESTURES_WHISPER", "openai/whisper-tiny")


@pytest.mark.slow
def test_whisper_word_times_are_correct_between_long_silences(speech, tiny_whisper):
    audio, words = speech
    padded = Audio(np.pad(audio.samples, 40 * 16000), 16000)
    actual = load_words(padded, None, transcribe=True)
    assert [word.text for word in actual[:8]] == [word.text for word in words[:8]]
    assert (
        np.median(
            compute_time_errors(
                actual[:8], [(word.text, word.start + 40, word.end + 40) for word in words[:8]]
            )
        )
        < 0.05
    )
    assert actual[0].start > 40 and actual[-1].end < 40.3 + audio.seconds


@pytest.mark.slow
@pytest.mark.parametrize("name", make_noise_signals())
def test_whisper_returns_no_words_for_noise(name, tiny_whisper, caplog):
    assert load_words(Audio(make_noise_signals()[name], 16000), None, transcribe=True) == []
    assert "no words were used" in caplog.text
