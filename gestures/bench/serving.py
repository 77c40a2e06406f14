"""Benchmarks generation over HTTP and the WebSocket, with Ray Serve and a local client."""

import json
import socket
import wave
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import requests
from websockets.sync.client import connect

from gestures.bench.measurement import Measurement, PeakMemoryMonitor, measure_median_over_items
from gestures.bench.plan import BenchmarkPlan
from gestures.bench.speech import SpeechFiles, list_recordings
from gestures.serving.launch import run_service
from gestures.speech.audio.waveform import read_audio
from gestures.speech.words import load_words

_HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 1200


def measure_serving(plan: BenchmarkPlan) -> Iterator[Measurement]:
    """Serve one model at a time, so that it has the same cores as in the Python API benchmark."""
    for case in plan.cases:
        if not (durations := plan.get_durations(case, "service")):
            continue
        with socket.create_server((_HOST, 0)) as probe:
            port = probe.getsockname()[1]
        with run_service([plan.get_model_directory(case)], _HOST, port):
            child_processes = psutil.Process().children(recursive=True)
            address = f"{_HOST}:{port}/v1/models/{case}"
            for interface, series, prepare_request in (
                ("http", "files", _prepare_http_request),
                ("websocket", "streams", _prepare_stream_request),
            ):
                for duration in (0, *durations) if interface in plan.sections else ():
                    recordings = list_recordings(plan, duration, series)[: None if duration else 1]
                    senders = [prepare_request(address, recording) for recording in recordings]
                    with PeakMemoryMonitor(child_processes) as monitor:
                        elapsed = measure_median_over_items(senders, lambda send: send())
                    if duration:
                        yield Measurement(
                            what=interface,
                            subject=str(case),
                            speech=duration,
                            value=elapsed,
                            peak_mb=monitor.peak_mb,
                        )


def _prepare_http_request(address: str, recording: SpeechFiles) -> Callable[[], None]:
    def send_request(files: dict[str, tuple[str, bytes]]) -> None:
        with requests.Session() as session:
            session.trust_env = False  # Ignore proxy variables for this loopback request.
            response = session.post(
                f"http://{address}/generate", files=files, timeout=_TIMEOUT_SECONDS
            )
        if not response.ok:
            raise RuntimeError(f"HTTP {response.status_code}: {response.text[:200]}")

    paths = {"audio": recording.audio, "transcript": recording.transcript}
    return partial(
        send_request, {field: (path.name, path.read_bytes()) for field, path in paths.items()}
    )


def _prepare_stream_request(address: str, recording: SpeechFiles) -> Callable[[], None]:
    """Return a function that sends 1 s audio messages unthrottled and waits for the last frame."""
    words = load_words(read_audio(recording.audio), recording.transcript)
    with wave.open(str(recording.audio)) as file:
        sample_rate = file.getframerate()
        audio_chunks = list(iter(partial(file.readframes, sample_rate), b""))
    initial_messages = [{"type": "start", "rate": sample_rate}, {"type": "words", "words": words}]
    messages = [*map(json.dumps, initial_messages), *audio_chunks, json.dumps({"type": "flush"})]

    def send_stream() -> None:
        url = f"ws://{address}/stream"
        with (
            ThreadPoolExecutor(1) as executor,
            connect(url, proxy=None, compression=None) as websocket,
        ):
            executor.map(websocket.send, messages)
            while True:
                if isinstance(message := websocket.recv(_TIMEOUT_SECONDS), str):
                    if (reply := json.loads(message))["type"] == "error":
                        raise RuntimeError(reply["detail"])
                    if reply["type"] == "end":
                        return

    return send_stream
