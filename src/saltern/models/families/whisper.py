"""Whisper: an encoder of log-mel windows, and a decoder that attends to the encoder's rows.

A prompt opens with one window's placeholders, whose positions hold cross-attention's keys and
values. So the engine schedules, caches and resumes it like any other prompt.
"""

from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from saltern.backends.ops import (
    MEMORY_UNIT,
    Attention,
    Gather,
    LayerNorm,
    Matrix,
    Memory,
    Ops,
    Positions,
    Rows,
    TowerOps,
)
from saltern.contracts.media import MediaShape
from saltern.formats.checkpoint import Checkpoint
from saltern.models.architecture import ACTIVATIONS, MAX_LAYERS, MAX_WIDTH, Architecture, read_width
from saltern.models.config import Config
from saltern.models.decoder import Decoder, PlainFeedForward, SelfAttention
from saltern.models.weights import Weights, last_is_fragile

_DEFAULTS = {
    "vocab_size": 51865,
    "num_mel_bins": 80,
    "d_model": 384,
    "encoder_layers": 4,
    "decoder_layers": 4,
    "encoder_attention_heads": 6,
    "decoder_attention_heads": 6,
    "encoder_ffn_dim": 1536,
    "decoder_ffn_dim": 1536,
    "max_source_positions": 1500,
    "max_target_positions": 448,
    "activation_function": "gelu",
    "tie_word_embeddings": True,
}
_STRIDES = (1, 2)  # of the stem's convolutions, which have three taps each


def read_whisper(config: Config) -> Architecture:
    """The decoder. Its context is the window's placeholders, and then its own positions."""
    config = config.with_defaults(_DEFAULTS)
    _read_half(config, "encoder", "max_source_positions")
    decoder = _read_half(config, "decoder", "max_target_positions")
    positions = _read_shape(config).tile_tokens + decoder.max_positions
    return replace(decoder, max_positions=positions)


def _read_half(config: Config, half: str, positions_key: str) -> Architecture:
    hidden, heads = read_width(config, "d_model", f"{half}_attention_heads")
    unused = (None,) * config.integer(f"{half}_layers", most=MAX_LAYERS)
    # transformers does not apply scale_embedding, so it means nothing.
    return Architecture(
        vocab_size=config.integer("vocab_size"),
        max_positions=config.integer(positions_key, most=MAX_WIDTH),
        hidden=hidden,
        inner=config.integer(f"{half}_ffn_dim"),
        heads=heads,
        kv_heads=heads,
        head_dim=hidden // heads,
        epsilon=1e-5,
        tied_embeddings=config.flag("tie_word_embeddings"),
        ropes=unused,
        windows=unused,
        score_scales=unused,
        activation=ACTIVATIONS[config.choice("activation_function", ACTIVATIONS)],
    )


