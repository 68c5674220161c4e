"""Picks and scores tokens where the logits lie, by the rules of `sample.c` and `logits.c`.

A row's result does not depend on the batch: every sum is of integers, and no two tokens tie in
rank. The work is queued without waiting for the device.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import torch

from saltern.backends.runner import NO_TOKEN, Draw, Score
from saltern.backends.torch.adjustments import adjust, is_adjusted
from saltern.backends.torch.noise import exponential_times
from saltern.backends.torch.staging import Fetch, send
from saltern.contracts.errors import EngineError
from saltern.contracts.request import Sampling, TokenScore

_UNIT = 2**40  # the mass of the likeliest token
_FLOOR = -60.0  # a weight of e to this never wins a race, has no mass, and is not subnormal
_LARGEST = np.finfo(np.float32).max
_BYTES_PER_LOGIT = 80  # of the temporaries, at their peak
_T = TypeVar("_T")


class _Kind(Enum):
    GREEDY = auto()
    PLAIN = auto()
    TOP_K = auto()  # with or without top-p
    TOP_P = auto()


def sampler_bytes(vocab_size: int, device: torch.device) -> int:
    """The most memory that sampling or scoring needs besides the logits."""
    return _BYTES_PER_LOGIT * max(vocab_size, _logits_at_once(device))


class Sampler:
    """`logits` is float32 [rows, vocabulary] on the device, and is never changed."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._vocab_size, self._device = vocab_size, device
        self._rows_at_once = max(1, _logits_at_once(device) // vocab_size)

    def draw(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        """Queue the draws, and return their tokens as int64 on the device."""
        kinds = defaultdict(list)
        for index, draw in enumerate(draws):
            if not 0 <= draw.row < len(logits):
                raise EngineError("A draw names a row that the last step did not compute.")
            kinds[self._kind(draw.sampling)].append(index)
        tokens = torch.empty(len(draws), dtype=torch.int64, device=self._device)
        for kind, indexes in kinds.items():
            for part in self._parts(indexes):
                tokens[self._index(part)] = self._pick(logits, [draws[i] for i in part], kind)
        return tokens

    def score(self, logits: torch.Tensor, scores: Sequence[Score]) -> list[TokenScore | None]:
        return self.queue_scores(logits, scores)()

    def queue_scores(
        self, logits: torch.Tensor, scores: Sequence[Score], tokens: torch.Tensor | None = None
    ) -> Callable[[], list[TokenScore | None]]:
        """Return what waits for the results. `tokens`, on the device, replace the scores' own."""
        for each in scores:
            if not (0 <= each.row < len(logits) and 0 <= each.token < self._vocab_size):
                raise EngineError("A score names a row or a token that is out of range.")
        if tokens is None:
            tokens = send(np.array([each.token for each in scores], np.int64), self._device)
        parts = list(self._parts(scores))
        fetches = [
            Fetch(self._measure(logits, part, own))
            for part, own in zip(parts, tokens.split(self._rows_at_once), strict=False)
        ]
        return lambda: [
            each
            for part, fetch in zip(parts, fetches, strict=True)
            for each in _read_scores(part, fetch.wait())
        ]

    def _kind(self, sampling: Sampling) -> _Kind:
        if np.float32(sampling.temperature) == 0:
            return _Kind.GREEDY
        if 0 < sampling.top_k < self._vocab_size:
            return _Kind.TOP_K
        return _Kind.TOP_P if np.float32(sampling.top_p) < 1 else _Kind.PLAIN

    def _parts(self, items: Sequence[_T]) -> Iterator[Sequence[_T]]:
        size = self._rows_at_once
        return (items[start : start + size] for start in range(0, len(items), size))

    def _index(self, rows: Sequence[int]) -> slice | torch.Tensor:
        if list(rows) == list(range(rows[0], rows[0] + len(rows))):
            return slice(rows[0], rows[0] + len(rows))
        return send(np.array(rows, np.int64), self._device)

    def _pick(self, logits: torch.Tensor, draws: Sequence[Draw], kind: _Kind) -> torch.Tensor:
        logits = logits[self._index([draw.row for draw in draws])]
        largest = logits.amax(1)
        sound = _finite(largest, logits.amin(1))
        if any(map(is_adjusted, draws)):
            logits = logits.clone(memory_format=torch.contiguous_format)
            adjust(logits, draws)
            largest = logits.amax(1)
            sound &= largest.isfinite()
        if kind is _Kind.GREEDY:
            return torch.where(sound, logits.argmax(1), NO_TOKEN)
        return torch.where(sound, self._race(logits, largest, draws, kind), NO_TOKEN)

    def _race(
        self, logits: torch.Tensor, largest: torch.Tensor, draws: Sequence[Draw], kind: _Kind
    ) -> torch.Tensor:
        """Gumbel-max: each token takes an exponential time over its weight, and the first wins."""
        samplings = [draw.sampling for draw in draws]
        counts = [each.top_k if kind is _Kind.TOP_K else self._vocab_size for each in samplings]
        settings = [(min(1 / s.temperature, float(_LARGEST)), s.top_p, s.min_p) for s in samplings]
        scale, top_p, min_p = send(np.array(settings, np.float32), self._device).T[..., None]
        tokens = None
        if kind is not _Kind.PLAIN:
            tokens = _likeliest(_keys(logits), max(counts)) & 2**32 - 1
            logits = logits.gather(1, tokens)
        weights = _weights((logits - largest[:, None]).mul_(scale))
        if min(counts) < max(counts):
            limits = send(np.array(counts, np.int64), self._device)[:, None]
            weights.masked_fill_(torch.arange(max(counts), device=self._device) >= limits, 0)
        if tokens is not None and any(each.top_p < 1 for each in samplings):
            removed = _past_top_p(weights, top_p)
            weights.masked_fill_(removed, 0)
            if self._device.type == "cpu":  # where looking costs nothing
                kept = int((~removed).sum(1).max())
                tokens, weights = tokens[:, :kept], weights[:, :kept]
        if any(each.min_p for each in samplings):
            weights.masked_fill_(weights < min_p, 0)
        times = exponential_times(draws, self._vocab_size, self._device, tokens)
        winners = times.div_(weights).argmin(1, keepdim=True)
        return (winners if tokens is None else tokens.gather(1, winners))[:, 0]

    def _measure(
        self, logits: torch.Tensor, scores: Sequence[Score], tokens: torch.Tensor
    ) -> torch.Tensor:
        """Each row has: its rank or 0, the total mass, then keys: its own, and the likeliest."""
        logits = logits[self._index([each.row for each in scores])]
        largest, keys = logits.amax(1, keepdim=True), _keys(logits)
        own = keys.gather(1, tokens[:, None])
        rank = (keys <= own).sum(1, keepdim=True) * _finite(largest, logits.amin(1, keepdim=True))
        total = _masses(_weights(logits - largest)).sum(1, keepdim=True)
        top = min(max(1, *(each.top for each in scores)), self._vocab_size)
        return torch.cat([rank, total, own, _likeliest(keys, top)], dim=1)


def _logits_at_once(device: torch.device) -> int:
    return 2**19 if device.type == "cpu" else 2**23


def _finite(largest: torch.Tensor, smallest: torch.Tensor) -> torch.Tensor:
    return (largest < math.inf) & (smallest > -math.inf)  # a NaN passes neither test


def _weights(exponents: torch.Tensor) -> torch.Tensor:
    return exponents.clamp_(min=_FLOOR).exp_()


def _masses(weights: torch.Tensor) -> torch.Tensor:
    return (weights * float(_UNIT)).long()


def _past_top_p(weights: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """Mark all but the fewest first tokens whose share of the mass reaches `top_p`."""
    masses = _masses(weights)
    running = masses.cumsum(1)
    target = (running[:, -1:].double() * top_p).ceil_().long().clamp_(min=1)
    removed = (running.sub_(masses) >= target) & (top_p < 1)
    removed[:, 0] = False  # in a row that is not finite, too
    return removed


def _keys(logits: torch.Tensor) -> torch.Tensor:
    """A logit and its token as one integer. Lower is likelier, and a tie goes to the lowest id."""
    bits = (0.0 - logits).view(torch.int32)  # -0 ties with +0
    ordered = (bits >> 31).bitwise_and_(2**31 - 1).bitwise_xor_(bits)
    tokens = torch.arange(logits.shape[1], device=logits.device)
    return ordered.long().mul_(2**32).add_(tokens)


def _likeliest(keys: torch.Tensor, count: int) -> torch.Tensor:
    if keys.device.type == "cpu":  # numpy sorts with vector instructions, and torch does not
        rows = keys.numpy()
        if count < keys.shape[1]:
            rows = np.partition(rows, count - 1)[:, :count]
        return torch.from_numpy(np.sort(rows))
    if count < keys.shape[1]:
        return keys.topk(count, largest=False).values
    return keys.sort().values


def _read_scores(
    scores: Sequence[Score], measured: npt.NDArray[np.int64]
) -> Iterator[TokenScore | None]:
    keys = measured[:, 2:]
    ordered = (keys >> 32).astype(np.int32)
    logits = -(ordered >> 31 & 2**31 - 1 ^ ordered).view(np.float32)
    for each, (rank, total), ids, row in zip(
        scores, measured[:, :2].tolist(), (keys & 2**32 - 1).tolist(), logits, strict=True
    ):
        if not rank:
            yield None
            continue
        norm = float(row[1]) + math.log(total / _UNIT)
        own, *best = (row[: each.top + 1].astype(np.float64) - norm).astype(np.float32).tolist()
        yield TokenScore(ids[0], own, rank, tuple(zip(ids[1:], best, strict=False)))
