"""Records a model's operations once, as the flat list of calls that every step replays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from saltern.backends.cpu.abi import ACTIVATIONS, MAX_HEAD_DIM, POOLINGS, Format, Op
from saltern.backends.cpu.precision import Precision
from saltern.backends.cpu.weights import PackedMatrix, PackedVector, Stack, Weight
from saltern.backends.ops import (
    Activation,
    Attention,
    LayerNorm,
    Matrix,
    Norm,
    Pooling,
    Positions,
    Rope,
)
from saltern.contracts.errors import ModelError
from saltern.formats.tensor import Tensor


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
    variant: int = 0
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
    vocab_size: int = 0
    token_types: int = 0
    positions: Positions | None = None
    _angles: dict[Rope, Buffer] = field(default_factory=dict)

    def embed(self, table: Matrix) -> Buffer:
        self.vocab_size = table.outputs
        matrix = self._packed([table])
        return self._add(RecordedCall(op=Op.EMBED, out=Buffer(table.inputs), matrix=matrix))

    def add_positions(self, x: Buffer, positions: Positions) -> Buffer:
        self.positions = positions
        return self._add_entries(Op.ADD_POSITIONS, x, positions.table)

    def add_types(self, x: Buffer, table: Tensor) -> Buffer:
        self.token_types = table.shape[0]
        return self._add_entries(Op.ADD_TYPES, x, table)

    def rms_norm(self, x: Buffer, norm: Norm) -> Buffer:
        assert norm.weight.shape == (x.width,)
        out = Buffer(x.width, x.wanted_only)
        return self._add(
            RecordedCall(
                op=Op.RMS_NORM, out=out, source=x, vector=_weight(norm), epsilon=norm.epsilon
            )
        )

    def layer_norm(self, x: Buffer, norm: LayerNorm) -> Buffer:
        assert norm.weight.shape == norm.bias.shape == (x.width,)
        out = Buffer(x.width, x.wanted_only)
        vector = PackedVector(Stack(((norm.weight,), (norm.bias,))))
        return self._add(
            RecordedCall(op=Op.LAYER_NORM, out=out, source=x, vector=vector, epsilon=norm.epsilon)
        )

    def linear(
        self,
        x: Buffer,
        matrix: Matrix,
        add: Buffer | None = None,
        activation: Activation = "identity",
    ) -> Buffer:
        assert add is None or (add.width, add.wanted_only) == (matrix.outputs, x.wanted_only)
        if len(self._formats(matrix)) == 1:
            return self._product(Op.LINEAR, x, [matrix], add, ACTIVATIONS.index(activation))
        # The values often keep more bits than the queries and keys.
        assert add is None and activation == "identity"
        first, last = (
            self.linear(x, replace(matrix, parts=matrix.parts[cut], biases=matrix.biases[cut]))
            for cut in (slice(-1), slice(-1, None))
        )
        out = Buffer(matrix.outputs, x.wanted_only)
        return self._add(RecordedCall(op=Op.JOIN, out=out, source=first, add=last))

    def gated(self, x: Buffer, gate: Matrix, up: Matrix) -> Buffer:
        assert (gate.outputs, gate.inputs) == (up.outputs, up.inputs)
        assert bool(gate.biases) == bool(up.biases)
        if len(self._formats(gate, up)) == 1:
            return self._product(Op.SWIGLU, x, [gate, up])
        out = Buffer(gate.outputs, x.wanted_only)
        return self._add(
            RecordedCall(op=Op.GATE, out=out, source=self.linear(x, gate), add=self.linear(x, up))
        )

    def attention(self, qkv: Buffer, attention: Attention) -> Buffer:
        heads, kv_heads, head_dim = _heads(attention)
        if head_dim > MAX_HEAD_DIM:
            raise ModelError(f"head_dim is {head_dim}; the kernels take at most {MAX_HEAD_DIM}.")
        assert qkv.width == (heads + 2 * kv_heads) * head_dim and not qkv.wanted_only
        self.layers.append(attention)
        assert _heads(attention) == _heads(self.layers[0])
        assert attention.causal == self.layers[0].causal
        if not attention.causal:
            assert attention == Attention(
                heads=heads, kv_heads=heads, head_dim=head_dim, causal=False
            )
            return self._add(
                RecordedCall(op=Op.FULL_ATTENTION, out=Buffer(heads * head_dim), source=qkv)
            )
        rope, norms = attention.rope, (attention.query_norm, attention.key_norm)
        assert heads % kv_heads == 0 and rope and head_dim == 2 * len(rope.frequencies)
        (epsilon,) = {norm.epsilon for norm in norms if norm} or {0.0}
        return self._add(
            RecordedCall(
                op=Op.ATTENTION,
                out=Buffer(heads * head_dim),
                source=qkv,
                add=self._angles_of(rope),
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

    def pool(self, x: Buffer, modes: tuple[Pooling, ...]) -> Buffer:
        assert not x.wanted_only and not self.layers[0].causal
        variant, last = POOLINGS.index(modes[-1]), Buffer(x.width, True)
        self._add(RecordedCall(op=Op.POOL, out=last, source=x, variant=variant))
        if len(modes) == 1:
            return last
        out = Buffer(x.width * len(modes), True)
        return self._add(
            RecordedCall(op=Op.JOIN, out=out, source=self.pool(x, modes[:-1]), add=last)
        )

    def _add_entries(self, op: Op, x: Buffer, table: Tensor) -> Buffer:
        assert table.shape[1:] == (x.width,) and not x.wanted_only
        vector = PackedVector(Stack(((table,),)))
        return self._add(RecordedCall(op=op, out=Buffer(x.width), source=x, vector=vector))

    def _product(
        self,
        op: Op,
        x: Buffer,
        sides: Sequence[Matrix],
        add: Buffer | None = None,
        variant: int = 0,
    ) -> Buffer:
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
                variant=variant,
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
