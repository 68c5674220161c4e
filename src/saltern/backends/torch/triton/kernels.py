"""`Kernels` for NVIDIA GPUs."""

import functools

import torch
import triton

from saltern.backends.ops import Activation, Clamped, Gating
from saltern.backends.torch.kernels import Bank, Layer, Linear, Scale
from saltern.backends.torch.step import Step
from saltern.backends.torch.triton.attention import attend
from saltern.backends.torch.triton.experts import experts
from saltern.backends.torch.triton.norm import rms_norm
from saltern.backends.torch.triton.schedule import product
from saltern.backends.torch.triton.store import store

_VERSION = 1


class TritonKernels:
    """A kernel compiles when first launched, in a few variants for different row counts.

    Steps with 16, 32, 64 and so on rows, and one with the most rows, reach every variant.
    """

    def __init__(self, dtype: torch.dtype, capability: int | None = None) -> None:
        """`capability` is 90 for sm_90, and by default that of the tensors' GPU."""
        self._dtype, self._capability = dtype, capability

    @property
    def version(self) -> str:
        return f"triton {triton.__version__} kernels {_VERSION}"

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def kv_dtype(self) -> torch.dtype:
        return self._dtype

    def prepare(self, matrix: Linear) -> Linear:
        return matrix

    def rms_norm(
        self, x: torch.Tensor, norm: Scale, add: torch.Tensor | None = None
    ) -> torch.Tensor:
        return rms_norm(x, norm, add, self._dtype if add is None else torch.float32)

    def linear(
        self,
        x: torch.Tensor,
        matrix: Linear,
        add: torch.Tensor | None = None,
        activation: Activation = "identity",
    ) -> torch.Tensor:
        if matrix.weight.dtype != torch.float32:  # the kernel widens its input by itself
            x = x.to(matrix.weight.dtype)
        return product(x, matrix, torch.float32, add=add, activation=activation)

    def gated(self, x: torch.Tensor, gate_up: Linear, gating: Gating | Clamped) -> torch.Tensor:
        return product(x.to(gate_up.weight.dtype), gate_up, self._dtype, gating=gating)

    def experts(
        self, x: torch.Tensor, logits: torch.Tensor, bank: Bank, add: torch.Tensor
    ) -> torch.Tensor:
        return experts(x.to(self._dtype), logits, bank, add)

    def store(
        self, qkv: torch.Tensor, angles: torch.Tensor | None, layer: Layer, step: Step
    ) -> torch.Tensor:
        return store(qkv, angles, layer, step, self._dtype)

    def attend(self, queries: torch.Tensor, layer: Layer, step: Step) -> torch.Tensor:
        return attend(queries, layer, step, self._capability or _capability(queries.device))


@functools.cache
def _capability(device: torch.device) -> int:
    """The interpreter, which runs on the CPU, takes an A100's tiles."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (8, 0)
    return 10 * int(major) + int(minor)
