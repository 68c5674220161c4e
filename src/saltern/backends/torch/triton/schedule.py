"""Chooses a product's tiles and launches it."""

from dataclasses import dataclass

import torch
import triton

from saltern.backends.ops import Activation, Clamped, Gating
from saltern.backends.torch.kernels import Linear
from saltern.backends.torch.triton.product import add_segments, multiply

PROGRAMS = 128
"""About enough to fill an A100 or an H100. It is not read from the GPU, since bits depend on it."""

LARGE_TILES = 96
"""The largest tile is used if a product has this many."""

_MOST_SEGMENTS = 8
_SEGMENT_MULTIPLE = 128  # of every tile's depth
_FEW_ROWS = 64  # up to here, segments run apart


@dataclass(frozen=True, slots=True)
class Groups:
    """The rows that chose each expert."""

    counts: torch.Tensor  # [experts]
    members: torch.Tensor  # [experts, rows]: `row * chosen + rank`, in any order
    chosen: int


@dataclass(frozen=True, slots=True)
class _Tile:
    outputs: int
    rows: int
    depth: int
    warps: int
    stages: int


def product(
    x: torch.Tensor,
    matrix: Linear,
    dtype: torch.dtype,
    *,
    add: torch.Tensor | None = None,
    activation: Activation = "identity",
    gating: Gating | Clamped | None = None,
    groups: Groups | None = None,
) -> torch.Tensor:
    """With `groups`, the result has a row for each choice, and `x` one for each row or choice."""
    gated, inputs = gating is not None, x.shape[1]
    outputs = matrix.weight.shape[-2] // (2 if gated else 1)
    experts, rows = groups.members.shape if groups else (1, x.shape[0])
    results = rows * groups.chosen if groups else rows
    segment = inputs if gated or groups else _segment(outputs, inputs)
    segments = triton.cdiv(inputs, segment)
    apart = segments > 1 and rows <= _FEW_ROWS
    tile = _tile(triton.cdiv(results, experts), outputs * experts, x, matrix, gated=gated)
    # Each expert that is used may end in a tile with only one row.
    used = min(experts, results)
    row_tiles = used + (results - used) // tile.rows
    clamp = gating if isinstance(gating, Clamped) else None
    out = x.new_empty((results, outputs), dtype=dtype)
    parts = x.new_empty((segments, rows, outputs), dtype=torch.float32) if apart else out
    multiply[(row_tiles * triton.cdiv(outputs, tile.outputs), segments if apart else 1)](
        x,
        matrix.weight,
        matrix.scales,
        None if apart else matrix.bias,
        None if apart else add,
        parts,
        groups.counts if groups else None,
        groups.members if groups else None,
        rows,
        row_tiles,
        outputs,
        inputs,
        matrix.weight.shape[-1],
        segment,
        float(clamp.alpha) if clamp else 0.0,
        float(clamp.limit) if clamp else 0.0,
        ACTIVATION="identity" if apart else "clamped" if clamp else gating or activation,
        GATED=gated,
        SEGMENTS="apart" if apart else "together" if segments > 1 else "one",
        EXPERTS=experts,
        EXPERT_LANES=triton.next_power_of_2(experts),
        SHARED=results // x.shape[0],
        RAGGED=inputs % tile.depth != 0,
        OUTPUTS=tile.outputs,
        ROWS=tile.rows,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=False,
    )
    if apart:
        add_segments[(rows, triton.cdiv(outputs, 512))](
            parts,
            matrix.bias,
            add,
            out,
            rows,
            outputs,
            segments,
            ACTIVATION=activation,
            MOST=_MOST_SEGMENTS,
            LANES=512,
            enable_fp_fusion=False,
        )
    return out


def _segment(outputs: int, inputs: int) -> int:
    """The inputs in one chain. This is arithmetic, so only the matrix's shape may decide it."""
    count = max(1, min(PROGRAMS // triton.cdiv(outputs, 64), inputs // 512, _MOST_SEGMENTS))
    return -(-inputs // (count * _SEGMENT_MULTIPLE)) * _SEGMENT_MULTIPLE


def _tile(rows: int, outputs: int, x: torch.Tensor, matrix: Linear, *, gated: bool) -> _Tile:
    """Before Hopper, each fits the 99 KiB of shared memory that the smaller GPUs have."""
    if torch.float32 in (x.dtype, matrix.weight.dtype):  # no matrix unit takes all its bits
        return _Tile(64, 16, 32, 4, 3) if rows <= _FEW_ROWS else _Tile(64, 64, 16, 4, 3)
    if rows <= 16:  # bound by memory: keep 32 KiB or more of weights in flight
        return _Tile(64, 16, 128, 4, 3 if gated else 5)
    few = rows <= _FEW_ROWS or triton.cdiv(rows, 128) * triton.cdiv(outputs, 128) < LARGE_TILES
    if few or (gated and matrix.scales is not None):  # unpacking two large tiles would spill
        return _Tile(64, 64, 64, 4, 4 if gated else 6)
    return _Tile(128, 128, 64, 8, 3 if gated else 4)
