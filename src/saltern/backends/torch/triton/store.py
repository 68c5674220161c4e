"""One pass over [q | k | v]: the heads' norms, RoPE, and the write to the KV cache."""

import torch
import triton
import triton.language as tl

from saltern.backends.torch.kernels import Layer
from saltern.backends.torch.step import Step
from saltern.backends.torch.triton.elementary import clamp


def store(
    qkv: torch.Tensor, angles: torch.Tensor | None, layer: Layer, step: Step, dtype: torch.dtype
) -> torch.Tensor:
    _, kv_heads, block_size, head_dim = layer.keys.shape
    rows, group = qkv.shape[0], layer.heads // kv_heads
    queries = qkv.new_empty((rows, layer.heads, head_dim), dtype=dtype)
    query_norm, key_norm = layer.query_norm, layer.key_norm
    group_lanes, lanes = triton.next_power_of_2(group), triton.next_power_of_2(head_dim)
    store_rows[(rows, kv_heads)](
        qkv,
        angles,
        layer.paging(step).slots,
        queries,
        layer.keys,
        layer.values,
        layer.keys.stride(0),
        query_norm.weight if query_norm else None,
        query_norm.epsilon if query_norm else 0.0,
        key_norm.weight if key_norm else None,
        key_norm.epsilon if key_norm else 0.0,
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=head_dim,
        PAIRS=0 if angles is None else angles.shape[2],
        BLOCK=block_size,
        GROUP_LANES=group_lanes,
        LANES=lanes,
        num_warps=min(max(group_lanes * lanes // 256, 1), 8),
        enable_fp_fusion=False,
    )
    return queries


@triton.jit
def store_rows(
    qkv: tl.tensor,
    angles: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_stride: tl.tensor,
    query_norm: tl.tensor,
    query_epsilon: tl.tensor,
    key_norm: tl.tensor,
    key_epsilon: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP_LANES: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A program takes one row's key head, its value head, and the query heads that share them."""
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(slots + row)
    dims = tl.arange(0, LANES)[None, :]
    members = tl.arange(0, GROUP_LANES)[:, None]
    in_head = dims < DIM
    in_group = in_head & (members < GROUP)
    qkv += row * ((GROUP + 2) * KV_HEADS * DIM)
    query_at = (kv_head * GROUP + members) * DIM
    key_at = (GROUP * KV_HEADS + kv_head) * DIM
    query = _heads(qkv + query_at, dims, in_group, query_norm, query_epsilon, angles, DIM, PAIRS)
    key = _heads(qkv + key_at, dims, in_head, key_norm, key_epsilon, angles, DIM, PAIRS)
    value = tl.load(qkv + key_at + KV_HEADS * DIM + dims, in_head)
    tl.store(queries + row * (GROUP * KV_HEADS * DIM) + query_at + dims, query, in_group)
    at = (slot // BLOCK).to(tl.int64) * block_stride + (kv_head * BLOCK + slot % BLOCK) * DIM
    if keys.dtype.element_ty == tl.float16:
        key, value = clamp(key, 65504.0), clamp(value, 65504.0)
    tl.store(keys + at + dims, key, in_head & (slot >= 0))
    tl.store(values + at + dims, value, in_head & (slot >= 0))


@triton.jit
def _heads(
    heads: tl.tensor,
    dims: tl.tensor,
    live: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    angles: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """Load [heads, dims], normed and rotated."""
    x = tl.load(heads + dims, live, 0.0)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / DIM + epsilon)[:, None]
        x = x * factor * tl.load(norm + dims, dims < DIM, 0.0)
    if angles is not None:
        turns, leads = dims < 2 * PAIRS, dims < PAIRS
        pair = dims % PAIRS
        partner = (dims + PAIRS) % (2 * PAIRS)
        other = tl.load(heads + partner, live & turns, 0.0)
        if norm is not None:
            other = other * factor * tl.load(norm + partner, turns, 0.0)
        own = angles + tl.program_id(0).to(tl.int64) * (2 * PAIRS) + pair
        cosine, sine = tl.load(own, turns, 1.0), tl.load(own + PAIRS, turns, 0.0)
        x = x * cosine + other * tl.where(leads, -sine, sine)
    return x
