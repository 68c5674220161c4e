"""Records a model's operations once, as the flat list of calls that every step replays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from saltern.backends.cpu.abi import ACTIVATIONS, MAX_HEAD_DIM, POOLINGS, Format, Op
from saltern.backends.cpu.calls import Buffer, RecordedCall, with_gating
from saltern.backends.cpu.precision import Precision
from saltern.backends.cpu.weights import PackedMatrix, PackedVector, Stack
from saltern.backends.ops import (
    MEMORY_UNIT,
    Activation,
    Attention,
    Clamped,
    Experts,
    Gating,
    LayerNorm,
    Matrix,
    Memory,
    Norm,
    Pooling,
    Positions,
    Rope,
)
from saltern.contracts.errors import ModelError
from saltern.formats.tensor import Tensor


@dataclass(slots=True)
class Recorder:
    """The CPU backend's `Ops`."""

    precision: Precision
    calls: list[RecordedCall] = field(default_factory=list)
    layers: list[Attention] = field(default_factory=list)
    vocab_size: int = 0
    token_types: int = 0
    positions: Positions | None = None
    routing: tuple[int, int, bool] | None = None  # every layer's experts, chosen and renormalize
    memory: Memory | None = None
    _memory_calls: int = 0
    _angles: dict[Rope, Buffer] = field(default_factory=dict)

    def embed(self, table: Matrix, scale: float = 1.0) -> Buffer:
        self.vocab_size = table.outputs
        out, matrix = Buffer(table.inputs), self._packed([table])
        return self._add(RecordedCall(op=Op.EMBED, out=out, matrix=matrix, scale=scale))

    def add_positions(self, x: Buffer, positions: Positions) -> Buffer:
        self.positions = positions
        return self._add_entries(Op.ADD_POSITIONS, x, positions.table)

    def add_types(self, x: Buffer, table: Tensor) -> Buffer:
        self.token_types = table.shape[0]
        return self._add_entries(Op.ADD_TYPES, x, table)

    def rms_norm(self, x: Buffer, norm: Norm, add: Buffer | None = None) -> Buffer:
        assert norm.weight.shape == (x.width,)
        assert add is None or (add.width, add.wanted_only) == (x.width, x.wanted_only)
        out = Buffer(x.width, x.wanted_only)
        return self._add(
            RecordedCall(
                op=Op.RMS_NORM,
                out=out,
                source=x,
                add=add,
                vector=_weight(norm),
                epsilon=norm.epsilon,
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
            call = self._product(Op.LINEAR, x, [matrix])
            return self._add(replace(call, add=add, variant=ACTIVATIONS.index(activation)))
        # The values often keep more bits than the queries and keys.
        assert add is None and activation == "identity"
        first, last = (
            self.linear(x, replace(matrix, parts=matrix.parts[cut], biases=matrix.biases[cut]))
            for cut in (slice(-1), slice(-1, None))
        )
        out = Buffer(matrix.outputs, x.wanted_only)
        return self._add(RecordedCall(op=Op.JOIN, out=out, source=first, add=last))

    def gated(
        self, x: Buffer, gate: Matrix, up: Matrix, gating: Gating | Clamped = "silu"
    ) -> Buffer:
        assert (gate.outputs, gate.inputs) == (up.outputs, up.inputs)
        assert bool(gate.biases) == bool(up.biases)
        if len(self._formats(gate, up)) == 1:
            return self._add(with_gating(self._product(Op.GLU, x, [gate, up]), gating))
        out = Buffer(gate.outputs, x.wanted_only)
        call = RecordedCall(
            op=Op.GATE, out=out, source=self.linear(x, gate), add=self.linear(x, up)
        )
        return self._add(with_gating(call, gating))

    def experts(self, x: Buffer, experts: Experts, add: Buffer) -> Buffer:
        each, router = experts.experts, experts.router
        routing = (len(each), experts.chosen, experts.renormalize)
        assert self.routing in (None, routing) and 0 < experts.chosen <= len(each) == router.outputs
        assert (add.width, add.wanted_only) == (each[0].down.outputs, x.wanted_only)
        self.routing = routing
        # Rounding the router would change which experts run, so its values stay as they are.
        call = self._product(Op.LINEAR, x, [router], Format[router.parts[0].dtype])
        logits = self._add(call)
        gates = [side for one in each for side in (one.gate, one.up)]
        call = self._grouped(Op.EXPERT_GLU, x, gates, experts)
        inner = self._add(with_gating(replace(call, add=logits), experts.gating))
        downs = [one.down for one in each]
        results = self._add(self._grouped(Op.EXPERT_LINEAR, inner, downs, experts))
        out = Buffer(add.width, x.wanted_only)
        return self._add(RecordedCall(op=Op.MIX, out=out, source=results, add=add))

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        out = Buffer(x.width, x.wanted_only)
        return self._add(
            RecordedCall(op=Op.SOFT_CAP, out=out, source=x, limit=_positive(cap, "A soft cap"))
        )

    def attention(self, qkv: Buffer, attention: Attention) -> Buffer:
        heads, kv_heads, head_dim = _heads(attention)
        if head_dim > MAX_HEAD_DIM:
            raise ModelError(f"head_dim is {head_dim}; the kernels take at most {MAX_HEAD_DIM}.")
        if attention.memory:
            return self._cross_attention(qkv, attention, attention.memory)
        assert qkv.width == (heads + 2 * kv_heads) * head_dim and not qkv.wanted_only
        self.layers.append(attention)
        assert _heads(attention) == _heads(self.layers[0])
        assert attention.causal == self.layers[0].causal
        if attention.causal:
            return self._causal_attention(qkv, attention)
        assert attention == Attention(heads=heads, kv_heads=heads, head_dim=head_dim, causal=False)
        out = Buffer(heads * head_dim)
        return self._add(RecordedCall(op=Op.FULL_ATTENTION, out=out, source=qkv))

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

    def _causal_attention(self, qkv: Buffer, attention: Attention) -> Buffer:
        heads, kv_heads, head_dim = _heads(attention)
        rope, norms = attention.rope, (attention.query_norm, attention.key_norm)
        scale, cap, sinks = attention.scale, attention.soft_cap, attention.sinks
        assert heads % kv_heads == 0 and (not rope or 0 < 2 * len(rope.frequencies) <= head_dim)
        assert sinks is None or sinks.shape == (heads,)
        assert not self.positions or self.positions.padding_token is None  # chunks would matter
        sliding = [bool(layer.window) for layer in self.layers]
        (epsilon,) = {norm.epsilon for norm in norms if norm} or {0.0}
        relative = 1.0 if scale is None else _positive(scale, "Attention's scale") * head_dim**0.5
        return self._add(
            RecordedCall(
                op=Op.ATTENTION,
                out=Buffer(heads * head_dim),
                source=qkv,
                add=self._angles_of(rope) if rope else None,
                vector=None if sinks is None else _vector(sinks),
                query_norm=_weight(attention.query_norm),
                key_norm=_weight(attention.key_norm),
                layer=sliding.count(sliding[-1]) - 1,
                window=min(attention.window or 0, 2**30),
                epsilon=epsilon,
                scale=relative,
                limit=0.0 if cap is None else _positive(cap, "A soft cap"),
            )
        )

    def _cross_attention(self, queries: Buffer, attention: Attention, memory: Memory) -> Buffer:
        """The placeholders' calls go before all the tokens' calls, and begin with an embedding."""
        assert replace(attention, memory=None) == self.layers[-1] == self.layers[0]
        assert not (attention.rope or attention.window or attention.scale or queries.wanted_only)
        assert 0 < memory.rows <= memory.positions and not memory.positions % MEMORY_UNIT
        layer, cut = len(self.layers) - 1, self._memory_calls
        self.memory, self.calls, later = memory, self.calls[:cut], self.calls[cut:]
        if not cut:
            self._add(replace(later[0], out=Buffer(later[0].out.width)))
        keys_values = self.linear(self.calls[0].out, memory.keys_values)
        self._add(RecordedCall(op=Op.REMEMBER, out=Buffer(1), source=keys_values, layer=layer))
        self._memory_calls = len(self.calls)
        self.calls += later
        out = Buffer(queries.width)
        return self._add(RecordedCall(op=Op.CROSS_ATTENTION, out=out, source=queries, layer=layer))

    def _add_entries(self, op: Op, x: Buffer, table: Tensor) -> Buffer:
        assert table.shape[1:] == (x.width,) and not x.wanted_only
        return self._add(RecordedCall(op=op, out=Buffer(x.width), source=x, vector=_vector(table)))

    def _product(
        self,
        op: Op,
        x: Buffer,
        sides: Sequence[Matrix],
        format: Format | None = None,
        matrices: int = 1,
    ) -> RecordedCall:
        assert all(side.inputs == x.width for side in sides)
        biases = tuple(side.biases for side in sides)
        return RecordedCall(
            op=op,
            out=Buffer(sides[0].outputs, x.wanted_only),
            source=x,
            matrix=self._packed(sides, format, matrices),
            vector=PackedVector(Stack(biases, matrices)) if any(biases) else None,
        )

    def _grouped(self, op: Op, x: Buffer, sides: list[Matrix], experts: Experts) -> RecordedCall:
        assert len({(side.outputs, bool(side.biases)) for side in sides}) == 1
        call = self._product(op, x, sides, matrices=len(experts.experts))
        return replace(call, out=replace(call.out, fan=experts.chosen))

    def _formats(self, *sides: Matrix) -> set[Format]:
        return {self.precision.format_of(part, side) for side in sides for part in side.parts}

    def _packed(
        self, sides: Sequence[Matrix], format: Format | None = None, matrices: int = 1
    ) -> PackedMatrix:
        stack = Stack(tuple(side.parts for side in sides), matrices)
        return PackedMatrix(stack, self.precision.shared(sides) if format is None else format)

    def _angles_of(self, rope: Rope) -> Buffer:
        """Layers with the same frequencies share one computation of the sines and cosines."""
        if rope not in self._angles:
            out = Buffer(2 * len(rope.frequencies))
            call = RecordedCall(op=Op.ANGLES, out=out, vector=rope, scale=rope.scale)
            self._angles[rope] = self._add(call)
        return self._angles[rope]

    def _add(self, call: RecordedCall) -> Buffer:
        self.calls.append(call)
        return call.out


def _positive(value: float, name: str) -> float:
    if not 0 < value < math.inf:
        raise ModelError(f"{name} must be a positive number, but this model's is {value}.")
    return value


def _heads(attention: Attention) -> tuple[int, int, int]:
    return attention.heads, attention.kv_heads, attention.head_dim


def _vector(tensor: Tensor, offset: float = 0.0) -> PackedVector:
    return PackedVector(Stack(((tensor,),)), offset)


def _weight(norm: Norm | None) -> PackedVector | None:
    return None if norm is None else _vector(norm.weight, norm.offset)
