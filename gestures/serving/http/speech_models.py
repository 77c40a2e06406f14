"""Whisper and the aligner for a replica: downloaded in the background, and cancellable."""

import os
import threading
import time
from collections.abc import Sequence

import torch

from gestures.common.cancellation import raise_if_cancelled
from gestures.common.errors import StorageError
from gestures.speech.pretrained import ALIGNER, WHISPER, PretrainedModel

_RETRY_SECONDS = 30  # Between a failed download and the next attempt.
_FAILURE_WAIT_SECONDS = 1  # An offline machine fails within this, so the cause can be reported.


class DownloadPendingError(Exception):
    """Not a `StorageError`, which would make phrase alignment fall back to even spacing."""


class _Download:
    def __init__(self, model: PretrainedModel):
        self._model, self._lock = model, threading.Lock()
        self._thread: threading.Thread | None = None
        self._error: str | None = None
        self._retry_time = 0.0

    def start(self) -> None:
        """Start a download, unless the files are local, one is running or one has just failed."""
        with self._lock:
            is_running = self._thread is not None and self._thread.is_alive()
            if is_running or time.monotonic() < self._retry_time or _is_local(self._model):
                return
            self._thread = threading.Thread(target=self._download, name="download", daemon=True)
            self._thread.start()

    def require_files(self) -> None:
        self.start()
        if self._thread and not self._error:
            self._thread.join(_FAILURE_WAIT_SECONDS)
        if _is_local(self._model):
            return
        if self._error:
            raise StorageError(self._error)
        raise DownloadPendingError(f"the speech model {self._model.name} is being downloaded")

    def _download(self) -> None:
        try:
            self._model.get_directory()
        except StorageError as error:
            self._error, self._retry_time = str(error), time.monotonic() + _RETRY_SECONDS


class SpeechModels:
    def __init__(self, device: str):
        self._device = device
        self._downloads = {model: _Download(model) for model in (WHISPER, ALIGNER)}
        self._load_locks = {model: threading.Lock() for model in self._downloads}
        self._hooked_networks: set[torch.nn.Module] = set()

    def require_files(self, model: PretrainedModel) -> None:
        """Raise `DownloadPendingError` or `StorageError` unless `model` is on this machine."""
        if model == WHISPER:  # Transcription uses the aligner too.
            self._downloads[ALIGNER].start()
        self._downloads[model].require_files()

    def load(self, model: PretrainedModel) -> None:
        """Load `model` from local files, with a cancellation check before each of its layers."""
        from gestures.speech.alignment.ctc_scores import load_aligner
        from gestures.speech.alignment.recognition import load_whisper

        with self._load_locks[model]:
            network = (load_whisper if model == WHISPER else load_aligner)(self._device)
            if network not in self._hooked_networks:
                for layer in _get_layers(network):
                    layer.register_forward_pre_hook(lambda *_: raise_if_cancelled())
                self._hooked_networks.add(network)


def _get_layers(network: torch.nn.Module) -> Sequence[torch.nn.Module]:
    stacks = (module for module in network.modules() if isinstance(module, torch.nn.ModuleList))
    return [layer for stack in stacks for layer in stack]


def _is_local(model: PretrainedModel) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return os.path.isdir(model.name) or all(
        isinstance(try_to_load_from_cache(model.name, file), str) for file in model.files
    )
