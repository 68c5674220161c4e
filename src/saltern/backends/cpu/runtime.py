"""A plan bound to memory and threads: the `struct runtime` that a runner hands its steps to."""

import ctypes

import numpy as np
import numpy.typing as npt

from saltern.backends.cpu import abi
from saltern.backends.cpu.library import ThreadPool
from saltern.backends.cpu.pages import zeroed_pages
from saltern.backends.cpu.plan import Plan
from saltern.backends.cpu.weight_cache import MappedWeights
from saltern.backends.runner import Capacity
from saltern.contracts.errors import EngineError


class KvBlocks:
    """One mapping, which holds the ordinary blocks and then the window blocks."""

    def __init__(self, shape: abi.Shape, layer_bytes_per_token: int) -> None:
        layer_bytes = layer_bytes_per_token * shape.block_size
        size, window_size = layer_bytes * shape.layers, layer_bytes * shape.window_layers
        cut = size * shape.blocks
        end = cut + window_size * shape.window_blocks
        self.pages = zeroed_pages(end or 1)  # never empty
        self._ordinary = self.pages.bytes[:cut].reshape(shape.blocks, size)
        self._window = self.pages.bytes[cut:end].reshape(shape.window_blocks, window_size)

    def block(self, number: int) -> npt.NDArray[np.uint8]:
        assert number >= 0
        first = len(self._ordinary)
        return self._ordinary[number, :] if number < first else self._window[number - first, :]


class Runtime:
    def __init__(
        self,
        plan: Plan,
        capacity: Capacity,
        pool: ThreadPool,
        weights: MappedWeights,
        first_byte: int = 0,
    ) -> None:
        """The plan's weights lie in `weights` from `first_byte` on."""
        kernels, shape = pool.kernels, plan.shape(pool.threads, capacity)
        layout = plan.buffers(capacity)
        buffers = zeroed_pages(layout.size_bytes)
        workspace = zeroed_pages(kernels.saltern_workspace_bytes(ctypes.byref(shape)))
        blocks = KvBlocks(shape, kernels.saltern_kv_bytes_per_token(ctypes.byref(shape)))
        kv = blocks.pages
        calls = plan.bind(layout, buffers.address, weights.pages.address + first_byte)
        self.width: int = calls[-1].out_width
        self._pool = pool
        self._weights: MappedWeights | None = weights
        self._scratch = [buffers, kv]  # not the workspace, in which the runtime itself lies
        self._inputs_address: int = calls[0].out
        self._outputs_address: int = calls[-1].out
        self._address: int = kernels.saltern_runtime(
            ctypes.byref(shape), pool.address, calls, len(calls), kv.address, workspace.address
        )
        self.kv: KvBlocks | None = blocks
        # The rest of what the runtime points into. Empty once closed.
        self._borrowed: list[object] = [plan, workspace, calls]

    @property
    def address(self) -> int:
        self.check_open()
        return self._address

    def outputs(self, first: int, count: int) -> npt.NDArray[np.float32]:
        """Copy some rows of the last step's result."""
        self.check_open()
        address = self._outputs_address + 4 * first * abi.padded(self.width)
        return _rows_at(address, count, self.width).copy()

    def write_inputs(self, rows: npt.NDArray[np.float32]) -> None:
        """Fill a tower's first buffer, whose shape the rows have."""
        self.check_open()
        np.copyto(_rows_at(self._inputs_address, *rows.shape), rows)

    def release(self, *, thorough: bool) -> None:
        for pages in self._scratch:
            pages.release()
        if (weights := self._weights) is not None:
            weights.release(thorough=thorough)

    def restore(self) -> None:
        if (weights := self._weights) is not None:
            weights.pages.touch()

    def check_open(self) -> None:
        if not self._borrowed:
            raise EngineError("The model has been unloaded.")

    def close(self) -> None:
        self._pool.close()
        self._borrowed, self._weights, self._scratch = [], None, []
        self.kv = None


def _rows_at(address: int, count: int, width: int) -> npt.NDArray[np.float32]:
    stride = abi.padded(width)
    floats = (ctypes.c_float * (count * stride)).from_address(address)
    return np.frombuffer(memoryview(floats), np.float32).reshape(count, stride)[:, :width]


def check_status(status: int, subject: str) -> None:
    if status:
        raise EngineError(f"The kernels refused a {subject} with a count or index out of range.")
