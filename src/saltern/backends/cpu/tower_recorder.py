"""Records a media encoder, in which each call has a fixed number of rows."""

from dataclasses import dataclass, field, replace

from saltern.backends.cpu.abi import Op
from saltern.backends.cpu.calls import Buffer, RecordedCall
from saltern.backends.cpu.recorder import Recorder
from saltern.backends.ops import Gather


@dataclass
class TowerRecorder(Recorder):
    """The CPU backend's `TowerOps`."""

    _rows: dict[Buffer, int] = field(default_factory=dict)

    def input(self, rows: int, width: int) -> Buffer:
        assert not self.calls
        return self._add(RecordedCall(op=Op.INPUT, out=Buffer(width), rows=rows))

    def gather(self, x: Buffer, gather: Gather) -> Buffer:
        (count,) = set(map(len, gather.taps))
        assert all(-1 <= tap < self._rows[x] for taps in gather.taps for tap in taps)
        return self._add(
            RecordedCall(
                op=Op.GATHER,
                out=Buffer(count * x.width),
                source=x,
                vector=gather,
                rows=len(gather.taps),
                variant=gather.interleave,
            )
        )

    def _add(self, call: RecordedCall) -> Buffer:
        assert call.op != Op.ATTENTION and not call.out.wanted_only and call.out.fan == 1
        (rows,) = {call.rows} - {0} or {self._rows[x] for x in (call.source, call.add) if x}
        if call.op == Op.ADD_POSITIONS:
            assert self.positions and rows <= self.positions.table.shape[0]
        op = Op.TILE_ATTENTION if call.op == Op.FULL_ATTENTION else call.op
        self._rows[call.out] = rows
        return super()._add(replace(call, op=op, rows=rows))
