"""Activations and gatings, on float32 values inside a kernel."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The hardware's own has only 11 good bits, and a soft cap multiplies the error by 50."""
    decay = tl.exp(-2.0 * tl.abs(x))
    size = (1.0 - decay) / (1.0 + decay)
    return tl.where(x < 0, -size, size)


@triton.jit
def clamp(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """NaN stays NaN."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        x = x * sigmoid(x)
    elif KIND == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 * y)
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif KIND == "tanh":
        x = tanh(x)
    else:
        tl.static_assert(KIND == "identity")
    return x


@triton.jit
def gate(
    gates: tl.tensor, ups: tl.tensor, alpha: tl.tensor, limit: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    if KIND == "clamped":
        gates = tl.where(gates > limit, limit, gates)
        ups = clamp(ups, limit)
        gated = gates * sigmoid(alpha * gates) * (ups + 1.0)
    else:
        gated = activate(gates, KIND) * ups
    return gated
