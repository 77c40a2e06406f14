"""An LRU cache of word embeddings for live streams, filled on a separate thread."""

import heapq
import itertools
import logging
import threading
import time
from collections import OrderedDict
from concurrent.futures import Executor

from torch import Tensor

from gestures.inference.model import WordEmbedder
from gestures.inference.utterance import Utterance

_MAX_CACHED_WORDS = 20_000
_BATCH_SIZE = 32  # Also the limit per stream and call, so that a long text delays no other stream.
_MAX_QUEUED_WORDS = 4096
# A forward pass reads all encoder weights whatever its batch size, so passes are rate-limited.
_BATCH_INTERVAL_SECONDS = 0.1

logger = logging.getLogger(__name__)


class EmbeddingCache:
    def __init__(self, encoder: WordEmbedder, executor: Executor):
        self._encoder, self._executor, self._lock = encoder, executor, threading.Lock()
        # Least recently used first. None marks a word that the encoder has just failed on.
        self._cache: OrderedDict[str, Tensor | None] = OrderedDict()
        self._queued_words: dict[str, None] = {}
        self._is_running, self._urgent_event, self._last_batch_time = False, threading.Event(), 0.0

    def assign_embeddings(self, utterance: Utterance, is_urgent: bool) -> None:
        """Give `utterance` its cached embeddings, and queue its earliest uncached words."""
        if not (start_times := utterance.pending_words):
            return
        embeddings = {}
        with self._lock:
            for text in heapq.nsmallest(_BATCH_SIZE, start_times, key=start_times.__getitem__):
                if (vector := self._cache.get(text)) is not None:
                    self._cache.move_to_end(text)
                    embeddings[text] = vector
                # Treat the word as silence now, and retry it when it next occurs.
                elif text in self._cache:
                    del self._cache[text], start_times[text]
                elif len(self._queued_words) < _MAX_QUEUED_WORDS:
                    self._queued_words[text] = None
                    if is_urgent:
                        self._urgent_event.set()
            if self._queued_words and not self._is_running:
                self._is_running = True
                self._executor.submit(self._embed_queued_words)
        utterance.set_word_embeddings(embeddings)

    def _embed_queued_words(self) -> None:
        while True:
            self._urgent_event.wait(
                self._last_batch_time + _BATCH_INTERVAL_SECONDS - time.monotonic()
            )
            with self._lock:
                self._urgent_event.clear()
                if not (texts := list(itertools.islice(self._queued_words, _BATCH_SIZE))):
                    self._is_running = False
                    return
            self._last_batch_time = time.monotonic()
            try:
                vectors = [vector.clone() for vector in self._encoder.embed(texts)]
            except Exception:  # Streams continue without these words.
                logger.exception("words could not be embedded")
                vectors = []
            with self._lock:
                self._cache.update(itertools.zip_longest(texts, vectors))
                for text in texts:
                    del self._queued_words[text]
                while len(self._cache) > _MAX_CACHED_WORDS:
                    self._cache.popitem(last=False)
