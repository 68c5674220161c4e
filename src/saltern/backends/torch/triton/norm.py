"""RMS norm, fused with the residual add or with the rounding for the next product."""

import torch
import triton
import triton.language as tl

from saltern.backends.torch.kernels import Scale


def rms_norm(
    x: torch.Tensor, norm: Scale, add: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    rows, width = x.shape
    out = torch.empty_like(x, dtype=dtype)
    lanes = triton.next_power_of_2(width)
    norm_rows[(rows,)](
        x,
        norm.weight,
        add,
        out,
        norm.epsilon,
        WIDTH=width,
        LANES=lanes,
        num_warps=min(max(lanes // 512, 1), 16),
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def norm_rows(
    x: tl.tensor,
    weight: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    lanes = tl.arange(0, LANES)
    live = lanes < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + lanes
    row = tl.load(x + at, live, 0.0).to(tl.float32)
    weights = tl.load(weight + lanes, live)
    row = row * tl.rsqrt(tl.sum(row * row, 0) / WIDTH + epsilon) * weights
    if add is not None:
        row += tl.load(add + at, live).to(tl.float32)
    tl.store(out + at, row, live)
