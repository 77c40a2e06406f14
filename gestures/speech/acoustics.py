"""Acoustic features. Each feature row depends on one short window of audio only.

Training, offline generation and streaming therefore share this code and get identical values.
"""

from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from gestures.common import cache as disk_cache
from gestures.common.settings import Settings

SAMPLE_RATE = 16_000

_POWER_FLOOR = 1e-7  # -70 dBFS, so that digital silence resembles a low noise floor.
_MFCC_BANDS = 64
_ONSET_BANDS = 40
_ROWS_PER_BLOCK = 256  # The spectra of one block fit in the CPU cache.


class Track(Settings):
    """One acoustic feature. Row *n* is centered on sample floor(*n* × 16,000 / `rate`)."""

    kind: Literal["filterbank", "mfcc", "onset"]
    rate: int  # Rows per second.
    channels: int = 1
    window: int = 400  # Length of the Hamming window, in samples.

    def get_first_sample(self, row: int) -> int:
        """Return the index of the first sample that `row` reads. Onsets also read `row - 1`."""
        return (row - (self.kind == "onset")) * SAMPLE_RATE // self.rate - self.window // 2

    def get_end_sample(self, row: int) -> int:
        """Return the exclusive end index of the samples that `row` reads."""
        return row * SAMPLE_RATE // self.rate - self.window // 2 + self.window

    def compute_rows(self, samples: np.ndarray, rows: range, sample_offset: int = 0) -> Tensor:
        """Return (len(rows), channels) features. `samples[0]` has the index `sample_offset`.

        Samples outside the array are zeros.
        """
        blocks = (rows[i : i + _ROWS_PER_BLOCK] for i in range(0, len(rows), _ROWS_PER_BLOCK))
        return torch.cat([self._compute_block(samples, block, sample_offset) for block in blocks])

    def _compute_block(self, samples: np.ndarray, rows: range, sample_offset: int) -> Tensor:
        start, end = self.get_first_sample(rows[0]), self.get_end_sample(rows[-1])
        audio = np.zeros(end - start, np.float32)
        available = samples[max(start - sample_offset, 0) : max(end - sample_offset, 0)]
        audio[max(sample_offset - start, 0) :][: len(available)] = available
        row_indices = np.arange(rows.start - (self.kind == "onset"), rows.stop)
        starts = row_indices * SAMPLE_RATE // self.rate - self.window // 2 - start
        windows = torch.from_numpy(sliding_window_view(audio, self.window)[starts])
        if self.kind == "filterbank":
            return _compute_log_mel(windows, self.channels)
        if self.kind == "mfcc":
            return _compute_log_mel(windows, _MFCC_BANDS) @ _get_dct_matrix(self.channels)
        return (
            _compute_log_mel(windows, _ONSET_BANDS).diff(dim=0).clamp_min(0).mean(1, keepdim=True)
        )


def _compute_log_mel(windows: Tensor, band_count: int) -> Tensor:
    # With 8 FFT points per band, even the narrowest mel filter covers at least one bin.
    fft_size = 1 << (max(windows.shape[1], 8 * band_count) - 1).bit_length()
    spectrum = torch.fft.rfft(windows * _get_hamming_window(windows.shape[1]), fft_size)
    squares = torch.view_as_real(spectrum).square()
    power = squares[..., 0] + squares[..., 1]
    return (power @ _get_mel_filters(fft_size, band_count) + _POWER_FLOOR).log()


@cache
def _get_hamming_window(length: int) -> Tensor:
    window = torch.hamming_window(length)
    return window / window.norm()


@cache
def _get_mel_filters(fft_size: int, band_count: int) -> Tensor:
    options: dict[str, Any] = {
        "sr": SAMPLE_RATE,
        "n_fft": fft_size,
        "n_mels": band_count,
        "htk": True,
        "norm": 1,
    }

    def compute_filters() -> dict[str, np.ndarray]:
        import librosa  # The import takes seconds, so the filters are cached on disk.

        return {"filters": librosa.filters.mel(**options).T}

    return torch.tensor(
        disk_cache.get_or_compute_arrays("mel", options, ["librosa"], compute_filters)["filters"]
    )


@cache
def _get_dct_matrix(coefficient_count: int) -> Tensor:
    """Return the orthonormal DCT-II matrix, (bands, coefficient_count)."""
    band_centers = np.arange(_MFCC_BANDS) + 0.5
    basis = np.cos(np.outer(band_centers, np.arange(coefficient_count)) * np.pi / _MFCC_BANDS)
    return torch.from_numpy(basis / np.linalg.norm(basis, axis=0)).float()
