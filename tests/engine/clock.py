"""A clock that only steps move, so that tests of timing are deterministic and time nothing."""

import random
from itertools import pairwise

_MEASURED_MS = ((1, 16), (2, 19), (4, 20), (8, 26), (16, 45), (256, 620))


def sixteen_bit(rows, keys):
    """SmolLM2-360M on two cores."""
    (low, low_ms), (high, high_ms) = next(p for p in pairwise(_MEASURED_MS) if rows <= p[1][0])
    return low_ms + (high_ms - low_ms) * (rows - low) / (high - low) + 0.0003 * keys


def int4(rows, keys):
    return 4 + 2 * rows + 0.0003 * keys


def sharp_knee(rows, keys):
    """The first rows are nearly free, which says nothing about the rest."""
    return max(12 + 0.25 * rows, 1.5 * rows) + 0.0002 * keys


def compute_bound(rows, keys):
    return 30 + 300 * rows + 0.03 * keys


def cheap_rows(rows, keys):
    return 0.1 + 0.001 * rows


class Clock:
    def __init__(self, step_ms):
        self.step_ms = step_ms
        self.jitter = 0.0  # each step takes up to this fraction more or less
        self.steps_ms = []
        self._now_s = 0.0
        self._random = random.Random(0)

    def __call__(self):
        return self._now_s

    def run(self, slices):
        rows = sum(s.stop - s.start for s in slices)
        keys = sum(sum(range(s.start, s.stop)) for s in slices)
        noise = 1 + self._random.uniform(-self.jitter, self.jitter)
        self.steps_ms.append(self.step_ms(rows, keys) * noise)
        self._now_s += self.steps_ms[-1] / 1000

    def wait(self, ms):
        self._now_s += ms / 1000
