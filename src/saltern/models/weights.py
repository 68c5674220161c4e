"""Builds a decoder's blocks from a checkpoint, checking each tensor's shape.

The names are those that transformers gives Llama. A family overrides what it stores otherwise.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from saltern.backends.ops import Attention, Expert, Experts, LayerNorm, Matrix, Norm
from saltern.formats.checkpoint import Checkpoint
from saltern.formats.tensor import Tensor
from saltern.models.architecture import Architecture, Mixture
from saltern.models.decoder import (
    Decoder,
    ExpertFeedForward,
    FeedForward,
    GatedFeedForward,
    SelfAttention,
)


def last_is_fragile(matrix: Matrix) -> Matrix:
    return replace(matrix, fragile=matrix.parts[-1:])


def all_fragile(matrix: Matrix) -> Matrix:
    return replace(matrix, fragile=matrix.parts)


def split(fused: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    """View a tensor as runs of rows."""
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return tuple(fused.rows(start, start + size) for start, size in zip(starts, sizes, strict=True))


class Weights:
    # Each spelling of the prefix of the decoder's tensors, with the head's name that goes with it.
    SPELLINGS: ClassVar[tuple[tuple[str, str], ...]] = (("model.", "lm_head"), ("", "lm_head"))
    EMBEDDING: ClassVar[str] = "embed_tokens"
    LAYERS: ClassVar[str] = "layers"
    FINAL_NORM: ClassVar[str] = "norm"
    NEVER_RUN: ClassVar[frozenset[str]] = frozenset()  # modules whose adapters change no answer
    EXPERT_PARTS: ClassVar[tuple[str, str, str]] = ("gate_proj", "up_proj", "down_proj")

    def __init__(self, arch: Architecture, checkpoint: Checkpoint) -> None:
        self.arch, self.checkpoint, self.tensor = arch, checkpoint, checkpoint.tensor
        self.prefix, self._head = next(
            (pair for pair in self.SPELLINGS if self.has(f"{pair[0]}{self.FINAL_NORM}.weight")),
            self.SPELLINGS[0],
        )

    @property
    def embedding_and_head(self) -> tuple[str, str]:
        """Their names. If they are tied, the checkpoint need hold only one."""
        return f"{self.prefix}{self.EMBEDDING}.weight", f"{self._head}.weight"

    def respelled(self, name: str) -> str:
        """What this checkpoint calls a tensor that is named in any of the family's spellings."""
        if self.has(name):
            return name
        for prefix, head in self.SPELLINGS:
            if name == f"{head}.weight":
                return self.embedding_and_head[1]
            if name.startswith(prefix):
                own = self.prefix + name.removeprefix(prefix)
                if self.has(own) or own in self.embedding_and_head:
                    return own
        return name

    def decoder(self) -> Decoder:
        arch, names = self.arch, list(self.embedding_and_head)
        # Either may stand for a tied pair. If both are stored both are used, as in transformers.
        if arch.tied_embeddings and len(stored := list(filter(self.has, names))) == 1:
            names = stored * 2
        embedding, head = (
            last_is_fragile(Matrix((self.tensor(name, arch.vocab_size, arch.hidden),)))
            for name in names
        )
        layers = [f"{self.prefix}{self.LAYERS}.{index}" for index in range(arch.layers)]
        return Decoder(
            vocab_size=arch.vocab_size,
            max_positions=arch.max_positions,
            embedding=embedding,
            embedding_scale=arch.embedding_scale,
            layers=tuple(
                (self.self_attention(layer, index), self.feed_forward(layer, index))
                for index, layer in enumerate(layers)
            ),
            norm=self.block_norm(f"{self.prefix}{self.FINAL_NORM}"),
            head=head,
            logit_cap=arch.logit_cap,
        )

    def self_attention(self, layer: str, index: int) -> SelfAttention:
        arch, block = self.arch, f"{layer}.self_attn"
        queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        return SelfAttention(
            norm=self.block_norm(f"{layer}.input_layernorm"),
            qkv=last_is_fragile(self.qkv(block, queries, keys)),
            attention=self.attention(block, index),
            output=self.matrix({f"{block}.o_proj": arch.hidden}, queries, bias=arch.output_bias),
            post_norm=self._post_norm(f"{layer}.post_attention_layernorm"),
        )

    def qkv(self, block: str, queries: int, keys: int) -> Matrix:
        parts = {f"{block}.q_proj": queries, f"{block}.k_proj": keys, f"{block}.v_proj": keys}
        return self.matrix(parts, self.arch.hidden, bias=self.arch.qkv_bias)

    def attention(self, block: str, index: int) -> Attention:
        arch = self.arch
        return Attention(
            heads=arch.heads,
            kv_heads=arch.kv_heads,
            head_dim=arch.head_dim,
            rope=arch.ropes[index],
            window=arch.windows[index],
            query_norm=self.norm(f"{block}.q_norm", arch.head_dim) if arch.head_norms else None,
            key_norm=self.norm(f"{block}.k_norm", arch.head_dim) if arch.head_norms else None,
            scale=arch.score_scales[index],
            soft_cap=arch.score_cap,
            sinks=self.tensor(f"{block}.sinks", arch.heads) if arch.sinks else None,
        )

    def feed_forward(self, layer: str, index: int) -> FeedForward:
        arch = self.arch
        before = "pre_feedforward" if arch.post_norms else "post_attention"
        norm = self.block_norm(f"{layer}.{before}_layernorm")
        if arch.mixture and index not in arch.mixture.dense_layers:
            return ExpertFeedForward(norm=norm, experts=self._mixture(layer, index, arch.mixture))
        bias = arch.feed_forward_bias
        down = self.matrix({f"{layer}.mlp.down_proj": arch.hidden}, arch.inner, bias=bias)
        gate, up = self.gate_and_up(f"{layer}.mlp")
        return GatedFeedForward(
            norm=norm,
            gate=gate,
            up=up,
            down=self.as_down(down, index),
            gating=arch.gating,
            post_norm=self._post_norm(f"{layer}.post_feedforward_layernorm"),
        )

    def gate_and_up(self, block: str) -> tuple[Matrix, Matrix]:
        inner, hidden, bias = self.arch.inner, self.arch.hidden, self.arch.feed_forward_bias
        return (
            self.matrix({f"{block}.gate_proj": inner}, hidden, bias=bias),
            self.matrix({f"{block}.up_proj": inner}, hidden, bias=bias),
        )

    def as_down(self, matrix: Matrix, index: int) -> Matrix:
        """Rounding the outer layers' outputs costs far more than rounding the inner ones'."""
        inner = self.arch.layers // 8 <= index < self.arch.layers - 1
        return matrix if inner else last_is_fragile(matrix)

    def mixture_block(self, layer: str) -> str:
        return f"{layer}.mlp"

    def router(self, block: str, experts: int) -> Matrix:
        return self.matrix({f"{block}.gate": experts}, self.arch.hidden, bias=False)

    def experts(self, block: str, count: int, inner: int) -> Iterator[Expert]:
        """Published files hold each expert apart. transformers 5 can also save them stacked."""
        hidden, stacked = self.arch.hidden, self.has(f"{block}.gate_up_proj")
        shapes = ((inner, hidden), (inner, hidden), (hidden, inner))
        for number in range(count):
            if stacked:
                fused = self.tensor(f"{block}.gate_up_proj", count, 2 * inner, hidden)
                gate, up = split(fused.entry(number), inner, inner)
                down = self.tensor(f"{block}.down_proj", count, hidden, inner).entry(number)
            else:
                gate, up, down = (
                    self.tensor(f"{block}.{number}.{part}.weight", *shape)
                    for part, shape in zip(self.EXPERT_PARTS, shapes, strict=True)
                )
            yield Expert(gate=Matrix((gate,)), up=Matrix((up,)), down=Matrix((down,)))

    def matrix(self, outputs: dict[str, int], inputs: int, *, bias: bool) -> Matrix:
        """Stack the named modules, given the outputs of each."""
        tensor = self.tensor
        return Matrix(
            tuple(tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()),
            tuple(tensor(f"{name}.bias", size) for name, size in outputs.items()) if bias else (),
        )

    def block_norm(self, name: str) -> Norm | LayerNorm:
        return self.norm(name, self.arch.hidden)

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.tensor(f"{name}.weight", size), self.arch.epsilon, self.arch.norm_offset)

    def layer_norm(self, name: str, size: int, epsilon: float) -> LayerNorm:
        weight, bias = (self.tensor(f"{name}.{end}", size) for end in ("weight", "bias"))
        return LayerNorm(weight, bias, epsilon)

    def has(self, name: str) -> bool:
        return name in self.checkpoint.tensors

    def _post_norm(self, name: str) -> Norm | None:
        return self.norm(name, self.arch.hidden) if self.arch.post_norms else None

    def _mixture(self, layer: str, index: int, mixture: Mixture) -> Experts:
        block = self.mixture_block(layer)
        return Experts(
            router=self.router(block, mixture.experts),
            experts=tuple(
                replace(expert, down=self.as_down(expert.down, index))
                for expert in self.experts(f"{block}.experts", mixture.experts, mixture.inner)
            ),
            chosen=mixture.chosen,
            renormalize=mixture.renormalize,
            gating=self.arch.gating,
        )
