"""Writers for the transcript format of each supported tool and service."""

import base64
import csv
import io
import json

import numpy as np

from gestures import Audio, Word
from gestures.speech.transcripts.timed_words import encode_textgrid
from gestures.speech.words import load_words


def load_transcript(transcript, seconds=4, **options):
    if isinstance(transcript, dict | list):
        transcript = json.dumps(transcript)
    data = transcript.encode() if isinstance(transcript, str) else transcript
    return load_words(Audio(np.zeros(round(seconds * 8000), np.float32), 8000), data, **options)


def assert_words_close(actual, expected, tolerance=1e-6):
    assert [word[0] for word in actual] == [word[0] for word in expected]
    np.testing.assert_allclose(
        [word[1:] for word in actual], [word[1:] for word in expected], atol=tolerance
    )


def to_milliseconds(seconds):
    return round(1000 * seconds)


def format_timestamp(seconds, separator=","):
    total_ms = to_milliseconds(seconds)
    return f"00:{total_ms // 60000:02}:{total_ms // 1000 % 60:02}{separator}{total_ms % 1000:03}"


def format_table(rows, delimiter=","):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows(rows)
    return output.getvalue()


def make_word_records(words, key="word", **extra_fields):
    return [
        {key: f" {text}", "start": start, "end": end, **extra_fields} for text, start, end in words
    ]


def make_segment(words):
    return {"start": words[0][1], "end": words[-1][2], "text": " ".join(word[0] for word in words)}


def make_timed_characters(words):
    timed_characters = []
    for text, start, end in words:
        letters = text.rstrip(",.")
        edges = (
            np.linspace(to_milliseconds(start), to_milliseconds(end), len(letters) + 1)
            .round()
            .tolist()
        )
        timed_characters += zip(letters, edges, edges[1:], strict=False)
        timed_characters += [
            (symbol, to_milliseconds(end), to_milliseconds(end) + 20)
            for symbol in text[len(letters) :]
        ]
        timed_characters.append((" ", to_milliseconds(end), to_milliseconds(end)))
    return timed_characters


def make_elevenlabs_response(words):
    symbols, starts, ends = zip(*make_timed_characters(words), strict=True)
    alignment = {
        "characters": symbols,
        "character_start_times_seconds": [start / 1000 for start in starts],
        "character_end_times_seconds": [end / 1000 for end in ends],
    }
    return {"audio_base64": "", "alignment": alignment, "normalized_alignment": None}


def make_elevenlabs_message(timed_characters, start_ms, duration_ms):
    """Build a WebSocket message with `duration_ms` of audio, starting at `start_ms`."""
    alignment = {
        "chars": [symbol for symbol, _, _ in timed_characters],
        "charStartTimesMs": [start - start_ms for _, start, _ in timed_characters],
        "charDurationsMs": [end - start for _, start, end in timed_characters],
    }
    encoded_audio = base64.b64encode(bytes(round(duration_ms))).decode()
    return {"audio": encoded_audio, "alignment": alignment if timed_characters else None}


