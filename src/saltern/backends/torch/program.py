"""Recorded calls, bound to loaded weights and a KV pool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from saltern.backends.torch.functions import Run
from saltern.backends.torch.kernels import Kernels
from saltern.backends.torch.pool import Pool
from saltern.backends.torch.recorder import Cache, Call, Frequencies, Recipe, Value
from saltern.backends.torch.step import Step
from saltern.backends.torch.weights import Loaded, Weight


@dataclass(frozen=True, slots=True)
class _Bound:
    function: Callable[..., torch.Tensor]
    arguments: tuple[object, ...]
    out: Value
    spent: tuple[Value, ...]  # that no later call reads


class Program:
    def __init__(
        self,
        calls: Sequence[Call],
        kernels: Kernels,
        weights: Loaded,
        pool: Pool | None,
        device: torch.device,
    ) -> None:
        bind = partial(_bind, weights, pool, device)
        self._kernels, self._device = kernels, device
        self._calls = [
            _Bound(call.function, tuple(map(bind, call.arguments)), call.out, spent)
            for call, spent in zip(calls, _spent(calls), strict=True)
        ]

    def __call__(self, step: Step) -> torch.Tensor:
        """Return float32 [wanted rows, width]. It allocates only through torch."""
        with torch.inference_mode():
            return self._run(step)

    def _run(self, step: Step) -> torch.Tensor:
        run, last = Run(self._kernels, step), self._calls[-1].out
        values: dict[object, torch.Tensor] = {}
        for call in self._calls:
            if call.out.wanted_only and not len(step.wanted):
                continue
            arguments = [values[each] if type(each) is Value else each for each in call.arguments]
            values[call.out] = call.function(run, *arguments)
            for value in call.spent:
                del values[value]
        if last not in values:
            return torch.empty((0, last.width), dtype=torch.float32, device=self._device)
        return values[last].float()


def peak_bytes(calls: Sequence[Call], rows: int, wanted: int) -> int:
    """The most that the calls' results take at once, without the kernels' own temporaries."""

    def size_bytes(value: Value) -> int:
        return 4 * value.width * (wanted if value.wanted_only else rows)

    live = peak = 0
    for call, spent in zip(calls, _spent(calls), strict=True):
        live += size_bytes(call.out)
        peak = max(peak, live)
        live -= sum(map(size_bytes, spent))
    return peak


def _bind(weights: Loaded, pool: Pool | None, device: torch.device, argument: object) -> object:
    """Not a closure: one that calls itself is a cycle, and would hold memory through a sleep."""
    if isinstance(argument, Recipe):
        parts = argument.arguments.items()
        return argument.make(**{key: _bind(weights, pool, device, each) for key, each in parts})
    if isinstance(argument, Frequencies):
        return torch.tensor(argument.values, dtype=torch.float32, device=device)
    if isinstance(argument, Cache):
        assert pool is not None
        return pool.layer(argument)
    return weights[argument] if isinstance(argument, Weight) else argument


def _spent(calls: Sequence[Call]) -> list[tuple[Value, ...]]:
    read = [[each for each in call.arguments if isinstance(each, Value)] for call in calls]
    last_reader = {value: number for number, values in enumerate(read) for value in values}
    return [
        tuple(value for value in dict.fromkeys(values) if last_reader[value] == number)
        for number, values in enumerate(read)
    ]
