"""The operations that a model is written in, and the weights that they take.

A model never reads a value or a row count, so a backend may record its calls once and replay them.
"""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from saltern.formats.tensor import Tensor

Rows = TypeVar("Rows")
"""A backend's handle on activations: one row per token of the step."""

Activation = Literal["identity", "gelu", "gelu_tanh", "relu", "silu", "tanh"]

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
    """Rotates dimension `i` with `i + head_dim / 2`, by position times `frequencies[i]`."""

    frequencies: tuple[float, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    """Attention with scores scaled by `head_dim ** -0.5`."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    causal: bool = True  # if not, a row sees its whole input, and nothing outlasts the step
    window: int | None = None  # the keys that a query sees, its own included
    query_norm: Norm | None = None  # per head, before the rotation
    key_norm: Norm | None = None


class Ops(Protocol[Rows]):
    def embed(self, table: Matrix) -> Rows:
        """Look up the step's tokens."""

    def add_positions(self, x: Rows, positions: Positions) -> Rows: ...

    def add_types(self, x: Rows, table: Tensor) -> Rows:
        """Add the table's row for each token's type."""

    def rms_norm(self, x: Rows, norm: Norm) -> Rows: ...

    def layer_norm(self, x: Rows, norm: LayerNorm) -> Rows: ...

    def linear(
        self, x: Rows, matrix: Matrix, add: Rows | None = None, activation: Activation = "identity"
    ) -> Rows:
        """Return `activation(x @ matrix.T + bias) + add`."""

    def swiglu(self, x: Rows, gate: Matrix, up: Matrix) -> Rows:
        """Return `silu(linear(x, gate)) * linear(x, up)`."""

    def attention(self, qkv: Rows, attention: Attention) -> Rows:
        """Store the keys and values of rows laid out as [q | k | v], then attend.

        Each causal call that a model makes has a KV cache layer of its own.
        """

    def wanted(self, x: Rows) -> Rows:
        """Keep only the rows whose logits the step asked for."""

    def pool(self, x: Rows, modes: tuple[Pooling, ...]) -> Rows:
        """Reduce each whole input to one row, with the modes' results side by side."""


class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    def __call__(self, ops: Ops[Rows]) -> Rows:
        """Return the logits of the wanted rows, or an encoder's row for each input."""
