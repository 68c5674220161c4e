"""What loudness alone tells of a recording: where it can be cut, and where nobody speaks."""

import numpy as np
from numpy.typing import NDArray

from saltern.text.speech.mel import HOP, SAMPLE_RATE, WINDOW, Samples

_SILENT_BELOW = 1e-4  # -80 dB, or three steps of a 16-bit file: dither, and no more
_LAST_STRETCH = 5 * SAMPLE_RATE  # of a window, in which it ends
_END_PAUSE_HOPS = 20  # longer than the gap within a word before a "p" or a "t"
_SLACK = SAMPLE_RATE // 4  # by which a timestamp may miss the gap between two words
_GAP_HOPS = 6
_SYLLABLE = SAMPLE_RATE // 10


def is_silent(samples: Samples) -> bool:
    return bool(np.abs(samples).max() < _SILENT_BELOW)


def is_steady(samples: Samples) -> bool:
    """Whether it is like hum or hiss, with no syllable that stands out by 3 dB."""
    energy = _energy(samples, _SYLLABLE)
    return bool(len(energy) and energy.max() < 2 * np.median(energy))


def window_end(samples: Samples, start: int) -> int:
    """Where the window from `start` stops: with the recording, or else in its last good pause."""
    stop = start + WINDOW
    if stop >= len(samples):
        return len(samples)
    return _quietest(samples, stop - _LAST_STRETCH, stop, _END_PAUSE_HOPS)


def is_pause(samples: Samples, end: int) -> bool:
    """Whether the end of a window is 25 dB quieter than the stretch before it."""
    half = _END_PAUSE_HOPS * HOP // 2
    around, before = samples[end - half : end + half], samples[end - _LAST_STRETCH : end]
    return bool(300 * _energy(around, HOP).mean() <= _energy(before, HOP).mean())


def gap_near(samples: Samples, position: int) -> int:
    if not _SLACK <= position <= len(samples) - _SLACK:
        return position
    return _quietest(samples, position - _SLACK, position + _SLACK, _GAP_HOPS)


def _quietest(samples: Samples, start: int, stop: int, hops: int) -> int:
    """The middle of the quietest run of so many hops. Among equals, the last."""
    energy = _energy(samples[start:stop], HOP)
    runs = np.lib.stride_tricks.sliding_window_view(energy, hops).sum(axis=1)
    first = len(runs) - 1 - int(runs[::-1].argmin())
    return start + (first + hops // 2) * HOP


def _energy(samples: Samples, size: int) -> NDArray[np.float64]:
    """Of each whole run of `size` samples."""
    runs = samples[: len(samples) // size * size].reshape(-1, size)
    energy: NDArray[np.float64] = np.square(runs, dtype=np.float64).sum(axis=1)
    return energy
