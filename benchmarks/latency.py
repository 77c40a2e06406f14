"""Measures the frame latency of live streams through Ray Serve, with local clients.

    python benchmarks/latency.py [--live RUN] [--semgest RUN] [--seconds 60] [--streams 1,8,16,32]

It starts `gestures serve` on loopback, with untrained full-size models unless it is given others.
Each client sends 40 ms packets at real time, and 2.5 words a second. A frame's latency is measured
from the sending of the packet that contains its timestamp.
"""

import argparse
import asyncio
import contextlib
import json
import signal
import struct
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
from websockets.asyncio.client import connect

sys.path.insert(0, str(Path(__file__).parents[1]))

from gestures.corpus import synthetic
from gestures.models.registry import make_config
from gestures.speech.text_encoder.word_embeddings import BERT
from gestures.speech.transcripts.timed_words import Word
from tests.support import (
    build_command,
    build_generator,
    connect_to_server,
    find_free_port,
    get_synthetic_take,
    save_generator,
)

TARGET_MS, ABORT_MS = 250, 2000
RATE, PACKET_SECONDS, WORD_SECONDS = 16_000, 0.04, 0.4
VOCABULARY_SIZE = 15_000


class SpeechSampler:
    """Samples speech whose words follow Zipf's law, over a vocabulary that is not yet cached."""

    def __init__(self) -> None:
        tokens = json.loads((BERT.get_directory() / "tokenizer.json").read_text())["model"]["vocab"]
        self._words = [word for word in tokens if word.isascii() and word.isalpha()][
            :VOCABULARY_SIZE
        ]
        self._random, self.samples = (
            np.random.default_rng(0),
            get_synthetic_take(sentences=16).audio,
        )

    def shuffle_vocabulary(self) -> None:
        self._random.shuffle(self._words)

    def sample_words(self, seconds: float) -> list[Word]:
        weights = 1 / np.arange(1, len(self._words) + 1)
        word_indices = self._random.choice(
            len(weights), int(seconds / WORD_SECONDS), p=weights / weights.sum()
        )
        return [
            Word(self._words[word], index * WORD_SECONDS, (index + 0.9) * WORD_SECONDS)
            for index, word in enumerate(word_indices)
        ]

    def sample_audio(self, seconds: float) -> np.ndarray:
        shifted = np.roll(self.samples, self._random.integers(len(self.samples)))
        return np.resize(shifted, round(seconds * RATE))


async def measure_stream(
    url: str, pcm: bytes, words: list[Word], start_time: float, bones: str
) -> list[float]:
    """Return each frame's latency in seconds."""
    packet_bytes, send_times, latencies = round(2 * RATE * PACKET_SECONDS), [], []
    async with connect(url, compression=None, proxy=None) as socket:
        await socket.send(json.dumps({"type": "start", "rate": RATE, "bones": bones}))
        fps = json.loads(await socket.recv())["fps"]

        async def send_speech() -> None:
            for packet_index, offset in enumerate(range(0, len(pcm), packet_bytes)):
                await asyncio.sleep(start_time + packet_index * PACKET_SECONDS - time.monotonic())
                while words and words[0].start < (packet_index + 1) * PACKET_SECONDS:
                    await socket.send(json.dumps({"type": "words", "words": [words.pop(0)]}))
                send_times.append(time.monotonic())
                await socket.send(pcm[offset : offset + packet_bytes])
            await socket.send(json.dumps({"type": "flush"}))

        send_task = asyncio.create_task(send_speech())
        while isinstance(message := await socket.recv(), bytes):
            now, (_, first, count) = time.monotonic(), struct.unpack_from("<3I", message)
            packets = (
                int(frame / fps / PACKET_SECONDS + 1e-6) for frame in range(first, first + count)
            )
            latencies += [now - send_times[packet] for packet in packets]
        await send_task
        assert json.loads(message) == {"type": "end", "utterance": 0, "frames": len(latencies)}, (
            message
        )
    return latencies


async def measure_streams(
    url: str, sampler: SpeechSampler, count: int, seconds: float, bones: str
) -> np.ndarray:
    stream_inputs = [
        (
            (sampler.sample_audio(seconds) * 32767).astype("<i2").tobytes(),
            sampler.sample_words(seconds),
        )
        for _ in range(count)
    ]
    starts = time.monotonic() + 1 + np.random.default_rng(count).random(count)
    async with asyncio.timeout(3 * seconds + 30):
        coroutines = (
            measure_stream(url, *stream_input, start, bones)
            for stream_input, start in zip(stream_inputs, starts, strict=True)
        )
        return 1000 * np.concatenate(await asyncio.gather(*coroutines))


