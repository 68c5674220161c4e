"""GGUF's block-quantized types, taken apart into their integers and scales without any rounding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]
Halves = npt.NDArray[np.float16]
_FOUR = np.uint8(4)  # a shift whose result type checkers know to be bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Blocks:
    """Rows of `scale * sub_scale * (quant - zero) + offset * sub_offset`.

    Every array has one row per row of weights. An entry of a narrower one covers a run of quants.
    """

    quants: Bytes
    zero: int = 0
    scales: Halves
    sub_scales: npt.NDArray[np.int8] | None = None
    offsets: Halves | None = None
    sub_offsets: npt.NDArray[np.int8] | None = None

    def values(self) -> npt.NDArray[np.float32]:
        def spread(*factors: npt.NDArray[np.generic] | None) -> npt.NDArray[np.float32]:
            product = np.ones(self.quants.shape, np.float32)
            for factor in factors:
                if factor is not None:
                    product *= factor.astype(np.float32).repeat(width // factor.shape[1], axis=1)
            return product

        width = self.quants.shape[1]
        values = spread(self.scales, self.sub_scales)
        values *= self.quants.astype(np.float32) - self.zero
        if self.offsets is not None:
            values += spread(self.offsets, self.sub_offsets)
        return values


@dataclass(frozen=True, slots=True)
class BlockType:
    weights: int  # per block
    size_bytes: int
    split: Callable[[Bytes], Blocks]  # takes [row][block][byte]


def _half(raw: Bytes, at: int) -> Halves:
    return np.ascontiguousarray(raw[..., at : at + 2]).view("<f2")[..., 0]


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Unpack runs of bytes: the lowest field of each byte of a run, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = packed.reshape(len(packed), -1, 1, run) >> shifts & np.uint8(2**bits - 1)
    return np.asarray(fields.reshape(len(packed), -1), np.uint8)


def _five_bits(raw: Bytes) -> Bytes:
    return _fields(raw[..., -16:], 4, 16) | _fields(raw[..., -20:-16], 1, 1) << _FOUR


def _with_sub_blocks(raw: Bytes, quants: Bytes) -> Blocks:
    """Twelve bytes hold eight 6-bit scales and eight 6-bit offsets, which are subtracted."""
    scales, offsets, rest = raw[..., 4:8], raw[..., 8:12], raw[..., 12:16]

    def join(first: Bytes, low_bits: Bytes) -> npt.NDArray[np.int8]:
        halves = (first & 63, low_bits | first >> 6 << 4)
        return np.concatenate(halves, axis=-1).reshape(len(raw), -1).astype(np.int8)

    return Blocks(
        quants=quants,
        scales=_half(raw, 0),
        sub_scales=join(scales, rest & np.uint8(15)),
        offsets=-_half(raw, 2),
        sub_offsets=join(offsets, rest >> _FOUR),
    )


def _q8_0(raw: Bytes) -> Blocks:
    return Blocks(
        quants=raw[..., 2:].reshape(len(raw), -1) ^ np.uint8(128), zero=128, scales=_half(raw, 0)
    )


def _q4_0(raw: Bytes) -> Blocks:
    return Blocks(quants=_fields(raw[..., 2:], 4, 16), zero=8, scales=_half(raw, 0))


def _q4_1(raw: Bytes) -> Blocks:
    return Blocks(quants=_fields(raw[..., 4:], 4, 16), scales=_half(raw, 0), offsets=_half(raw, 2))


def _q5_0(raw: Bytes) -> Blocks:
    return Blocks(quants=_five_bits(raw), zero=16, scales=_half(raw, 0))


def _q5_1(raw: Bytes) -> Blocks:
    return Blocks(quants=_five_bits(raw), scales=_half(raw, 0), offsets=_half(raw, 2))


def _q4_k(raw: Bytes) -> Blocks:
    return _with_sub_blocks(raw, _fields(raw[..., 16:], 4, 32))


def _q5_k(raw: Bytes) -> Blocks:
    return _with_sub_blocks(
        raw, _fields(raw[..., 48:], 4, 32) | _fields(raw[..., 16:48], 1, 32) << _FOUR
    )


def _q6_k(raw: Bytes) -> Blocks:
    return Blocks(
        quants=_fields(raw[..., :128], 4, 64) | _fields(raw[..., 128:192], 2, 32) << _FOUR,
        zero=32,
        scales=_half(raw, 208),
        sub_scales=raw[..., 192:208].reshape(len(raw), -1).astype(np.int8),
    )


BLOCK_TYPES: Mapping[str, BlockType] = {
    "Q8_0": BlockType(32, 34, _q8_0),
    "Q4_0": BlockType(32, 18, _q4_0),
    "Q4_1": BlockType(32, 20, _q4_1),
    "Q5_0": BlockType(32, 22, _q5_0),
    "Q5_1": BlockType(32, 24, _q5_1),
    "Q4_K": BlockType(256, 144, _q4_k),
    "Q5_K": BlockType(256, 176, _q5_k),
    "Q6_K": BlockType(256, 210, _q6_k),
}
