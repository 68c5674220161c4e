"""The operations that a model is written in, and the weights that they take.

A model never reads a value or a row count, so a backend may record its calls once and replay them.
"""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from saltern.contracts.media import MediaShape
from saltern.formats.tensor import Tensor

Rows = TypeVar("Rows")
"""A backend's handle on activations: one row per token of the step."""

Activation = Literal["identity", "gelu", "gelu_tanh", "relu", "silu", "tanh"]

Gating = Literal["silu", "gelu_tanh"]

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
"""As sentence-transformers names them. `weightedmean` gives the nth token a weight of n."""


@dataclass(frozen=True, slots=True)
class Matrix:
    """Weights of shape [outputs, inputs]. Several parts are stacked, to run as one product."""

    parts: tuple[Tensor, ...]
    biases: tuple[Tensor, ...] = ()  # none, or one per part
    fragile: tuple[Tensor, ...] = ()  # the parts whose rounding costs most, which get more bits

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.parts)

    @property
    def inputs(self) -> int:
        return self.parts[0].shape[1]


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    epsilon: float
    offset: float = 0.0  # added to each weight, in float32


@dataclass(frozen=True, slots=True)
class LayerNorm:
    weight: Tensor
    bias: Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class Positions:
    """A learned row for each position."""

    table: Tensor
    # RoBERTa's rule: this token takes the row of its own id, and the others count on from there.
    padding_token: int | None = None

    @property
    def first(self) -> int:
        return 0 if self.padding_token is None else self.padding_token + 1


@dataclass(frozen=True, slots=True)
class Rope:
    """Rotates dimension `i` with `i + len(frequencies)`, by position times `frequencies[i]`.

    A head's later dimensions, if it has any, stay as they are.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0  # of each sine and cosine


MEMORY_UNIT = 256
"""Placeholders come in multiples of this, so that no span of keys holds both them and tokens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Memory:
    """What cross-attention sees: a tower's rows, embedded at the first positions of a sequence.

    Those positions are placeholders. They take no part in the model but for this product, and
    learned positions count from their end. Only the native backend has it.
    """

    keys_values: Matrix  # as [k | v]
    rows: int
    positions: int  # `rows`, and padding that nothing sees


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    causal: bool = True  # if not, a row sees its whole input, and nothing outlasts the step
    window: int | None = None  # the keys that a query sees, its own included
    query_norm: Norm | None = None  # per head, before the rotation
    key_norm: Norm | None = None
    scale: float | None = None  # of the scores; None is `head_dim ** -0.5`
    soft_cap: float | None = None  # applied to the scaled scores, as by `Ops.soft_cap`
    sinks: Tensor | None = None  # per head, the score of one more key, whose value is zero
    memory: Memory | None = None  # makes it cross-attention


@dataclass(frozen=True, slots=True)
class Clamped:
    """gpt-oss's gating: `g * sigmoid(alpha * g) * (u + 1)`, with g <= limit and |u| <= limit."""

    alpha: float
    limit: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Expert:
    gate: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts:
    """Each row takes the experts with the highest router logits. Ties go to the lowest index."""

    router: Matrix  # never quantized
    experts: tuple[Expert, ...]
    chosen: int
    renormalize: bool  # the weights are a softmax over the chosen logits, and not over all
    gating: Gating | Clamped = "silu"


@dataclass(frozen=True, slots=True)
class Gather:
    """Row `i` of the result is the rows `taps[i]`, side by side. A tap of -1 is a row of zeros."""

    taps: tuple[tuple[int, ...], ...]
    interleave: bool = False  # lay them out as [column][tap], which a convolution's weights expect


class Ops(Protocol[Rows]):
    def embed(self, table: Matrix, scale: float = 1.0) -> Rows:
        """Look up the step's tokens. A slice's embedded rows are taken as they are."""

    def add_positions(self, x: Rows, positions: Positions) -> Rows: ...

    def add_types(self, x: Rows, table: Tensor) -> Rows:
        """Add the table's row for each token's type."""

    def rms_norm(self, x: Rows, norm: Norm, add: Rows | None = None) -> Rows:
        """Return `norm(x) + add`."""

    def layer_norm(self, x: Rows, norm: LayerNorm) -> Rows: ...

    def linear(
        self, x: Rows, matrix: Matrix, add: Rows | None = None, activation: Activation = "identity"
    ) -> Rows:
        """Return `activation(x @ matrix.T + bias) + add`."""

    def gated(self, x: Rows, gate: Matrix, up: Matrix, gating: Gating | Clamped = "silu") -> Rows:
        """Return `gating(linear(x, gate)) * linear(x, up)`."""

    def experts(self, x: Rows, experts: Experts, add: Rows) -> Rows:
        """Return `add` plus the weighted `linear(gated(x), down)` of each row's experts.

        Only chosen experts are read, each once for all its rows. A row sums them in a fixed order.
        """

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        """Return `cap * tanh(x / cap)`."""

    def attention(self, qkv: Rows, attention: Attention) -> Rows:
        """Store the keys and values of rows laid out as [q | k | v], then attend.

        Each causal call that a model makes has a KV cache layer of its own: in the window blocks
        if it has a window, and otherwise in the ordinary blocks. With a memory the rows are only
        queries, and the call shares the layer of the one before it.
        """

    def wanted(self, x: Rows) -> Rows:
        """Keep only the rows whose logits the step asked for."""

    def pool(self, x: Rows, modes: tuple[Pooling, ...]) -> Rows:
        """Reduce each whole input to one row, with the modes' results side by side."""


class TowerOps(Ops[Rows], Protocol[Rows]):
    """A tower's step is one whole input, so the number of rows is known."""

    def input(self, rows: int, width: int) -> Rows:
        """What `Tower.inputs` made of the tile."""

    def gather(self, x: Rows, gather: Gather) -> Rows: ...


class Tower(Protocol):
    """A model's media encoder."""

    @property
    def shape(self) -> MediaShape: ...

    @property
    def settings(self) -> tuple[object, ...]:
        """The numbers that `inputs` depends on, for the fingerprint."""

    def inputs(self, tile: bytes) -> npt.NDArray[np.float32]: ...

    def __call__(self, ops: TowerOps[Rows]) -> Rows:
        """Return the tile's rows. If `shape.tile_tokens` is more, the rest are zeros."""


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    def __call__(self, ops: Ops[Rows]) -> Rows:
        """Return the logits of the wanted rows, or an encoder's row for each input."""


def tower_of(model: Model) -> Tower | None:
    """A model that takes media has a `tower`."""
    tower: Tower | None = getattr(model, "tower", None)
    return tower
