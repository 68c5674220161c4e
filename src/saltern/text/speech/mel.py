"""Whisper's view of sound: 30 seconds at a time, as a log-mel spectrogram."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Samples = NDArray[np.float32]

SAMPLE_RATE = 16_000
HOP = 160  # samples from one frame to the next
FRAME = 400
WINDOW_FRAMES = 3000
WINDOW = WINDOW_FRAMES * HOP

_LEAST_POWER = 1e-10
_DECADES_KEPT = 8  # below the window's loudest value
# Slaney's scale is linear up to a knee, and from there takes 27 mels for each factor of 6.4.
_KNEE_HZ, _KNEE_MELS = 1000, 15
_LOG_STEP = np.log(6.4) / 27


def log_mel(samples: Samples, bins: int) -> NDArray[np.float32]:
    """[WINDOW_FRAMES, bins], for at most WINDOW samples. Silence fills the rest."""
    window = np.zeros(WINDOW)
    window[: len(samples)] = samples
    heard = min(WINDOW_FRAMES, (len(samples) + FRAME // 2) // HOP + 1)
    frames = sliding_window_view(np.pad(window, FRAME // 2, "reflect"), FRAME)[::HOP][:heard]
    spectrum = np.fft.rfft(frames * np.hanning(FRAME + 1)[:-1])
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)
    mels = np.zeros((bins, WINDOW_FRAMES))
    # Not a matrix product: BLAS would start threads beside the engine's, and its sums vary by CPU.
    for row, (first, weights) in zip(mels, _filters(bins), strict=True):
        row[:heard] = (power[first : first + len(weights)] * weights[:, None]).sum(axis=0)
    decades = np.log10(np.maximum(mels, _LEAST_POWER))
    scaled: NDArray[np.float64] = np.maximum(decades, decades.max() - _DECADES_KEPT) / 4 + 1
    return np.ascontiguousarray(scaled.T, np.float32)


@cache
def _filters(bins: int) -> list[tuple[int, NDArray[np.float64]]]:
    """Triangles of equal area: for each, its first frequency and its weights from there on."""
    highest = _KNEE_MELS + np.log(SAMPLE_RATE / 2 / _KNEE_HZ) / _LOG_STEP
    mels = np.linspace(0, highest, bins + 2)
    edges = _KNEE_HZ * np.where(
        mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    )
    hertz = np.fft.rfftfreq(FRAME, 1 / SAMPLE_RATE)
    filters = []
    for low, peak, high in sliding_window_view(edges, 3):
        first, stop = np.searchsorted(hertz, (low, high))
        weights = np.interp(hertz[first:stop], (low, peak, high), (0, 2 / (high - low), 0))
        filters.append((int(first), weights))
    return filters
