"""The native CPU `EncoderRunner`. Each input is one slice, without KV blocks."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from saltern.backends.cpu import abi
from saltern.backends.cpu.library import ThreadPool
from saltern.backends.cpu.plan import Plan
from saltern.backends.cpu.runtime import Runtime, check_status
from saltern.backends.cpu.weight_cache import MappedWeights
from saltern.backends.encoding import EncoderCapacity, Input
from saltern.backends.runner import BLOCK_MULTIPLE, Capacity
from saltern.contracts.errors import EngineError


def step_capacity(capacity: EncoderCapacity) -> Capacity:
    inputs = min(capacity.max_inputs, capacity.max_rows)
    return Capacity(
        max_model_len=capacity.max_rows,
        max_slices=inputs,
        max_rows=capacity.max_rows,
        max_wanted=inputs,
        block_size=BLOCK_MULTIPLE,
        blocks=1,  # which has no layers, and so no size
    )


class CpuEncoderRunner:
    def __init__(
        self, plan: Plan, capacity: Capacity, pool: ThreadPool, weights: MappedWeights
    ) -> None:
        self.fingerprint = plan.fingerprint(weights.digest)
        self._kernels = pool.kernels
        self._runtime = Runtime(plan, capacity, pool, weights)

    def encode(self, inputs: Sequence[Input]) -> npt.NDArray[np.float32]:
        packed = b"".join([_pack_input(each) for each in inputs])
        status = self._kernels.saltern_forward(self._runtime.address, packed, len(inputs))
        check_status(status, "step")
        return self._runtime.outputs(0, len(inputs))

    def release(self, *, thorough: bool) -> None:
        self._runtime.release(thorough=thorough)

    def restore(self) -> None:
        self._runtime.restore()

    def close(self) -> None:
        self._runtime.close()


def _pack_input(each: Input) -> bytes:
    tokens, count = each.tokens.buffer_info()
    types, type_count = (0, count) if each.types is None else each.types.buffer_info()
    if type_count != count:
        raise EngineError(f"An input has {count} tokens but {type_count} token types.")
    return abi.SLICE.pack(tokens, 0, types, 0, 0, 0, count, 0, 0, count, 1, 0)
