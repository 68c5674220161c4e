"""Chooses attention's tiles, and whether a row's spans are shared among programs."""

import torch
import triton

from saltern.backends.torch.kernels import Layer
from saltern.backends.torch.step import Step
from saltern.backends.torch.triton.schedule import PROGRAMS
from saltern.backends.torch.triton.spans import SPAN, attend_tiles, fold_spans

MOST_SPAN_BYTES = 128 << 20
"""A step whose spans could need more memory than this does not share them."""

_MOST_SHARERS = 32


def attend(queries: torch.Tensor, layer: Layer, step: Step, capability: int) -> torch.Tensor:
    rows, heads, head_dim = queries.shape
    _, kv_heads, block_size, _ = layer.keys.shape
    tables = layer.paging(step).tables
    slices, group = tables.shape[0], heads // kv_heads
    lanes = max(16, triton.next_power_of_2(head_dim))
    tile_queries, tile_keys, warps, stages = _tile(lanes, queries.dtype, capability)
    tile_queries = max(tile_queries, triton.next_power_of_2(group))
    programs = (rows // (tile_queries // group) + slices) * kv_heads

    spans = triton.cdiv(tables.shape[1] * block_size, SPAN.value)
    if layer.window is not None:
        spans = min(spans, triton.cdiv(layer.window - 1, SPAN.value) + 1)
    sharers = min(triton.cdiv(4 * PROGRAMS, programs), spans, _MOST_SHARERS)
    if sharers == 1 or rows * heads * spans * (head_dim + 2) * 4 > MOST_SPAN_BYTES:
        sharers, spans = 1, 0
    states = queries.new_empty((rows, heads, spans, 2), dtype=torch.float32)
    parts = queries.new_empty((rows, heads, spans, head_dim), dtype=torch.float32)
    out = queries.new_empty((rows, heads * head_dim))
    attend_tiles[(programs, sharers)](
        queries,
        layer.keys,
        layer.values,
        layer.sinks,
        out,
        states,
        parts,
        step.starts,
        step.lengths,
        tables,
        slices,
        tables.stride(0),
        layer.keys.stride(0),
        spans,
        float(layer.scale),
        None if layer.soft_cap is None else float(layer.soft_cap),
        layer.window,
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=head_dim,
        BLOCK=block_size,
        QUERIES=tile_queries,
        KEYS=tile_keys,
        LANES=lanes,
        num_warps=warps,
        num_stages=stages,
        enable_fp_fusion=False,
    )
    if spans:
        fold_spans[(rows, heads)](
            states,
            parts,
            layer.sinks,
            out,
            step.positions,
            step.starts,
            slices,
            spans,
            layer.window,
            DIM=head_dim,
            LANES=lanes,
            num_warps=1,
            enable_fp_fusion=False,
        )
    return out


def _tile(lanes: int, dtype: torch.dtype, capability: int) -> tuple[int, int, int, int]:
    """Queries, keys, warps and stages. These are arithmetic, so the step has no say in them.

    A key's address comes from the block table, so five stages fetch two tiles of keys ahead.
    """
    if dtype == torch.float32:
        return 16, 32 if lanes <= 64 else 16, 4, 3
    if lanes > 128:
        return 32, 32, 8, 5
    # Only Hopper reads the queries from shared memory. Elsewhere they need more warps' registers.
    return 64, 64, 4 if lanes <= 64 or capability == 90 else 8, 5
