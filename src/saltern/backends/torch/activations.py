"""Activations in plain torch.

torch's own silu, sigmoid and gelu round a tensor's last few elements differently from the rest,
so a row's bits would depend on its place in the batch. Its exp, erf and tanh do not.
"""

import math

import torch

from saltern.backends.ops import Activation, Clamped, Gating


def activate(x: torch.Tensor, activation: Activation) -> torch.Tensor:
    match activation:
        case "identity":
            return x
        case "relu":
            return x.relu()
        case "tanh":
            return x.tanh()
        case "silu":
            return _swish(x, 1.0)
        case "gelu":
            return (x * math.sqrt(0.5)).erf_().add_(1).mul_(x).mul_(0.5)
        case "gelu_tanh":
            inner = (x * x).mul_(0.044715).add_(1).mul_(x).mul_(math.sqrt(2 / math.pi))
            return inner.tanh_().add_(1).mul_(x).mul_(0.5)


def gate(both: torch.Tensor, gating: Gating | Clamped) -> torch.Tensor:
    """Each row holds its gates, then the values that they let through."""
    gates, values = both.chunk(2, dim=-1)
    if isinstance(gating, Clamped):
        values = values.clamp(-gating.limit, gating.limit).add_(1)
        return _swish(gates.clamp(max=gating.limit), gating.alpha).mul_(values)
    return activate(gates, gating).mul_(values)


def soft_cap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return (x * (1 / cap)).tanh_().mul_(cap)


def _swish(x: torch.Tensor, alpha: float) -> torch.Tensor:
    divisor = (x * -alpha).exp_().add_(1)
    return torch.div(x, divisor, out=divisor)
