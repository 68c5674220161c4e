"""Records a model's operations once, as the flat list of calls that every step replays."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from saltern.backends.ops import (
    Activation,
    Attention,
    Clamped,
    Experts,
    Gating,
    LayerNorm,
    Matrix,
    Norm,
    Pooling,
    Positions,
    Rope,
)
from saltern.backends.torch import functions
from saltern.backends.torch.kernels import Bank, Layer, Scale
from saltern.backends.torch.weights import Product, Table, Vector, Weight
from saltern.contracts.errors import ModelError
from saltern.formats.tensor import Tensor

MAX_HEAD_DIM = 256


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """The output of one call."""

    width: int
    wanted_only: bool = False


@dataclass(frozen=True, slots=True)
class Recipe:
    """An argument that is made once the weights are loaded. Its own arguments may be weights."""

    make: Callable[..., object]
    arguments: dict[str, object]


@dataclass(frozen=True, slots=True)
class Frequencies:
    values: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Cache:
    """One layer's keys or values."""

    sliding: bool
    layer: int  # among those of its pool
    side: int  # 0 for the keys


@dataclass(frozen=True, slots=True)
class Call:
    function: Callable[..., torch.Tensor]
    arguments: tuple[object, ...]  # values, weights, the three classes above, and constants
    out: Value


