"""The post-norm encoder of the BERT families and its heads, written once against `Ops`."""

from collections.abc import Sequence
from dataclasses import dataclass

from saltern.backends.ops import (
    Activation,
    Attention,
    LayerNorm,
    Matrix,
    Ops,
    Pooling,
    Positions,
    Rows,
)
from saltern.formats.checkpoint import Checkpoint
from saltern.formats.tensor import Tensor
from saltern.models.families.bert import EncoderArchitecture
from saltern.models.sentence import Dense, Recipe, ScoreActivation
from saltern.models.weights import all_fragile, last_is_fragile

Head = tuple[tuple[Matrix, Activation], ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderLayer:
    qkv: Matrix
    attention: Attention
    output: Matrix
    attention_norm: LayerNorm
    up: Matrix
    activation: Activation
    down: Matrix
    norm: LayerNorm

    def __call__(self, ops: Ops[Rows], x: Rows, keep: tuple[Pooling, ...] = ()) -> Rows:
        """With `keep`, a pooling that picks one row, the others stop after the attention."""
        mixed = ops.attention(ops.linear(x, self.qkv), self.attention)
        if keep:
            mixed, x = ops.pool(mixed, keep), ops.pool(x, keep)
        x = ops.layer_norm(ops.linear(mixed, self.output, add=x), self.attention_norm)
        inner = ops.linear(x, self.up, activation=self.activation)
        return ops.layer_norm(ops.linear(inner, self.down, add=x), self.norm)


@dataclass(frozen=True, slots=True, kw_only=True)
class Encoder:
    """An embedding model, or if it has labels a cross-encoder."""

    vocab_size: int
    max_positions: int  # the most tokens in an input
    token_types: int
    width: int  # of the result
    pooling: tuple[Pooling, ...]
    labels: tuple[str, ...]

    # What the caller does before and after, as sentence-transformers would.
    max_seq_length: int  # where a text is cut; at most `max_positions`
    lower_case: bool
    prompt: str  # goes before each text
    normalize: bool
    score_activation: ScoreActivation

    embedding: Matrix
    types: Tensor
    positions: Positions
    norm: LayerNorm
    layers: tuple[EncoderLayer, ...]
    head: Head  # applied to the pooled row

    def __call__(self, ops: Ops[Rows]) -> Rows:
        x = ops.add_positions(ops.add_types(ops.embed(self.embedding), self.types), self.positions)
        x = ops.layer_norm(x, self.norm)
        *layers, last = self.layers
        for layer in layers:
            x = layer(ops, x)
        if self.pooling in (("cls",), ("lasttoken",)):
            x = last(ops, x, keep=self.pooling)
        else:
            x = ops.pool(last(ops, x), self.pooling)
        for matrix, activation in self.head:
            x = ops.linear(x, matrix, activation=activation)
        return x


def assemble_encoder(arch: EncoderArchitecture, recipe: Recipe, checkpoint: Checkpoint) -> Encoder:
    """Find each tensor by the name that transformers gives it, and check its shape."""
    weights = _Weights(arch, checkpoint)
    labels = () if recipe.pooling else arch.labels  # a classifier's body may be pooled instead
    pooling = recipe.pooling or (("cls",) if labels else ("mean",))
    pooled = arch.hidden * len(pooling)
    head = weights.classifier() if labels else weights.dense(recipe.dense, pooled)
    words = weights.table("word", arch.vocab_size)
    positions = Positions(weights.table("position", arch.positions), arch.padding_token)
    max_positions = arch.positions - positions.first
    return Encoder(
        vocab_size=arch.vocab_size,
        max_positions=max_positions,
        token_types=arch.token_types,
        width=head[-1][0].outputs if head else pooled,
        pooling=pooling,
        labels=labels,
        max_seq_length=min(recipe.max_seq_length or max_positions, max_positions),
        lower_case=recipe.lower_case,
        prompt=recipe.prompt,
        normalize=recipe.normalize,
        score_activation=recipe.score_activation or ("sigmoid" if len(labels) == 1 else "identity"),
        embedding=Matrix((words,), fragile=(words,)),
        types=weights.table("token_type", arch.token_types),
        positions=positions,
        norm=weights.norm("embeddings.LayerNorm"),
        layers=tuple(weights.layer(f"encoder.layer.{index}") for index in range(arch.layers)),
        head=head,
    )


@dataclass(frozen=True, slots=True)
class _Weights:
    arch: EncoderArchitecture
    checkpoint: Checkpoint

    def table(self, name: str, rows: int) -> Tensor:
        return self.tensor([f"embeddings.{name}_embeddings.weight"], rows, self.arch.hidden)

    def layer(self, layer: str) -> EncoderLayer:
        arch, hidden = self.arch, self.arch.hidden
        names = [f"{layer}.attention.self.{part}" for part in ("query", "key", "value")]
        qkv = self.matrix(names, hidden, hidden)
        return EncoderLayer(
            qkv=last_is_fragile(qkv),
            attention=Attention(
                heads=arch.heads, kv_heads=arch.heads, head_dim=hidden // arch.heads, causal=False
            ),
            output=self.matrix([f"{layer}.attention.output.dense"], hidden, hidden),
            attention_norm=self.norm(f"{layer}.attention.output.LayerNorm"),
            up=self.matrix([f"{layer}.intermediate.dense"], arch.inner, hidden),
            activation=arch.activation,
            down=self.matrix([f"{layer}.output.dense"], hidden, arch.inner),
            norm=self.norm(f"{layer}.output.LayerNorm"),
        )

    def classifier(self) -> Head:
        hidden, (first, second) = self.arch.hidden, self.arch.classifier
        return (
            (all_fragile(self.matrix([first], hidden, hidden)), "tanh"),
            (all_fragile(self.matrix([second], len(self.arch.labels), hidden)), "identity"),
        )

    def dense(self, modules: Sequence[Dense], inputs: int) -> Head:
        head = []
        for each in modules:
            matrix = self.matrix([each.module.file("linear")], each.outputs, inputs, bias=each.bias)
            head.append((all_fragile(matrix), each.activation))
            inputs = each.outputs
        return tuple(head)

    def matrix(self, names: Sequence[str], outputs: int, inputs: int, bias: bool = True) -> Matrix:
        return Matrix(
            tuple(self.tensor([f"{name}.weight"], outputs, inputs) for name in names),
            tuple(self.tensor([f"{name}.bias"], outputs) for name in names) if bias else (),
        )

    def norm(self, name: str) -> LayerNorm:
        return LayerNorm(
            self.tensor([f"{name}.weight", f"{name}.gamma"], self.arch.hidden),
            self.tensor([f"{name}.bias", f"{name}.beta"], self.arch.hidden),
            self.arch.epsilon,
        )

    def tensor(self, spellings: Sequence[str], *shape: int) -> Tensor:
        """Take the first spelling that is stored, with the family's prefix or without."""
        names = [prefix + name for name in spellings for prefix in ("", self.arch.prefix)]
        stored = (name for name in names if name in self.checkpoint.tensors)
        return self.checkpoint.tensor(next(stored, names[0]), *shape)
