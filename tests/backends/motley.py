"""A decoder that uses every operation but experts, and those operations in float64 numpy."""

import numpy as np

from saltern.backends.ops import Attention, Clamped, LayerNorm, Matrix, Norm, Positions, Rope
from saltern.formats.safetensors import read_tensors
from tests.backends.driving import VOCAB
from tests.backends.random_models import write_decoder

HEADS, KV_HEADS, HEAD_DIM, HIDDEN = 4, 2, 24, 40
SETTINGS = {
    "embedding_scale": 2.5,
    "offset": 0.5,
    "rope_scale": 1.2,
    "score_scale": 0.3,
    "score_cap": 2.0,
    "alpha": 1.702,
    "limit": 0.8,
    "logit_cap": 6.0,
    "windows": (300, None, 5),
}


def write_motley(folder):
    def add_tensors(tensors):
        generator = np.random.default_rng(1)
        tensors["positions"] = 0.5 * generator.standard_normal((2048, HIDDEN), np.float32)
        tensors["bias"] = 0.5 * generator.standard_normal(HIDDEN, np.float32)
        tensors["sinks"] = np.array([-3, 0, 3, 7], np.float32)

    sizes = {"hidden_size": HIDDEN, "intermediate_size": 90, "head_dim": HEAD_DIM}
    write_decoder(folder, num_hidden_layers=3, edit=add_tensors, **sizes)
    return Motley(read_tensors(folder / "model.safetensors"))


class Motley:
    vocab_size, max_positions = VOCAB, 2048

    def __init__(self, tensors, **changes):
        self.tensors = tensors
        vars(self).update(SETTINGS | changes)

    def __call__(self, ops):
        x = ops.embed(self.matrix("model.embed_tokens"), self.embedding_scale)
        x = ops.add_positions(x, Positions(self.tensors["positions"]))
        gatings = ("gelu_tanh", Clamped(self.alpha, self.limit), "silu")
        for index, gating in enumerate(gatings):
            layer = f"model.layers.{index}"
            qkv = self.matrix(*(f"{layer}.self_attn.{name}_proj" for name in "qkv"))
            normed = ops.rms_norm(x, self.norm(f"{layer}.input_layernorm"))
            mixed = ops.attention(ops.linear(normed, qkv), self.attention(index))
            if index == 2:
                mixed, x = ops.wanted(mixed), ops.wanted(x)
            mixed = ops.linear(mixed, self.matrix(f"{layer}.self_attn.o_proj"))
            x = ops.rms_norm(mixed, self.norm(f"{layer}.post_attention_layernorm"), add=x)
            gate, up, down = (self.matrix(f"{layer}.mlp.{n}_proj") for n in ("gate", "up", "down"))
            if index == 1:  # in int4 the two then differ in format, and cannot be one product
                up = Matrix(up.parts, fragile=up.parts)
            x = ops.linear(ops.gated(x, gate, up, gating), down, add=x)
        x = ops.layer_norm(x, LayerNorm(self.norm("model.norm").weight, self.tensors["bias"], 1e-5))
        return ops.soft_cap(ops.linear(x, self.matrix("lm_head")), self.logit_cap)

    def attention(self, index):
        query_norm, key_norm = (self.norm(f"model.layers.{index}.self_attn.{n}_norm") for n in "qk")
        whole, partial = (tuple(0.5**i for i in range(pairs)) for pairs in (HEAD_DIM // 2, 5))
        options = [
            {"rope": Rope(partial, self.rope_scale), "sinks": self.tensors["sinks"]},
            {"scale": self.score_scale, "soft_cap": self.score_cap},
            {"rope": Rope(whole), "query_norm": query_norm, "key_norm": key_norm},
        ][index]
        window = self.windows[index]
        return Attention(
            heads=HEADS, kv_heads=KV_HEADS, head_dim=HEAD_DIM, window=window, **options
        )

    def matrix(self, *names):
        return Matrix(tuple(self.tensors[f"{name}.weight"] for name in names))

    def norm(self, name):
        return Norm(self.tensors[f"{name}.weight"], 1e-5, self.offset)


def _values(matrix):
    return np.concatenate([part.read() for part in matrix.parts]).astype(np.float64)


class Formulas:
    """`Ops` over one whole sequence."""

    def __init__(self, tokens):
        self.tokens = np.array(tokens)

    def embed(self, table, scale):
        return _values(table)[self.tokens] * scale

    def add_positions(self, x, positions):
        return x + positions.table.read(0, len(x))

    def rms_norm(self, x, norm, add=0):
        size = np.sqrt(np.mean(x * x, -1, keepdims=True) + norm.epsilon)
        return x / size * (norm.weight.read() + norm.offset) + add

    def layer_norm(self, x, norm):
        centred = x - x.mean(-1, keepdims=True)
        return self.rms_norm(centred, Norm(norm.weight, norm.epsilon), norm.bias.read())

    def linear(self, x, matrix, add=0):
        return x @ _values(matrix).T + add

    def gated(self, x, gate, up, gating):
        g, u = self.linear(x, gate), self.linear(x, up)
        if gating == "gelu_tanh":
            return g / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) * u
        if gating == "silu":
            return g / (1 + np.exp(-g)) * u
        g, u = np.minimum(g, gating.limit), np.clip(u, -gating.limit, gating.limit)
        return g / (1 + np.exp(-gating.alpha * g)) * (u + 1)

    def soft_cap(self, x, cap):
        return cap * np.tanh(x / cap)

    def wanted(self, x):
        return x

    def attention(self, qkv, layer):
        at = np.arange(len(qkv))
        heads = qkv.reshape(len(qkv), -1, HEAD_DIM).swapaxes(0, 1).copy()
        q, k, v = np.split(heads, [HEADS, HEADS + KV_HEADS])
        if layer.query_norm:
            q, k = self.rms_norm(q, layer.query_norm), self.rms_norm(k, layer.key_norm)
        for x in (q, k) if layer.rope else ():
            pairs = len(layer.rope.frequencies)
            turn = layer.rope.scale * np.exp(1j * np.outer(at, layer.rope.frequencies))
            turned = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * turn
            x[..., : 2 * pairs] = np.concatenate([turned.real, turned.imag], -1)
        k, v = (np.repeat(x, HEADS // KV_HEADS, 0) for x in (k, v))
        scores = q @ k.swapaxes(1, 2) * (layer.scale or HEAD_DIM**-0.5)
        if layer.soft_cap:
            scores = self.soft_cap(scores, layer.soft_cap)
        age = at[:, None] - at
        weights = np.exp(scores) * ((age >= 0) & (age < (layer.window or len(at))))
        total = weights.sum(-1, keepdims=True)
        if layer.sinks:
            total += np.exp(layer.sinks.read())[:, None, None]
        return (weights / total @ v).swapaxes(0, 1).reshape(len(qkv), -1)
