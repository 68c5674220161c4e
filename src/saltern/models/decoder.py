"""The pre-norm decoder that every family is a variant of, written once against `Ops`."""

from dataclasses import dataclass

from saltern.backends.ops import (
    Activation,
    Attention,
    Clamped,
    Experts,
    Gating,
    LayerNorm,
    Matrix,
    Norm,
    Ops,
    Positions,
    Rows,
    Tower,
)


def _normalize(ops: Ops[Rows], x: Rows, norm: Norm | LayerNorm) -> Rows:
    return ops.rms_norm(x, norm) if isinstance(norm, Norm) else ops.layer_norm(x, norm)


def _join(ops: Ops[Rows], x: Rows, inner: Rows, output: Matrix, post_norm: Norm | None) -> Rows:
    """Add a block's output to the residual."""
    if post_norm is None:
        return ops.linear(inner, output, add=x)
    return ops.rms_norm(ops.linear(inner, output), post_norm, add=x)


@dataclass(frozen=True, slots=True, kw_only=True)
class SelfAttention:
    norm: Norm | LayerNorm
    qkv: Matrix
    attention: Attention
    output: Matrix
    post_norm: Norm | None = None

    def __call__(self, ops: Ops[Rows], x: Rows, *, last: bool) -> Rows:
        mixed = ops.attention(ops.linear(_normalize(ops, x, self.norm), self.qkv), self.attention)
        if last:  # rows never meet again, so those without logits can stop here
            mixed, x = ops.wanted(mixed), ops.wanted(x)
        return _join(ops, x, mixed, self.output, self.post_norm)


@dataclass(frozen=True, slots=True, kw_only=True)
class GatedFeedForward:
    norm: Norm | LayerNorm
    gate: Matrix
    up: Matrix
    down: Matrix
    gating: Gating | Clamped
    post_norm: Norm | None = None

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        inner = ops.gated(_normalize(ops, x, self.norm), self.gate, self.up, self.gating)
        return _join(ops, x, inner, self.down, self.post_norm)


@dataclass(frozen=True, slots=True, kw_only=True)
class PlainFeedForward:
    norm: Norm | LayerNorm
    up: Matrix
    down: Matrix
    activation: Activation

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        inner = ops.linear(_normalize(ops, x, self.norm), self.up, activation=self.activation)
        return ops.linear(inner, self.down, add=x)


@dataclass(frozen=True, slots=True, kw_only=True)
class ExpertFeedForward:
    norm: Norm | LayerNorm
    experts: Experts

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.experts(_normalize(ops, x, self.norm), self.experts, add=x)


FeedForward = GatedFeedForward | PlainFeedForward | ExpertFeedForward


@dataclass(frozen=True, slots=True, kw_only=True)
class Decoder:
    vocab_size: int
    max_positions: int
    embedding: Matrix
    layers: tuple[tuple[SelfAttention, FeedForward], ...]
    norm: Norm | LayerNorm
    head: Matrix  # equal to the embedding when they are tied
    embedding_scale: float = 1.0
    positions: Positions | None = None
    logit_cap: float | None = None
    tower: Tower | None = None

    def __call__(self, ops: Ops[Rows]) -> Rows:
        x = ops.embed(self.embedding, self.embedding_scale)
        if self.positions:
            x = ops.add_positions(x, self.positions)
        for number, (attend, feed_forward) in enumerate(self.layers, start=1):
            x = feed_forward(ops, attend(ops, x, last=number == len(self.layers)))
        logits = ops.linear(_normalize(ops, x, self.norm), self.head)
        return ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits
