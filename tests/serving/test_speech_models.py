"""Requests that need Whisper or the aligner. The Hub's client is replaced by a local fake."""

import threading
from types import SimpleNamespace

import huggingface_hub
import pytest

from gestures.common.cancellation import RequestCancelledError, use_cancel_event
from gestures.serving.http import speech_models
from gestures.speech.alignment.ctc_scores import load_aligner, score_letters
from gestures.speech.alignment.recognition import load_whisper, recognize_speech
from gestures.speech.pretrained import ALIGNER, WHISPER
from tests.serving.support import WORDS, LocalServer
from tests.support import get_synthetic_take, wait_until

PLAIN_TEXT = " ".join(word.text for word in WORDS)
SUBTITLES = f"1\n00:00:00,000 --> 00:00:02,000\n{PLAIN_TEXT}\n"


@pytest.fixture(scope="module")
def aligner_directory():
    return ALIGNER.get_directory()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub whose downloads block until `released` is set, and fail while `source` is None."""
    hub = SimpleNamespace(released=threading.Event(), source=None, thread_names=[])

    def find_cached(name, file, revision=None):
        return str(path) if (path := tmp_path / name / file).exists() else None

    def download(name, file, revision=None):
        hub.thread_names.append(threading.current_thread().name)
        hub.released.wait(120)
        if hub.source is None:
            raise ConnectionError
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / name / file).symlink_to(hub.source / file)
        return find_cached(name, file)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", find_cached)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    yield hub
    hub.released.set()


@pytest.fixture
def server(models):
    with LocalServer({"stargate": models["stargate"]}) as local_server:
        yield local_server


@pytest.mark.parametrize(
    "fields",
    [{"transcribe": True}, {"transcript": PLAIN_TEXT}, {"transcript": SUBTITLES}],
    ids=["whisper", "plain_text", "subtitles"],
)
def test_a_request_gets_503_while_its_model_downloads(hub, server, files, fields):
    for _ in range(2):
        response = server.generate({"audio": files["audio"]}, **fields)
        assert response.status_code == 503 and "Retry-After" in response.headers
        assert "is being downloaded" in response.json()["detail"]
    assert hub.thread_names == ["download"] * (2 if "transcribe" in fields else 1)
    assert server.generate(files).status_code == 200


def test_a_failed_download_is_reported_and_subtitles_fall_back(hub, server, files):
    hub.released.set()
    audio = {"audio": files["audio"]}
    wait_until(
        lambda: "gestures download speech" in server.generate(audio, transcript=PLAIN_TEXT).text
    )
    response = server.generate(audio, transcript=SUBTITLES)
    assert response.status_code == 200 and "spread evenly" in response.headers["Gestures-Notes"]
    assert hub.thread_names == ["download"]


@pytest.mark.slow
def test_a_request_succeeds_after_a_failed_download_is_retried(
    aligner_directory, hub, server, files, monkeypatch
):
    def post_plain_text():
        return server.generate({"audio": files["audio"]}, transcript=PLAIN_TEXT)

    monkeypatch.setattr(speech_models, "_RETRY_SECONDS", 0)
    hub.released.set()
    wait_until(lambda: "could not be downloaded" in post_plain_text().text)
    hub.source = aligner_directory
    response = wait_until(lambda: (response := post_plain_text()).status_code != 503 and response)
    assert response.status_code == 200 and int(response.headers["Gestures-Words"]) > 0
    assert set(hub.thread_names) == {"download"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "load_network", "run_network"),
    [(ALIGNER, load_aligner, score_letters), (WHISPER, load_whisper, recognize_speech)],
    ids=["aligner", "whisper"],
)
def test_a_speech_model_stops_at_the_next_layer_when_cancelled(
    model, load_network, run_network, monkeypatch
):
    monkeypatch.setenv(WHISPER.environment_variable, "openai/whisper-tiny")
    speech_models.SpeechModels("cpu").load(model)
    cancel_event, finished_layers = threading.Event(), []

    def cancel_after_layer(layer, *_):
        finished_layers.append(layer)
        cancel_event.set()

    layers = speech_models._get_layers(load_network("cpu"))
    hooks = [layer.register_forward_hook(cancel_after_layer) for layer in layers]
    try:
        with use_cancel_event(cancel_event), pytest.raises(RequestCancelledError):
            run_network(get_synthetic_take().audio, "cpu")
    finally:
        for hook in hooks:
            hook.remove()
    assert len(finished_layers) == 1
