"""Records a model's operations once, as the flat list of calls that every step replays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from saltern.backends.cpu.abi import MAX_HEAD_DIM, Format, Op
from saltern.backends.cpu.precision import Precision
from saltern.backends.cpu.weights import PackedMatrix, PackedVector, Stack, Weight
from saltern.backends.ops import Attention, Matrix, Norm, Rope
from saltern.contracts.errors import ModelError


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """The output of one call."""

    width: int
    wanted_only: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordedCall:
    """A `struct call`, before its buffers and weights have addresses."""

    op: Op
    out: Buffer
    source: Buffer | None = None
    add: Buffer | None = None
    matrix: PackedMatrix | None = None
    vector: PackedVector | Rope | None = None
    query_norm: PackedVector | None = None
    key_norm: PackedVector | None = None
    layer: int = 0
    window: int = 0
    epsilon: float = 0.0

    @property
    def weights(self) -> list[Weight]:
        used = (self.matrix, self.vector, self.query_norm, self.key_norm)
        return [weight for weight in used if isinstance(weight, Weight)]


@dataclass(slots=True)
class Recorder:
    """The CPU backend's `Ops`."""

    precision: Precision
    calls: list[RecordedCall] = field(default_factory=list)
    layers: list[Attention] = field(default_factory=list)
    _angles: dict[Rope, Buffer] = field(default_factory=dict)

    def embed(self, table: Matrix) -> Buffer:
        matrix = self._packed([table])
        return self._add(RecordedCall(op=Op.EMBED, out=Buffer(table.inputs), matrix=matrix))

    def rms_norm(self, x: Buffer, norm: Norm) -> Buffer:
        assert norm.weight.shape == (x.width,)
        out = Buffer(x.width, x.wanted_only)
        return self._add(
            RecordedCall(
                op=Op.RMS_NORM, out=out, source=x, vector=_weight(norm), epsilon=norm.epsilon
            )
        )

    def linear(self, x: Buffer, matrix: Matrix, add: Buffer | None = None) -> Buffer:
        assert add is None or (add.width, add.wanted_only) == (matrix.outputs, x.wanted_only)
        if len(self._formats(matrix)) == 1:
            return self._product(Op.LINEAR, x, [matrix], add)
        # The values often keep more bits than the queries and keys.
        assert add is None
        first, last = (
            self.linear(x, replace(matrix, parts=matrix.parts[cut], biases=matrix.biases[cut]))
            for cut in (slice(-1), slice(-1, None))
        )
        out = Buffer(matrix.outputs, x.wanted_only)
        return self._add(RecordedCall(op=Op.JOIN, out=out, source=first, add=last))

    def swiglu(self, x: Buffer, gate: Matrix, up: Matrix) -> Buffer:
        assert (gate.outputs, gate.inputs) == (up.outputs, up.inputs)
        assert bool(gate.biases) == bool(up.biases)
        if len(self._formats(gate, up)) == 1:
            return self._product(Op.SWIGLU, x, [gate, up], None)
        out = Buffer(gate.outputs, x.wanted_only)
        return self._add(
            RecordedCall(op=Op.GATE, out=out, source=self.linear(x, gate), add=self.linear(x, up))
        )

    def attention(self, qkv: Buffer, attention: Attention) -> Buffer:
        heads, kv_heads, head_dim = _heads(attention)
        if head_dim > MAX_HEAD_DIM:
            raise ModelError(f"head_dim is {head_dim}; the kernels take at most {MAX_HEAD_DIM}.")
        assert qkv.width == (heads + 2 * kv_heads) * head_dim and not qkv.wanted_only
        assert heads % kv_heads == 0 and head_dim == 2 * len(attention.rope.frequencies)
        self.layers.append(attention)
        assert _heads(attention) == _heads(self.layers[0])
        norms = (attention.query_norm, attention.key_norm)
        (epsilon,) = {norm.epsilon for norm in norms if norm} or {0.0}
        return self._add(
            RecordedCall(
                op=Op.ATTENTION,
                out=Buffer(heads * head_dim),
                source=qkv,
                add=self._angles_of(attention.rope),
                query_norm=_weight(attention.query_norm),
                key_norm=_weight(attention.key_norm),
                layer=len(self.layers) - 1,
                window=min(attention.window or 0, 2**30),
                epsilon=epsilon,
            )
        )

    def wanted(self, x: Buffer) -> Buffer:
        assert not x.wanted_only
        return self._add(RecordedCall(op=Op.WANTED, out=Buffer(x.width, True), source=x))

    def _product(self, op: Op, x: Buffer, sides: Sequence[Matrix], add: Buffer | None) -> Buffer:
        assert all(side.inputs == x.width for side in sides)
        biases = tuple(side.biases for side in sides)
        return self._add(
            RecordedCall(
                op=op,
                out=Buffer(sides[0].outputs, x.wanted_only),
                source=x,
                add=add,
                matrix=self._packed(sides),
                vector=PackedVector(Stack(biases)) if any(biases) else None,
            )
        )

    def _formats(self, *sides: Matrix) -> set[Format]:
        return {self.precision.format_of(part, side) for side in sides for part in side.parts}

    def _packed(self, sides: Sequence[Matrix]) -> PackedMatrix:
        (format,) = self._formats(*sides)
        return PackedMatrix(Stack(tuple(side.parts for side in sides)), format)

    def _angles_of(self, rope: Rope) -> Buffer:
        """Layers with the same frequencies share one computation of the sines and cosines."""
        if rope not in self._angles:
            out = Buffer(2 * len(rope.frequencies))
            self._angles[rope] = self._add(RecordedCall(op=Op.ANGLES, out=out, vector=rope))
        return self._angles[rope]

    def _add(self, call: RecordedCall) -> Buffer:
        self.calls.append(call)
        return call.out


def _heads(attention: Attention) -> tuple[int, int, int]:
    return attention.heads, attention.kv_heads, attention.head_dim


def _weight(norm: Norm | None) -> PackedVector | None:
    return None if norm is None else PackedVector(Stack(((norm.weight,),)))
