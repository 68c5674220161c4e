"""A stand-in for CUDA graphs on the CPU.

Like a real capture it runs the Python once, keeps each operation and each Triton launch with the
memory and the numbers that it was given, and repeats just those. It refuses what a capture cannot
hold: a read by the host, a shape that depends on values, and values sent from the host.
"""

from functools import partial

import pytest
import torch
import triton
from torch.overrides import TorchFunctionMode

_FROM_THE_HOST = (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)


class Uncapturable(AssertionError):
    pass


def _without_values(each):
    if type(each) in (list, tuple):
        return type(each)(map(_without_values, each))
    return each.to("meta") if isinstance(each, torch.Tensor) else each


def _tensors(result):
    results = result if isinstance(result, list | tuple) else [result]
    return [each for each in results if isinstance(each, torch.Tensor)]


def _repeat(function, args, kwargs, kept):
    for old, new in zip(_tensors(kept), _tensors(function(*args, **kwargs)), strict=True):
        if old.data_ptr() != new.data_ptr():  # neither a view nor changed in place
            old.copy_(new)


def _refuse(what, *args):
    raise Uncapturable(f"{what} cannot be captured")


class _Tape(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.actions = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in _FROM_THE_HOST:
            _refuse(function)
        try:
            function(*_without_values(args), **{k: _without_values(v) for k, v in kwargs.items()})
        except (RuntimeError, TypeError):  # it needs the values
            _refuse(function)
        result = function(*args, **kwargs)
        if result is None or _tensors(result):
            self.actions.append(partial(_repeat, function, args, kwargs, result))
        return result


class TapeCapture:
    replays = 0

    def __call__(self, work):
        tape, launch = _Tape(), triton.JITFunction.run

        def record(*args, **options):  # a captured launch does not run
            tape.actions.append(partial(launch, *args, **options))

        with pytest.MonkeyPatch.context() as patch, tape:
            patch.setattr(triton.JITFunction, "run", record)
            patch.setattr(torch, "from_numpy", partial(_refuse, "from_numpy"))
            work()
        return partial(self._replay, tape.actions)

    @torch.inference_mode()
    def _replay(self, actions):
        self.replays += 1
        for action in actions:
            action()
