"""The heavy operations of the torch backend, and the tensors that they take.

Activations are contiguous [rows, width] tensors, in float32 or in `Kernels.dtype`. Sums are taken
in float32. No kernel changes an argument, except for the KV cache.
"""

from dataclasses import dataclass
from typing import Protocol

import torch

from saltern.backends.ops import Activation, Clamped, Gating
from saltern.backends.torch.step import Paging, Step


@dataclass(frozen=True, slots=True)
class Linear:
    """A matrix of [outputs, inputs]. Those of experts are stacked: [experts, outputs, inputs]."""

    # In float32, bfloat16 or float16. A kernel may round its input to that.
    weight: torch.Tensor
    bias: torch.Tensor | None = None  # float32 [..., outputs]
    # For experts in MXFP4: uint8 [..., outputs, inputs / 32], each the factor 2 ** (byte - 127).
    # `weight` is then uint8 [..., outputs, inputs / 2]: E2M1 numbers, the low nibble first.
    scales: torch.Tensor | None = None


@dataclass(frozen=True, slots=True)
class Scale:
    """An RMS norm."""

    weight: torch.Tensor  # float32 [width], its offset included
    epsilon: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Bank:
    """One layer's experts. See `ops.Experts`."""

    gate_up: Linear  # each expert's gate rows, then its up rows
    down: Linear
    chosen: int
    renormalize: bool
    gating: Gating | Clamped


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    """One causal attention layer and its KV cache. See `ops.Attention`."""

    heads: int
    # Both are [blocks, kv_heads, block_size, head_dim] in `Kernels.kv_dtype`. Each block is
    # contiguous, but `stride(0)` spans all layers, so an offset needs 64 bits. A slot that was
    # never written may hold NaN. `block_size` is a multiple of 16, and `head_dim` is at most 256.
    keys: torch.Tensor
    values: torch.Tensor
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None  # float32 [heads]
    query_norm: Scale | None = None
    key_norm: Scale | None = None

    def paging(self, step: Step) -> Paging:
        return step.full if self.window is None else step.sliding


class Kernels(Protocol):
    """A row's result depends on that row alone, and in attention on its sequence's keys.

    Kernels for a GPU never wait for it, and choose their grids from shapes and `Step.longest`
    alone, so that a step can be captured as a graph.
    """

    @property
    def version(self) -> str:
        """Goes into the fingerprint. It changes whenever a result's bits may."""

    @property
    def dtype(self) -> torch.dtype:
        """Of activations that only feed a product, and on a GPU of the weights."""

    @property
    def kv_dtype(self) -> torch.dtype: ...

    def prepare(self, matrix: Linear) -> Linear:
        """Lay out a matrix, or a stack of experts' matrices, for these kernels. Called once."""

    def rms_norm(
        self, x: torch.Tensor, norm: Scale, add: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Return `norm(x)` in `dtype`, or `norm(x) + add` in float32."""

    def linear(
        self,
        x: torch.Tensor,
        matrix: Linear,
        add: torch.Tensor | None = None,
        activation: Activation = "identity",
    ) -> torch.Tensor:
        """Return `activation(x @ weight.T + bias) + add` in float32."""

    def gated(self, x: torch.Tensor, gate_up: Linear, gating: Gating | Clamped) -> torch.Tensor:
        """Return [rows, outputs / 2] in `dtype`. The matrix has the gate rows, then the up rows."""

    def experts(
        self, x: torch.Tensor, logits: torch.Tensor, bank: Bank, add: torch.Tensor
    ) -> torch.Tensor:
        """`Ops.experts` in float32, given the router's float32 logits, [rows, experts]."""

    def store(
        self, qkv: torch.Tensor, angles: torch.Tensor | None, layer: Layer, step: Step
    ) -> torch.Tensor:
        """Norm and rotate the queries and keys of float32 [q | k | v], and cache keys and values.

        `angles` is float32 [rows, 2, pairs]: each row's cosines, then its sines. Dimension `i`
        turns with `i + pairs`. Returns the queries, [rows, heads, head_dim] in `dtype`.
        """

    def attend(self, queries: torch.Tensor, layer: Layer, step: Step) -> torch.Tensor:
        """Return [rows, heads * head_dim] in `dtype`. Padding rows may hold anything."""