@dataclass(slots=True)
class Recorder:
    """The torch backend's `Ops`."""

    calls: list[Call] = field(default_factory=list)
    layers: list[Attention] = field(default_factory=list)  # the causal ones
    banks: list[Experts] = field(default_factory=list)
    vocab_size: int = 0
    token_types: int = 0
    positions: Positions | None = None
    _angles: dict[Rope, Value] = field(default_factory=dict)

    def embed(self, table: Matrix, scale: float = 1.0) -> Value:
        self.vocab_size = table.outputs
        return self._add(Value(table.inputs), functions.embed, Table(table.parts), scale)

    def add_positions(self, x: Value, positions: Positions) -> Value:
        self.positions = positions
        return self._add(_like(x), functions.add_positions, x, Vector(positions.table))

    def add_types(self, x: Value, table: Tensor) -> Value:
        self.token_types = table.shape[0]
        return self._add(_like(x), functions.add_types, x, Vector(table))

    def rms_norm(self, x: Value, norm: Norm, add: Value | None = None) -> Value:
        return self._add(_like(x), functions.rms_norm, x, _scale(norm), add)

    def layer_norm(self, x: Value, norm: LayerNorm) -> Value:
        vectors = Vector(norm.weight), Vector(norm.bias)
        return self._add(_like(x), functions.layer_norm, x, *vectors, norm.epsilon)

    def linear(
        self,
        x: Value,
        matrix: Matrix,
        add: Value | None = None,
        activation: Activation = "identity",
    ) -> Value:
        out = _like(x, matrix.outputs)
        return self._add(out, functions.linear, x, _joined([matrix]), add, activation)

    def gated(self, x: Value, gate: Matrix, up: Matrix, gating: Gating | Clamped = "silu") -> Value:
        return self._add(_like(x, gate.outputs), functions.gated, x, _joined([gate, up]), gating)

    def experts(self, x: Value, experts: Experts, add: Value) -> Value:
        self.banks.append(experts)
        every, count = experts.experts, len(experts.experts)
        router = Product(experts.router.parts, experts.router.biases, wide=True)
        logits = self._add(_like(x, count), functions.linear, x, router, None, "identity")
        bank = {
            "gate_up": _joined([side for each in every for side in (each.gate, each.up)], count),
            "down": _joined([each.down for each in every], count),
            "chosen": experts.chosen,
            "renormalize": experts.renormalize,
            "gating": experts.gating,
        }
        return self._add(_like(add), functions.experts, x, logits, Recipe(Bank, bank), add)

    def soft_cap(self, x: Value, cap: float) -> Value:
        return self._add(_like(x), functions.soft_cap, x, cap)

    def attention(self, qkv: Value, attention: Attention) -> Value:
        heads, head_dim = attention.heads, attention.head_dim
        if head_dim > MAX_HEAD_DIM:
            raise ModelError(f"head_dim is {head_dim}; the kernels take at most {MAX_HEAD_DIM}.")
        out = Value(heads * head_dim)
        scale = head_dim**-0.5 if attention.scale is None else attention.scale
        if not attention.causal:
            plain = Attention(heads=heads, kv_heads=heads, head_dim=head_dim, causal=False)
            assert replace(attention, scale=None) == plain
            return self._add(out, functions.full_attention, qkv, heads, scale)
        sliding = attention.window is not None
        number = len(self.pooled(sliding=sliding))
        self.layers.append(attention)
        first = self.layers[0]
        assert (attention.kv_heads, head_dim) == (first.kv_heads, first.head_dim)
        layer = {
            "heads": heads,
            "keys": Cache(sliding, number, 0),
            "values": Cache(sliding, number, 1),
            "scale": scale,
            "window": attention.window and min(attention.window, 2**30),
            "soft_cap": attention.soft_cap,
            "sinks": attention.sinks and Vector(attention.sinks),
            "query_norm": attention.query_norm and _scale(attention.query_norm),
            "key_norm": attention.key_norm and _scale(attention.key_norm),
        }
        angles = attention.rope and self._angles_of(attention.rope)
        return self._add(out, functions.attention, qkv, angles, Recipe(Layer, layer))

    def wanted(self, x: Value) -> Value:
        return self._add(Value(x.width, True), functions.wanted, x)

    def pool(self, x: Value, modes: tuple[Pooling, ...]) -> Value:
        return self._add(Value(x.width * len(modes), True), functions.pool, x, modes)

    def pooled(self, *, sliding: bool) -> list[Attention]:
        """The layers that share one pool of blocks."""
        return [layer for layer in self.layers if (layer.window is not None) == sliding]

    @property
    def window(self) -> int | None:
        return max((layer.window for layer in self.layers if layer.window), default=None)

    def weights(self) -> list[Weight]:
        return list(dict.fromkeys(each for each in self._leaves() if isinstance(each, Weight)))

    def digest(self) -> bytes:
        """Covers the calls and their constants, but not the weights' values or files."""
        numbers: dict[object, int] = {call.out: number for number, call in enumerate(self.calls)}
        numbers |= {weight: ~number for number, weight in enumerate(self.weights())}
        facts = (
            [call.function.__name__ for call in self.calls],
            [
                numbers.get(leaf) if isinstance(leaf, Value | Weight) else leaf
                for leaf in self._leaves()
            ],
            [leaf.offset for leaf in self._leaves() if isinstance(leaf, Vector)],
            self.positions and self.positions.padding_token,
        )
        return hashlib.sha256(repr(facts).encode()).digest()

    def _leaves(self) -> Iterator[object]:
        return (leaf for call in self.calls for leaf in _flattened(call.arguments))

    def _angles_of(self, rope: Rope) -> Value:
        """Layers with the same frequencies share one computation of the sines and cosines."""
        if rope not in self._angles:
            out, frequencies = Value(2 * len(rope.frequencies)), Frequencies(rope.frequencies)
            self._angles[rope] = self._add(out, functions.angles, frequencies, rope.scale)
        return self._angles[rope]

    def _add(self, out: Value, function: Callable[..., torch.Tensor], *arguments: object) -> Value:
        self.calls.append(Call(function, arguments, out))
        return out


def _like(x: Value, width: int | None = None) -> Value:
    return Value(width or x.width, x.wanted_only)


def _scale(norm: Norm) -> Recipe:
    return Recipe(Scale, {"weight": Vector(norm.weight, norm.offset), "epsilon": norm.epsilon})


def _joined(matrices: Sequence[Matrix], experts: int = 0) -> Product:
    parts = tuple(part for matrix in matrices for part in matrix.parts)
    biases = tuple(bias for matrix in matrices for bias in matrix.biases)
    assert len(biases) in (0, len(parts))
    return Product(parts, biases, experts)


def _flattened(arguments: Iterable[object]) -> Iterator[object]:
    for each in arguments:
        if isinstance(each, Recipe):
            yield from _flattened(each.arguments.values())
        else:
            yield each
