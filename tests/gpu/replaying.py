"""A stand-in for CUDA graphs on the CPU.

Like a real capture it runs the Python once, keeps each operation and each Triton launch with the
memory and the numbers that it was given, and repeats just those. It refuses what a capture cannot
hold: a read by the host, a shape that depends on values, and values sent from the host.
"""

from functools import partial

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Uncapturable(AssertionError):
    pass


def _refuse(what, *args, **options):
    raise Uncapturable(f"{what} cannot be captured")


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.actions = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Under inference mode an operation arrives whole, and its parts may read values.
        with self:
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if needs_values & set(operation.tags) or operation is torch.ops.aten.lift_fresh.default:
            _refuse(operation)
        result = operation(*args, **kwargs)
        if not operation.is_view:
            self.actions.append(partial(_repeat, operation, args, kwargs, result))
        return result


def _repeat(operation, args, kwargs, kept):
    fresh = operation(*args, **kwargs)
    for old, new in zip(tree_leaves(kept), tree_leaves(fresh), strict=True):
        if old is not new:
            old.copy_(new)


class TapeCapture:
    replays = 0

    def __call__(self, work):
        tape, launch = _Tape(), triton.JITFunction.run

        def record(*args, **options):  # a captured launch does not run
            tape.actions.append(partial(launch, *args, **options))

        with pytest.MonkeyPatch.context() as patch, tape:
            patch.setattr(triton.JITFunction, "run", record)
            for name in ("tolist", "numpy", "cpu"):
                patch.setattr(torch.Tensor, name, partial(_refuse, name))
            patch.setattr(torch, "from_numpy", partial(_refuse, "from_numpy"))
            work()
        return partial(self._replay, tape.actions)

    @torch.inference_mode()
    def _replay(self, actions):
        self.replays += 1
        for action in actions:
            action()
