"""The native `MediaEncoder`: a model's tower, as a second plan on the decoder's threads."""

import ctypes
import hashlib
import itertools

import numpy as np
import numpy.typing as npt

from saltern.backends.cpu.abi import Op
from saltern.backends.cpu.calls import RecordedCall
from saltern.backends.cpu.encoder_runner import step_capacity
from saltern.backends.cpu.library import ThreadPool
from saltern.backends.cpu.plan import Plan
from saltern.backends.cpu.precision import Precision
from saltern.backends.cpu.runtime import Runtime, check_status
from saltern.backends.cpu.tower_recorder import TowerRecorder
from saltern.backends.cpu.weight_cache import MappedWeights
from saltern.backends.encoding import EncoderCapacity
from saltern.backends.ops import Tower
from saltern.contracts.errors import EngineError

_STAGE_COST = 2 * 10**9  # multiplications: about 15 ms on two cores


class TowerPlan:
    def __init__(self, tower: Tower, precision: Precision, kernels: ctypes.CDLL) -> None:
        recorder = TowerRecorder(precision)
        tower(recorder)
        self.tower, self.plan = tower, Plan(recorder, kernels)
        rows = max(call.rows for call in recorder.calls)
        self.capacity = step_capacity(EncoderCapacity(max_inputs=1, max_rows=rows))
        self.stages = _cut_stages(recorder.calls)
        assert recorder.calls[-1].rows <= tower.shape.tile_tokens

    def digest(self, weights_digest: bytes) -> bytes:
        """The weights' digest, joined with all else that decides the tower's rows."""
        facts = (self.plan.fingerprint(weights_digest), self.tower.shape, self.tower.settings)
        return hashlib.sha256(repr(facts).encode()).digest()


class CpuMediaEncoder:
    def __init__(self, recorded: TowerPlan, pool: ThreadPool, weights: MappedWeights) -> None:
        """The tower's weights are the last in the pack."""
        plan, first_byte = recorded.plan, len(weights.pages.bytes) - recorded.plan.weight_bytes
        self.shape, self.stages = recorded.tower.shape, len(recorded.stages)
        self._recorded, self._kernels = recorded, pool.kernels
        self._runtime = Runtime(plan, recorded.capacity, pool, weights, first_byte)
        self._left: list[tuple[int, int]] = []

    def begin(self, tile: bytes) -> None:
        self._left = []
        if len(tile) != self.shape.tile_bytes:
            raise EngineError(f"A tile has {len(tile)} bytes, not {self.shape.tile_bytes}.")
        rows, first = self._recorded.tower.inputs(tile), self._recorded.plan.calls[0]
        assert rows.shape == (first.rows, first.out.width)
        self._runtime.write_inputs(rows)
        self._left = list(self._recorded.stages)

    def advance(self) -> npt.NDArray[np.float32] | None:
        if not self._left:
            raise EngineError("The media encoder has no tile under way.")
        status = self._kernels.saltern_run_stage(self._runtime.address, *self._left.pop(0))
        check_status(status, "stage")
        if self._left:
            return None
        rows = self._runtime.outputs(0, self._recorded.plan.calls[-1].rows)
        missing = self.shape.tile_tokens - len(rows)
        return np.pad(rows, ((0, missing), (0, 0))) if missing else rows

    def release(self) -> None:
        """This loses a tile that was under way."""
        self._left = []
        self._runtime.release(thorough=False)

    def close(self) -> None:
        self._runtime.close()


def _cut_stages(calls: list[RecordedCall]) -> list[tuple[int, int]]:
    """A stage ends before the call that would take it past its cost. No call is divided."""
    cuts, spent = [0], 0
    for number, cost in enumerate(map(_cost, calls)):
        if cost and spent > _STAGE_COST // 2 and spent + cost > _STAGE_COST:
            cuts.append(number)
            spent = 0
        spent += cost
    return list(itertools.pairwise([*cuts, len(calls)]))


def _cost(call: RecordedCall) -> int:
    if call.op == Op.TILE_ATTENTION:
        return 2 * call.rows**2 * call.out.width
    return call.rows * call.matrix.inputs * call.matrix.stack.rows if call.matrix else 0
