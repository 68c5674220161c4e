"""What the recorder writes down: calls, and the buffers between them."""

from dataclasses import dataclass, replace

from saltern.backends.cpu.abi import GATINGS, Op
from saltern.backends.cpu.weights import PackedMatrix, PackedVector, Weight
from saltern.backends.ops import Clamped, Gather, Gating, Rope


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """The output of one call."""

    width: int
    wanted_only: bool = False
    fan: int = 1  # its rows for each row of the step: one for each chosen expert


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordedCall:
    """A `struct call`, before its buffers and weights have addresses."""

    op: Op
    out: Buffer
    source: Buffer | None = None
    add: Buffer | None = None
    matrix: PackedMatrix | None = None
    vector: PackedVector | Rope | Gather | None = None
    query_norm: PackedVector | None = None
    key_norm: PackedVector | None = None
    rows: int = 0  # of its output, in a tower
    layer: int = 0
    window: int = 0
    variant: int = 0
    epsilon: float = 0.0
    scale: float = 1.0
    limit: float = 0.0

    @property
    def weights(self) -> list[Weight]:
        used = (self.matrix, self.vector, self.query_norm, self.key_norm)
        return [weight for weight in used if isinstance(weight, Weight)]


def with_gating(call: RecordedCall, gating: Gating | Clamped) -> RecordedCall:
    if isinstance(gating, Clamped):
        variant = GATINGS.index("clamped")
        return replace(call, variant=variant, scale=gating.alpha, limit=gating.limit)
    return replace(call, variant=GATINGS.index(gating))