def format_elevenlabs_stream(words, seconds=4):
    timed_characters = make_timed_characters(words)
    split_ms = timed_characters[2][1]
    messages = [
        make_elevenlabs_message(timed_characters[:2], 0, split_ms // 2),
        make_elevenlabs_message([], 0, split_ms - split_ms // 2),
        make_elevenlabs_message(
            timed_characters[2:], split_ms, to_milliseconds(seconds) - split_ms
        ),
        {"isFinal": True},
    ]
    return "\n".join(map(json.dumps, messages))


def make_azure_events(words):
    events = [
        {
            "audioOffset": to_milliseconds(start) * 10_000,
            "duration": to_milliseconds(end - start) * 10_000,
            "text": text,
        }
        for text, start, end in words
    ]
    sentence = {**events[0], "text": "the whole sentence", "boundaryType": "SentenceBoundary"}
    return [sentence, *({**event, "boundaryType": "WordBoundary"} for event in events)]


def format_srt(words):
    return "".join(
        f"{number}\r\n{format_timestamp(start)} --> {format_timestamp(end)}\r\n"
        f"<i>{text}</i>\r\n\r\n"
        for number, (text, start, end) in enumerate(words, start=1)
    )


def format_highlighted_srt(words):
    return format_srt(
        (" ".join(f"<u>{item[0]}</u>" if item is word else item[0] for item in words), *word[1:])
        for word in words
    )


def format_vtt(words):
    return "WEBVTT - talk\n\nNOTE made by\nsome tool\n\n" + "".join(
        f"cue\n{format_timestamp(start, '.')[3:]} --> {format_timestamp(end, '.')[3:]} "
        f"align:start\n<v Anna>{text}\n\n"
        for text, start, end in words
    )


WRITERS = {
    "textgrid": lambda words: encode_textgrid([Word(*word) for word in words], 4).decode(),
    "whisper": lambda words: {
        "segments": [{**make_segment(words), "words": make_word_records(words)}]
    },
    "whisperx": lambda words: {
        "segments": [{**make_segment(words), "words": make_word_records(words, score=0.9)}],
        "word_segments": make_word_records(words),
    },
    "openai": lambda words: {
        "duration": 4,
        "segments": [make_segment(words)],
        "words": make_word_records(words),
    },
    "huggingface": lambda words: {
        "text": make_segment(words)["text"],
        "chunks": [{"text": f" {text}", "timestamp": times} for text, *times in words],
    },
    "elevenlabs http": make_elevenlabs_response,
    "elevenlabs socket": format_elevenlabs_stream,
    "elevenlabs recognizer": lambda words: {
        "words": make_word_records(words, "text", type="word")
        + make_word_records([("(laughs)", 3.9, 4)], "text", type="audio_event")
    },
    "azure events": make_azure_events,
    "azure python": lambda words: [
        {
            "audio_offset": to_milliseconds(start) * 10_000,
            "duration": format_timestamp(end - start, ".")[1:],
            "text": text,
        }
        for text, start, end in words
    ],
    "azure batch": lambda words: [
        {
            "Text": text,
            "AudioOffset": to_milliseconds(start),
            "Duration": to_milliseconds(end - start),
        }
        for text, start, end in [*words, (".", 3.9, 4)]
    ],
    "talkinghead": lambda words: {
        "words": [text for text, _, _ in words],
        "wtimes": [to_milliseconds(start) for _, start, _ in words],
        "wdurations": [to_milliseconds(end - start) for _, start, end in words],
    },
    "json triples": list,
    "genea": lambda words: "".join(f"{start}\t{end}\t{text}\n" for text, start, end in words),
    "genea with spaces": lambda words: "".join(
        f"{start} {end} {text}\n" for text, start, end in words
    ),
    "whisper-tsv": lambda words: format_table(
        [
            ("start", "end", "text"),
            *((to_milliseconds(start), to_milliseconds(end), text) for text, start, end in words),
        ],
        "\t",
    ),
    "csv": lambda words: format_table([("word", "start", "end"), *words]),
    "csv without a header": format_table,
    "csv with decimal commas": lambda words: format_table(
        [["My talk"], [], ("End (s)", "Word", "Start (s)")]
        + [
            (f"{end}".replace(".", ","), text, f"{start}".replace(".", ","))
            for text, start, end in words
        ],
        ";",
    ),
    "csv with durations": lambda words: format_table(
        [
            ("word", "start_ms", "duration_ms"),
            *(
                (text, to_milliseconds(start), to_milliseconds(end - start))
                for text, start, end in words
            ),
        ]
    ),
    "csv of the montreal aligner": lambda words: format_table(
        [("Begin", "End", "Label", "Type")]
        + [(start, end, text, kind) for kind in ("words", "phones") for text, start, end in words]
    ),
    "srt": format_srt,
    "srt with highlights": format_highlighted_srt,
    "vtt": format_vtt,
}


def write_transcript(name, words):
    content = WRITERS[name](words)
    return (content if isinstance(content, str) else json.dumps(content)).encode()
