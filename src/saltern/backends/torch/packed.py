"""The CPU's `Kernels`: plain torch, with each matrix packed once for FBGEMM, which torch ships.

Unpacked weights are packed again in every product, which takes most of a decode step.
"""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch

from saltern.backends.torch.kernels import Linear
from saltern.backends.torch.plain import PlainKernels
from saltern.backends.torch.plain_cache import HALF_MAX

_HALF_RANGE = (2.0**-8, HALF_MAX)  # of a matrix's largest weight
_TILE_ROWS, _LEAST_ROWS = 6, 3  # FBGEMM sums a last tile of one or two rows in another order


@dataclass(frozen=True, slots=True)
class _Packed(Linear):
    halves: tuple[object, ...] = ()  # one matrix for each expert, or else just one


class PackedKernels(PlainKernels):
    """Weights, the KV cache and attention's weights are float16. Sums are float32."""

    def __init__(self) -> None:
        super().__init__(kv_dtype=torch.float16)
        self.version += f", packed for {_platform()}"

    def prepare(self, matrix: Linear) -> Linear:
        if matrix.scales is not None:
            return matrix
        least, most = _HALF_RANGE
        if not (can_pack() and least <= max(map(abs, matrix.weight.aminmax())) <= most):
            return Linear(matrix.weight.float(), matrix.bias)
        halves = tuple(
            torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
            for weight in matrix.weight.view(-1, *matrix.weight.shape[-2:])
        )
        return _Packed(matrix.weight.to("meta"), matrix.bias, halves=halves)

    def _product(self, x: torch.Tensor, matrix: Linear, expert: int | None) -> torch.Tensor:
        if not isinstance(matrix, _Packed):
            return super()._product(x, matrix, expert)
        rows = len(x)
        if 0 < rows % _TILE_ROWS < _LEAST_ROWS:
            x = torch.nn.functional.pad(x, (0, 0, 0, _LEAST_ROWS - rows % _TILE_ROWS))
        return torch.ops.quantized.linear_dynamic_fp16(x, matrix.halves[expert or 0])[:rows]


def can_pack() -> bool:
    return "fbgemm" in torch.backends.quantized.supported_engines and hasattr(
        torch.ops.quantized, "linear_prepack_fp16"
    )


def is_exact() -> bool:
    """torch's libraries choose their kernels by the processor, and only these were tested."""
    return _platform() == "AuthenticAMD AVX2" and torch.__version__.startswith("2.13.")


@functools.cache
def _platform() -> str:
    try:
        facts = Path("/proc/cpuinfo").read_text(errors="replace").split()
        vendor = facts[facts.index("vendor_id") + 2]
    except (OSError, ValueError):
        vendor = "unknown"
    return f"{vendor} {torch.backends.cpu.get_cpu_capability()}"
