"""What each recorded call does in a step. The heavy work goes to the `Kernels`."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import torch

from saltern.backends.ops import Activation, Clamped, Gating, Pooling
from saltern.backends.torch import activations
from saltern.backends.torch.kernels import Bank, Kernels, Layer, Linear, Scale
from saltern.backends.torch.step import Step


@dataclass(frozen=True)
class Run:
    kernels: Kernels
    step: Step

    @cached_property
    def counts(self) -> list[int]:
        """Each slice's rows. This waits for the device, so only encoders ask."""
        return [stop - start for start, stop in itertools.pairwise(self.step.starts.tolist())]


def embed(run: Run, table: Linear, scale: float) -> torch.Tensor:
    rows = table.weight.index_select(0, run.step.tokens).float()
    return rows if scale == 1 else rows.mul_(scale)


def add_positions(run: Run, x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, run.step.positions).add_(x)


def add_types(run: Run, x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, run.step.types).add_(x)


def rms_norm(run: Run, x: torch.Tensor, norm: Scale, add: torch.Tensor | None) -> torch.Tensor:
    return run.kernels.rms_norm(x, norm, add)


def layer_norm(
    run: Run, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, epsilon: float
) -> torch.Tensor:
    return torch.nn.functional.layer_norm(x.float(), weight.shape, weight, bias, epsilon)


def linear(
    run: Run, x: torch.Tensor, matrix: Linear, add: torch.Tensor | None, activation: Activation
) -> torch.Tensor:
    return run.kernels.linear(x, matrix, add, activation)


def gated(run: Run, x: torch.Tensor, gate_up: Linear, gating: Gating | Clamped) -> torch.Tensor:
    return run.kernels.gated(x, gate_up, gating)


def experts(
    run: Run, x: torch.Tensor, logits: torch.Tensor, bank: Bank, add: torch.Tensor
) -> torch.Tensor:
    return run.kernels.experts(x, logits, bank, add)


def soft_cap(run: Run, x: torch.Tensor, cap: float) -> torch.Tensor:
    return activations.soft_cap(x.float(), cap)


def angles(run: Run, frequencies: torch.Tensor, scale: float) -> torch.Tensor:
    turns = run.step.positions.float()[:, None] * frequencies
    both = torch.stack((turns.cos(), turns.sin()), dim=1)
    return both if scale == 1 else both.mul_(scale)


def attention(
    run: Run, qkv: torch.Tensor, angles: torch.Tensor | None, layer: Layer
) -> torch.Tensor:
    return run.kernels.attend(run.kernels.store(qkv, angles, layer, run.step), layer, run.step)


def full_attention(run: Run, qkv: torch.Tensor, heads: int, scale: float) -> torch.Tensor:
    """One call for each input, so that none depends on the others."""
    outs = []
    for rows in qkv.split(run.counts):
        parts = rows.view(1, len(rows), 3, heads, -1).permute(2, 0, 3, 1, 4)
        mixed = torch.nn.functional.scaled_dot_product_attention(*parts, scale=scale)
        outs.append(mixed[0].transpose(0, 1).flatten(1))
    return torch.cat(outs)


def wanted(run: Run, x: torch.Tensor) -> torch.Tensor:
    return x.index_select(0, run.step.wanted)


def pool(run: Run, x: torch.Tensor, modes: tuple[Pooling, ...]) -> torch.Tensor:
    inputs = x.float().split(run.counts)
    return torch.stack([torch.cat([_pooled(rows, mode) for mode in modes]) for rows in inputs])


def _pooled(rows: torch.Tensor, mode: Pooling) -> torch.Tensor:
    count = len(rows)
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.amax(0)
        case "mean":
            return _total(rows) / count
        case "mean_sqrt_len_tokens":
            return _total(rows) / math.sqrt(count)
        case "weightedmean":
            weights = torch.arange(1, count + 1, device=rows.device)
            return _total(rows * weights[:, None]) / (count * (count + 1) / 2)


def _total(rows: torch.Tensor) -> torch.Tensor:
    """In the order of the rows, whatever the number of threads."""
    return rows.cumsum(0)[-1]