def _read_shape(config: Config) -> MediaShape:
    rows = config.integer("max_source_positions")
    return MediaShape(
        modalities=("audio",),
        tile_bytes=4 * _STRIDES[-1] * rows * config.integer("num_mel_bins", most=MAX_WIDTH),
        tile_tokens=-(-rows // MEMORY_UNIT) * MEMORY_UNIT,
        leads=True,
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class AudioTower:
    """A tile is little-endian float32, as [frames, mel bins]."""

    shape: MediaShape
    frames: int
    mels: int
    stem: tuple[Matrix, ...]
    positions: Positions
    layers: tuple[tuple[SelfAttention, PlainFeedForward], ...]
    norm: LayerNorm
    settings: tuple[object, ...] = ()

    def inputs(self, tile: bytes) -> npt.NDArray[np.float32]:
        return np.frombuffer(tile, "<f4").reshape(self.frames, self.mels)

    def __call__(self, ops: TowerOps[Rows]) -> Rows:
        x = ops.input(self.frames, self.mels)
        for filters, stride in zip(self.stem, _STRIDES, strict=True):
            x = ops.linear(ops.gather(x, self._neighbours(stride)), filters, activation="gelu")
        x = ops.add_positions(x, self.positions)
        for attend, feed_forward in self.layers:
            x = feed_forward(ops, attend(ops, x, last=False))
        return ops.layer_norm(x, self.norm)

    def _neighbours(self, stride: int) -> Gather:
        """Every `stride`th frame, between the one before it and the one after."""
        frames = range(0, self.frames, stride)
        taps = tuple((at - 1, at, at + 1 if at + 1 < self.frames else -1) for at in frames)
        return Gather(taps, interleave=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class TwoAttentions(SelfAttention):
    """To the earlier tokens, and then to the window."""

    cross: SelfAttention

    def __call__(self, ops: Ops[Rows], x: Rows, *, last: bool) -> Rows:
        return self.cross(ops, SelfAttention.__call__(self, ops, x, last=False), last=last)


class _Half(Weights):
    """The blocks that the encoder and the decoder share."""

    FINAL_NORM = "layer_norm"

    def attending(self, block: str, parts: str, attention: Attention) -> SelfAttention:
        return SelfAttention(
            norm=self.block_norm(f"{block}_layer_norm"),
            qkv=self.projections(block, parts),
            attention=attention,
            output=self.matrix(
                {f"{block}.out_proj": self.arch.hidden}, self.arch.hidden, bias=True
            ),
        )

    def projections(self, block: str, parts: str) -> Matrix:
        """Some of q, k and v. The keys have no bias."""
        hidden = self.arch.hidden
        weights = tuple(self.tensor(f"{block}.{p}_proj.weight", hidden, hidden) for p in parts)
        biases = tuple(
            self.tensor(f"{block}.v_proj.bias", hidden).zeroed()
            if part == "k"
            else self.tensor(f"{block}.{part}_proj.bias", hidden)
            for part in parts
        )
        return last_is_fragile(Matrix(weights, biases)) if "v" in parts else Matrix(weights, biases)

    def feed_forward(self, layer: str, index: int) -> PlainFeedForward:
        hidden, inner = self.arch.hidden, self.arch.inner
        return PlainFeedForward(
            norm=self.block_norm(f"{layer}.final_layer_norm"),
            up=self.matrix({f"{layer}.fc1": inner}, hidden, bias=True),
            down=self.as_down(self.matrix({f"{layer}.fc2": hidden}, inner, bias=True), index),
            activation=self.arch.activation,
        )

    def block_norm(self, name: str) -> LayerNorm:
        return self.layer_norm(name, self.arch.hidden, self.arch.epsilon)

    def positions(self, count: int) -> Positions:
        name = f"{self.prefix}embed_positions.weight"
        return Positions(self.tensor(name, count, self.arch.hidden))


class _EncoderWeights(_Half):
    SPELLINGS = (("model.encoder.", ""), ("encoder.", ""))

    def audio_tower(self, shape: MediaShape, mels: int) -> AudioTower:
        arch = self.arch
        layers = [f"{self.prefix}{self.LAYERS}.{index}" for index in range(arch.layers)]
        whole = replace(self.attention("", 0), causal=False)
        return AudioTower(
            shape=shape,
            frames=_STRIDES[-1] * arch.max_positions,
            mels=mels,
            stem=(self._filters("conv1", mels), self._filters("conv2", arch.hidden)),
            positions=self.positions(arch.max_positions),
            layers=tuple(
                (self.attending(f"{name}.self_attn", "qkv", whole), self.feed_forward(name, index))
                for index, name in enumerate(layers)
            ),
            norm=self.block_norm(f"{self.prefix}{self.FINAL_NORM}"),
        )

    def _filters(self, name: str, channels: int) -> Matrix:
        weight = self.tensor(f"{self.prefix}{name}.weight", self.arch.hidden, channels, 3)
        bias = self.tensor(f"{self.prefix}{name}.bias", self.arch.hidden)
        return last_is_fragile(Matrix((weight.flattened(),), (bias,)))


class WhisperWeights(_Half):
    SPELLINGS = (("model.decoder.", "proj_out"), ("decoder.", "proj_out"))

    def __init__(self, arch: Architecture, checkpoint: Checkpoint) -> None:
        super().__init__(arch, checkpoint)
        self._config = Config(checkpoint.config).with_defaults(_DEFAULTS)
        self._encoder = _read_half(self._config, "encoder", "max_source_positions")
        self._shape = _read_shape(self._config)

    def decoder(self) -> Decoder:
        encoder = _EncoderWeights(self._encoder, self.checkpoint)
        return replace(
            super().decoder(),
            positions=self.positions(self.arch.max_positions - self._shape.tile_tokens),
            tower=encoder.audio_tower(self._shape, self._config.integer("num_mel_bins")),
        )

    def self_attention(self, layer: str, index: int) -> TwoAttentions:
        block, attention = f"{layer}.encoder_attn", self.attention(layer, index)
        memory = Memory(
            keys_values=self.projections(block, "kv"),
            rows=self._encoder.max_positions,
            positions=self._shape.tile_tokens,
        )
        own = self.attending(f"{layer}.self_attn", "qkv", attention)
        return TwoAttentions(
            norm=own.norm,
            qkv=own.qkv,
            attention=attention,
            output=own.output,
            cross=self.attending(block, "q", replace(attention, memory=memory)),
        )
