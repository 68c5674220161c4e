"""Routes rows to experts and sums the results, without the host learning who chose what."""

import torch
import triton
import triton.language as tl

from saltern.backends.torch.kernels import Bank
from saltern.backends.torch.triton.schedule import Groups, product


def experts(x: torch.Tensor, logits: torch.Tensor, bank: Bank, add: torch.Tensor) -> torch.Tensor:
    rows, count = logits.shape
    groups = Groups(
        x.new_zeros(count, dtype=torch.int32),
        x.new_empty((count, rows), dtype=torch.int32),
        bank.chosen,
    )
    shares = logits.new_empty((rows, bank.chosen))
    route[(rows,)](
        logits,
        groups.counts,
        groups.members,
        shares,
        EXPERTS=count,
        CHOSEN=bank.chosen,
        RENORMALIZE=bank.renormalize,
        LANES=triton.next_power_of_2(count),
        num_warps=1,
        enable_fp_fusion=False,
    )
    inner = product(x, bank.gate_up, x.dtype, gating=bank.gating, groups=groups)
    results = product(inner, bank.down, torch.float32, groups=groups)
    out = torch.empty_like(add, dtype=torch.float32)
    width = out.shape[1]
    mix[(rows, triton.cdiv(width, 512))](
        results, shares, add, out, width, CHOSEN=bank.chosen, LANES=512, enable_fp_fusion=False
    )
    return out


@triton.jit
def route(
    logits: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    scores = tl.load(logits + row * EXPERTS + lanes, lanes < EXPERTS, -float("inf"))
    # A padding row may hold NaN, and must still name distinct experts that exist.
    ordered = tl.where(scores == scores, scores, -float("inf"))
    ranks = tl.full((LANES,), CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        free = ranks == CHOSEN
        best = tl.max(tl.where(free, ordered, -float("inf")), 0)
        winner = tl.min(tl.where(free & (ordered == best), lanes, LANES), 0)
        ranks = tl.where(lanes == winner, rank, ranks)
    chosen = ranks < CHOSEN
    odds = tl.exp(scores - tl.max(ordered, 0))
    if RENORMALIZE:
        odds = tl.where(chosen, odds, 0.0)
    choices = row * CHOSEN + ranks
    tl.store(shares + choices, odds / tl.sum(odds, 0), chosen)
    # Rows arrive in any order. That decides their places in a tile, which changes no bits.
    places = tl.atomic_add(counts + lanes, 1, chosen, sem="relaxed")
    tl.store(members + lanes * tl.num_programs(0) + places, choices, chosen)


@triton.jit
def mix(
    results: tl.tensor,
    shares: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    CHOSEN: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * LANES + tl.arange(0, LANES)
    live = columns < width
    sums = tl.zeros((LANES,), tl.float32)
    for rank in tl.static_range(CHOSEN):
        choice = row * CHOSEN + rank
        sums += tl.load(shares + choice) * tl.load(results + choice * width + columns, live)
    at = row * width + columns
    tl.store(out + at, sums + tl.load(add + at, live).to(tl.float32), live)
