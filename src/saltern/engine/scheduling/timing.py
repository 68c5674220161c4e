"""Learns what a step costs on this machine, from the steps that it runs.

    seconds = pace * (1 + light_price * light rows + bulk_price * (bulk rows + key_price * keys))

The 1 is a pass over the weights. A step's first few stream rows are light, since their arithmetic
hides behind that pass. All other rows are bulk. Decisions use the prices alone, so a machine that
slows down as a whole changes none of them.
"""

from dataclasses import dataclass
from math import exp, log, sqrt
from operator import mul

FEW_ROWS = 24
"""A step with this many rows is bound by arithmetic, not by reading the weights."""

LONGEST_PAUSE = 5
"""How long a step with prompt rows may take, in steps of its streams alone."""

YIELDING_PAUSE = 1.4
"""The same, for the prompts of a tenant that yields to a lighter one."""

# Each holds the pace, then the light, bulk and key prices.
_FIRST_GUESS = (0.01, 0.2, 0.25, 1 / 3000)
_LOWEST = tuple(map(log, (1e-9, 0.002, 0.002, 1e-5)))
_HIGHEST = tuple(map(log, (1e9, 8, 16, 0.005)))
# Variances of logarithms.
_FIRST_DOUBT = (100.0, 0.5, 0.5, 0.5)
_ROWS_COVARY = 0.4  # where bulk rows are dear, so are light ones: a prompt tells about drafts
_DRIFT = (4e-4, 1e-4, 1e-4, 1e-4)  # per step
_JITTER = 0.03


@dataclass(slots=True)
class Work:
    """The size of a step. A row's keys are the tokens before it."""

    stream_rows: int = 0  # drafts included
    stream_keys: int = 0
    prompt_rows: int = 0
    prompt_keys: int = 0


class StepCost:
    """Costs are in passes over the weights.

    The estimate is an extended Kalman filter over the logarithms of the four unknowns. Unlike a
    running average, it moves a price only as far as steps of different sizes bear on it.
    """

    def __init__(self) -> None:
        self._logs = [log(value) for value in _FIRST_GUESS]
        self._doubt = [[d * (i == j) for j in range(4)] for i, d in enumerate(_FIRST_DOUBT)]
        self._doubt[1][2] = self._doubt[2][1] = _ROWS_COVARY
        _, self._light, self._bulk, self._key = _FIRST_GUESS

    def of(self, work: Work) -> float:
        return 1 + sum(self._parts(work))

    def seconds(self, work: Work) -> float:
        return exp(self._logs[0]) * self.of(work)

    def draft_row(self, position: int) -> float:
        return self._light + self._bulk * self._key * position

    def prompt_rows(self, work: Work, position: int) -> int:
        """How many more prompt rows, from `position` on, a step's streams can wait for."""
        return self._rows_within(LONGEST_PAUSE * self._streams(work), work, position)

    def yielding_rows(self, work: Work, position: int, slots: int) -> int:
        """The same, for a step that should take about as long as a full batch at most."""
        return self._rows_within(self._yielding(work, slots), work, position)

    def pause_s(self, work: Work, yielding_slots: int | None) -> float:
        """How long a step's streams can wait for it and for the media encoder together."""
        most = LONGEST_PAUSE * self._streams(work)
        if yielding_slots is not None:
            most = min(most, self._yielding(work, yielding_slots))
        return exp(self._logs[0]) * most

    def observe(self, work: Work, seconds: float) -> None:
        light, bulk, keys = self._parts(work)
        total = 1 + light + bulk + keys
        slopes = (1, light / total, (bulk + keys) / total, keys / total)
        spread = [sum(map(mul, line, slopes)) for line in self._doubt]
        variance = sum(map(mul, spread, slopes)) + _JITTER
        limit = 2 * sqrt(variance)  # a step that the system interrupted says little
        error = min(max(log(max(seconds, 1e-9) / total) - self._logs[0], -limit), limit)
        for i, line in enumerate(self._doubt):
            gain = spread[i] / variance
            self._logs[i] = min(max(self._logs[i] + gain * error, _LOWEST[i]), _HIGHEST[i])
            for j in range(4):
                line[j] -= gain * spread[j]
            if line[i] < _FIRST_DOUBT[i]:
                line[i] += _DRIFT[i]
        _, self._light, self._bulk, self._key = map(exp, self._logs)

    def _streams(self, work: Work) -> float:
        return self.of(Work(work.stream_rows, work.stream_keys))

    def _yielding(self, work: Work, slots: int) -> float:
        return max(YIELDING_PAUSE * self._streams(work), self.of(Work(stream_rows=slots)))

    def _rows_within(self, cost: float, work: Work, position: int) -> int:
        return int((cost - self.of(work)) / (self._bulk * (1 + self._key * position)))

    def _parts(self, work: Work) -> tuple[float, float, float]:
        light_rows = min(work.stream_rows, FEW_ROWS)
        return (
            self._light * light_rows,
            self._bulk * (work.stream_rows - light_rows + work.prompt_rows),
            self._bulk * self._key * (work.stream_keys + work.prompt_keys),
        )