@contextlib.contextmanager
def post_continuously(client: httpx.Client, name: str, files: dict[str, bytes]) -> Iterator[None]:
    """Post `files` to the model `name` repeatedly until the block exits."""
    stop, durations = threading.Event(), []

    def post_until_stopped() -> None:
        while not stop.is_set():
            start_time = time.monotonic()
            client.post(f"/v1/models/{name}/generate", files=files).raise_for_status()
            durations.append(time.monotonic() - start_time)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(post_until_stopped)
        try:
            yield
        finally:
            stop.set()
        future.result()
    print(f"    {len(durations)} one-minute files served, median {np.median(durations):.2f} s")


def get_cpu_seconds(server: psutil.Process) -> Counter:
    cpu_seconds = Counter(clients=time.process_time())
    for process in [server, *server.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            title = " ".join(process.cmdline())
            components = {
                "gestures-live": "replica",
                "gestures-semgest": "semgest",
                "Proxy": "proxy",
            }
            component = next(
                (name for pattern, name in components.items() if pattern in title), "rest of Ray"
            )
            cpu_seconds[component] += sum(process.cpu_times()[:2])
    return cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--live", type=Path, help="A STARGATE model of the `live` preset.")
    parser.add_argument("--semgest", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--streams", default="1,8,16,24,32,48")
    parser.add_argument(
        "--beside-files", type=int, default=8, help="The stream count while files are served."
    )
    parser.add_argument("--bones", choices=["model", "vrm"], default="model")
    options, sampler, port = parser.parse_args(), SpeechSampler(), find_free_port()
    url = f"ws://127.0.0.1:{port}/v1/models/live/stream"

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for name, kind, preset in (("live", "stargate", "live"), ("semgest", "semgest", "base")):
            if model_path := getattr(options, name):
                (directory / name).symlink_to(model_path.absolute())
            else:
                width = make_config(kind, preset).text_encoder().get_width()
                save_generator(
                    directory / name, kind, build_generator(kind, preset, word_width=width)
                )
        synthetic.write_speech(
            directory / "minute", sampler.sample_audio(60), sampler.sample_words(60)
        )
        minute_files = {
            field: (directory / f"minute.{suffix}").read_bytes()
            for field, suffix in (("audio", "wav"), ("transcript", "TextGrid"))
        }
        server = psutil.Popen(
            build_command("serve", directory / "live", directory / "semgest", "--port", port),
            stdout=sys.stderr,
        )

        def measure_latency(count: int, title: str = "") -> float:
            sampler.shuffle_vocabulary()
            initial_cpu_seconds, start_time = get_cpu_seconds(server), time.monotonic()
            latencies = asyncio.run(
                measure_streams(url, sampler, count, options.seconds, options.bones)
            )
            cpu_seconds, elapsed = (
                get_cpu_seconds(server) - initial_cpu_seconds,
                time.monotonic() - start_time,
            )
            median, p99 = np.percentile(latencies, [50, 99])
            cores = ", ".join(
                f"{component} {seconds / elapsed:.2f}" for component, seconds in cpu_seconds.items()
            )
            print(
                f"{count:3} streams{title}: median {median:.0f} ms, p99 {p99:.0f} ms, max "
                f"{latencies.max():.0f} ms, over {len(latencies)} frames; cores: {cores}",
                flush=True,
            )
            return p99

        try:
            client, max_stream_count = connect_to_server(server, port), 0
            for count in map(int, options.streams.split(",")):
                if (p99 := measure_latency(count)) <= TARGET_MS:
                    max_stream_count = max(max_stream_count, count)
                elif p99 > ABORT_MS:
                    break
            print(f"Maximum streams with p99 within {TARGET_MS} ms: {max_stream_count}")
            for name in ("semgest", "live") if options.beside_files else ():
                with post_continuously(client, name, minute_files):
                    measure_latency(options.beside_files, f" while {name} serves files")
        finally:
            stop_time = time.monotonic()
            server.send_signal(signal.SIGINT)
            server.wait(120)
            print(f"The idle server exited in {time.monotonic() - stop_time:.1f} s (target: 5 s)")


if __name__ == "__main__":
    main()
