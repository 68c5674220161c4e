"""Finds where a recording can be cut without cutting a word."""

import numpy as np

from saltern.text.speech.mel import HOP, SAMPLE_RATE, WINDOW, Samples

_SILENT_BELOW = 1e-4  # -80 dB, or three steps of a 16-bit file: dither, and no more
_LAST_STRETCH = 5 * SAMPLE_RATE  # of a window, in which it ends
_END_PAUSE_HOPS = 20  # longer than the gap within a word before a "p" or a "t"
_SLACK = SAMPLE_RATE // 4  # by which a timestamp may miss the gap between two words
_GAP_HOPS = 6


def is_silent(samples: Samples) -> bool:
    return bool(np.abs(samples).max() < _SILENT_BELOW)


def window_end(samples: Samples, start: int) -> int:
    """Where the window from `start` stops: with the recording, or else in its last good pause."""
    stop = start + WINDOW
    if stop >= len(samples):
        return len(samples)
    return _quietest(samples, stop - _LAST_STRETCH, stop, _END_PAUSE_HOPS)


def gap_near(samples: Samples, position: int) -> int:
    if not _SLACK <= position <= len(samples) - _SLACK:
        return position
    return _quietest(samples, position - _SLACK, position + _SLACK, _GAP_HOPS)


def _quietest(samples: Samples, start: int, stop: int, hops: int) -> int:
    """The middle of the quietest run of so many hops. Among equals, the last."""
    energy = np.square(samples[start:stop], dtype=np.float64).reshape(-1, HOP).sum(axis=1)
    runs = np.lib.stride_tricks.sliding_window_view(energy, hops).sum(axis=1)
    first = len(runs) - 1 - int(runs[::-1].argmin())
    return start + (first + hops // 2) * HOP
