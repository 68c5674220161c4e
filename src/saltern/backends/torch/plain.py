"""`Kernels` in plain torch, computed in float32: the reference, and the base of the CPU's."""

import torch

from saltern.backends.ops import Activation, Clamped, Gating
from saltern.backends.torch.activations import activate, gate
from saltern.backends.torch.kernels import Bank, Layer, Linear, Scale
from saltern.backends.torch.plain_attention import ROW_MULTIPLE, PagedAttention
from saltern.backends.torch.plain_cache import CacheWriter
from saltern.backends.torch.step import Step
from saltern.formats.mxfp4 import CODE_VALUES

ARITHMETIC_VERSION = 2

_CODES = torch.tensor(CODE_VALUES, dtype=torch.float32)
_CODE_PAIRS = torch.stack((_CODES.repeat(16), _CODES.repeat_interleave(16)), dim=1)  # by byte
_FACTORS = torch.tensor([2.0 ** (byte - 127) for byte in range(255)], dtype=torch.float32)


class PlainKernels:
    """These wait for the device, so no graph can capture them."""

    def __init__(self, kv_dtype: torch.dtype = torch.float32) -> None:
        self.version = f"plain {ARITHMETIC_VERSION}"
        self.dtype, self.kv_dtype = torch.float32, kv_dtype
        self._write, self._attention = CacheWriter(), PagedAttention()

    def prepare(self, matrix: Linear) -> Linear:
        return matrix

    def rms_norm(
        self, x: torch.Tensor, norm: Scale, add: torch.Tensor | None = None
    ) -> torch.Tensor:
        out = torch.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.epsilon)
        return out if add is None else out.add_(add)

    def linear(
        self,
        x: torch.Tensor,
        matrix: Linear,
        add: torch.Tensor | None = None,
        activation: Activation = "identity",
    ) -> torch.Tensor:
        out = activate(self._affine(x, matrix), activation)
        return out if add is None else out.add_(add)

    def gated(self, x: torch.Tensor, gate_up: Linear, gating: Gating | Clamped) -> torch.Tensor:
        return gate(self._affine(x, gate_up), gating)

    def experts(
        self, x: torch.Tensor, logits: torch.Tensor, bank: Bank, add: torch.Tensor
    ) -> torch.Tensor:
        chosen = logits.argsort(dim=-1, descending=True, stable=True)[:, : bank.chosen]
        if bank.renormalize:
            shares = logits.gather(1, chosen).softmax(-1)
        else:
            shares = logits.softmax(-1).gather(1, chosen)
        order = chosen.flatten().argsort(stable=True)
        experts, counts = chosen.unique(return_counts=True)
        sizes, out = counts.tolist(), torch.zeros_like(add, dtype=torch.float32)
        for expert, rows, share in zip(
            experts.tolist(),
            (order // bank.chosen).split(sizes),
            shares.reshape(-1, 1)[order].split(sizes),
            strict=True,
        ):
            inner = gate(self._affine(x[rows], bank.gate_up, expert), bank.gating)
            out.index_add_(0, rows, self._affine(inner, bank.down, expert).mul_(share))
        return out.add_(add)

    def store(
        self, qkv: torch.Tensor, angles: torch.Tensor | None, layer: Layer, step: Step
    ) -> torch.Tensor:
        _, kv_heads, _, head_dim = layer.keys.shape
        heads = qkv.view(len(qkv), -1, head_dim).clone()
        turning = layer.heads + kv_heads
        for norm, start, stop in (
            (layer.query_norm, 0, layer.heads),
            (layer.key_norm, layer.heads, turning),
        ):
            if norm is not None:
                heads[:, start:stop] = self.rms_norm(heads[:, start:stop], norm)
        if angles is not None:
            _rotate(heads[:, :turning, : 2 * angles.shape[2]], angles)
        self._write(heads[:, layer.heads :], layer, step)
        return heads[:, : layer.heads].contiguous()

    def attend(self, queries: torch.Tensor, layer: Layer, step: Step) -> torch.Tensor:
        return self._attention(queries.float(), layer, step)

    def _affine(self, x: torch.Tensor, matrix: Linear, expert: int | None = None) -> torch.Tensor:
        out = self._product(x.float(), matrix, expert)
        if matrix.bias is None:
            return out
        return out.add_(matrix.bias if expert is None else matrix.bias[expert])

    def _product(self, x: torch.Tensor, matrix: Linear, expert: int | None) -> torch.Tensor:
        padded = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % ROW_MULTIPLE))
        return (padded @ _unpacked(matrix, expert).T)[: len(x)]


def _unpacked(matrix: Linear, expert: int | None) -> torch.Tensor:
    """One matrix's values in float32."""
    weight = matrix.weight if expert is None else matrix.weight[expert]
    if matrix.scales is None:
        return weight.float()
    factors = _FACTORS.to(weight.device)[matrix.scales[expert].int()]
    values = torch.nn.functional.embedding(weight.int(), _CODE_PAIRS.to(weight.device))
    return values.view(*factors.shape, -1).mul_(factors[..., None]).flatten(1)


def _rotate(heads: torch.Tensor, angles: torch.Tensor) -> None:
    halves = heads.unflatten(2, (2, -1))
    cosines, sines = angles[:, None].chunk(2, dim=2)
    crossed = (halves * sines).unbind(2)
    first, second = halves.mul_(cosines).unbind(2)
    first.sub_(crossed[1])
    second.add_(crossed[0])
