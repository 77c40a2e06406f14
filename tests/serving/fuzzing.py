"""Seeded generators of malformed requests and messages."""

import json

from websockets.exceptions import ConnectionClosed

INVALID_VALUES = [
    None,
    True,
    -1,
    1e308,
    10**30,
    float("nan"),
    "",
    "x" * 300,
    "\ud800",
    [],
    [[]],
    {"a": 1},
]
START_FIELDS = [
    "rate",
    "encoding",
    "bones",
    "speaker",
    "seed",
    "intensity",
    "joints",
    "pose",
    "frame",
]
MESSAGE_FIELDS = {
    "words": ["words"],
    "text": ["pieces", "at"],
    "interrupt": ["time", "utterance", "pose"],
}
FORM_FIELDS = [
    "seed",
    "fps",
    "smooth",
    "intensity",
    "joints",
    "format",
    "speaker",
    "transcript_format",
]
INVALID_STRINGS = [
    "nan",
    "-inf",
    "1e999",
    "-3",
    "\x00",
    "é" * 999,
    "a\r\nb",
    "{}",
    ",,",
    "9" * 5000,
]


def corrupt_bytes(data, random):
    data = bytearray(data[: random.randrange(1, len(data))] if random.random() < 0.5 else data)
    for _ in range(random.randrange(1, 8)):
        data[random.randrange(min(len(data), 300))] = random.randrange(256)
    return bytes(data)


def send_malformed_request(server, samples, random):
    """Post one malformed request. `samples` holds a valid file for each upload field."""
    audio, kind = {"audio": samples["audio"]}, random.randrange(5)
    if kind == 0:
        return server.generate(
            audio, **{random.choice(FORM_FIELDS): random.choice(INVALID_STRINGS)}
        )
    if kind == 1:
        content_type = random.choice(
            ["multipart/form-data", "multipart/form-data; boundary=b", "application/json", "a/b"]
        )
        part = (
            b'--b\r\nContent-Disposition: form-data; name="audio"; filename="a"\r\n\r\nx\r\n--b--'
        )
        return server.http.request(
            random.choice(["POST", "POST", "PUT", "GET"]),
            "/v1/models/" + random.choice(["stargate/generate", "stargate/stream", "%ff/generate"]),
            content=corrupt_bytes(part, random),
            headers={"Content-Type": content_type},
        )
    field = random.choice(sorted(samples))
    return server.generate(audio | {field: corrupt_bytes(samples[field], random)})


def send_malformed_message(server, random):
    """Send one malformed message on a new socket. Return the close code, or None."""
    kind, start = (
        random.choice(["start", "raw", *MESSAGE_FIELDS]),
        {"type": "start", "encoding": "f32"},
    )
    invalid_value = random.choice(INVALID_VALUES)
    if kind == "start":
        messages = [json.dumps(start | {random.choice(START_FIELDS): invalid_value})]
    elif kind == "raw":
        raw_messages = [
            random.randbytes(999),
            "[" * 9999,
            "{",
            json.dumps(invalid_value),
            json.dumps({"type": invalid_value}),
        ]
        messages = [json.dumps(start), random.choice(raw_messages)][random.randrange(2) :]
    else:
        timed_word = ["a", 0, 1]
        timed_word[random.randrange(3)] = invalid_value
        value = random.choice([invalid_value, [timed_word]])
        messages = [
            json.dumps(start),
            json.dumps({"type": kind, random.choice(MESSAGE_FIELDS[kind]): value}),
        ]
    with server.open_socket() as stream_client:
        try:
            for message in messages:
                stream_client.send(message)
            stream_client.send(bytes(400))
            stream_client.send_json("flush")
        except ConnectionClosed:
            return stream_client.wait_for_close()[0]
        while (message := stream_client.receive())["type"] not in ("end", "error"):
            pass
        return message.get("code")
