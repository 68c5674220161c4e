"""The pre-norm decoder that every family is a variant of, written once against `Ops`."""

from dataclasses import dataclass, replace

from saltern.backends.ops import Attention, Matrix, Norm, Ops, Rows
from saltern.formats.checkpoint import Checkpoint
from saltern.models.architecture import Architecture


@dataclass(frozen=True, slots=True, kw_only=True)
class SelfAttention:
    norm: Norm
    qkv: Matrix
    attention: Attention
    output: Matrix

    def __call__(self, ops: Ops[Rows], x: Rows, *, last: bool) -> Rows:
        mixed = ops.attention(ops.linear(ops.rms_norm(x, self.norm), self.qkv), self.attention)
        if last:  # rows never meet again, so those without logits can stop here
            mixed, x = ops.wanted(mixed), ops.wanted(x)
        return ops.linear(mixed, self.output, add=x)


@dataclass(frozen=True, slots=True, kw_only=True)
class FeedForward:
    norm: Norm
    gate: Matrix
    up: Matrix
    down: Matrix

    def __call__(self, ops: Ops[Rows], x: Rows) -> Rows:
        inner = ops.gated(ops.rms_norm(x, self.norm), self.gate, self.up)
        return ops.linear(inner, self.down, add=x)


@dataclass(frozen=True, slots=True, kw_only=True)
class Decoder:
    vocab_size: int
    max_positions: int
    embedding: Matrix
    layers: tuple[tuple[SelfAttention, FeedForward], ...]
    norm: Norm
    head: Matrix  # equal to the embedding when they are tied

    def __call__(self, ops: Ops[Rows]) -> Rows:
        x = ops.embed(self.embedding)
        for number, (attend, feed_forward) in enumerate(self.layers, start=1):
            x = feed_forward(ops, attend(ops, x, last=number == len(self.layers)))
        return ops.linear(ops.rms_norm(x, self.norm), self.head)


def build_decoder(architecture: Architecture, checkpoint: Checkpoint) -> Decoder:
    """Find each tensor by the name that transformers gives it, and check its shape."""
    weights = _Weights(architecture, checkpoint)
    embedding, head = weights.embedding_and_head()
    first_inner, last = len(architecture.windows) // 8, len(architecture.windows) - 1
    return Decoder(
        vocab_size=architecture.vocab_size,
        max_positions=architecture.max_positions,
        embedding=embedding,
        layers=tuple(
            (
                weights.self_attention(f"model.layers.{index}", window),
                weights.feed_forward(
                    f"model.layers.{index}", outer=not first_inner <= index < last
                ),
            )
            for index, window in enumerate(architecture.windows)
        ),
        norm=weights.norm("model.norm", architecture.hidden),
        head=head,
    )


def _last_is_fragile(matrix: Matrix) -> Matrix:
    return replace(matrix, fragile=matrix.parts[-1:])


@dataclass(frozen=True, slots=True)
class _Weights:
    arch: Architecture
    checkpoint: Checkpoint

    def embedding_and_head(self) -> tuple[Matrix, Matrix]:
        names = ["model.embed_tokens", "lm_head"]
        # Either may stand for a tied pair. If both are stored both are used, as in transformers.
        stored = [name for name in names if f"{name}.weight" in self.checkpoint.tensors]
        if self.arch.tied_embeddings and len(stored) == 1:
            names = stored * 2
        embedding, head = (
            self.matrix({name: self.arch.vocab_size}, self.arch.hidden, bias=False)
            for name in names
        )
        return _last_is_fragile(embedding), _last_is_fragile(head)

    def self_attention(self, layer: str, window: int | None) -> SelfAttention:
        arch, block = self.arch, f"{layer}.self_attn"
        queries, keys = arch.heads * arch.head_dim, arch.kv_heads * arch.head_dim
        qkv = {f"{block}.q_proj": queries, f"{block}.k_proj": keys, f"{block}.v_proj": keys}
        return SelfAttention(
            norm=self.norm(f"{layer}.input_layernorm", arch.hidden),
            qkv=_last_is_fragile(self.matrix(qkv, arch.hidden, bias=arch.qkv_bias)),
            attention=Attention(
                heads=arch.heads,
                kv_heads=arch.kv_heads,
                head_dim=arch.head_dim,
                rope=arch.rope,
                window=window,
                query_norm=self.norm(f"{block}.q_norm", arch.head_dim) if arch.head_norms else None,
                key_norm=self.norm(f"{block}.k_norm", arch.head_dim) if arch.head_norms else None,
            ),
            output=self.matrix({f"{block}.o_proj": arch.hidden}, queries, bias=arch.output_bias),
        )

    def feed_forward(self, layer: str, *, outer: bool) -> FeedForward:
        """Rounding the outer layers' outputs costs far more than rounding the inner ones'."""
        hidden, inner, bias = self.arch.hidden, self.arch.inner, self.arch.feed_forward_bias
        down = self.matrix({f"{layer}.mlp.down_proj": hidden}, inner, bias=bias)
        return FeedForward(
            norm=self.norm(f"{layer}.post_attention_layernorm", hidden),
            gate=self.matrix({f"{layer}.mlp.gate_proj": inner}, hidden, bias=bias),
            up=self.matrix({f"{layer}.mlp.up_proj": inner}, hidden, bias=bias),
            down=_last_is_fragile(down) if outer else down,
        )

    def matrix(self, outputs: dict[str, int], inputs: int, *, bias: bool) -> Matrix:
        """Stack the named modules, given the outputs of each."""
        tensor = self.checkpoint.tensor
        return Matrix(
            tuple(tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()),
            tuple(tensor(f"{name}.bias", size) for name, size in outputs.items()) if bias else (),
        )

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.checkpoint.tensor(f"{name}.weight", size), self.arch.epsilon)
