"""`Kernels` in plain torch, computed in float32: the reference, and the base of the CPU's."""

import torch

from saltern.backends.ops import Activation, Clamped, Gating
from saltern.backends.torch.activations import activate, gate
from saltern.backends.torch.kernels import Bank, Layer, Linear, Scale
from saltern.backends.torch.plain_attention import ROW_MULTIPLE, PagedAttention, products
from saltern.backends.torch.step import NO_SLOT, Step
from saltern.formats.mxfp4 import CODE_VALUES

ARITHMETIC_VERSION = 1

_CODES = torch.tensor(CODE_VALUES, dtype=torch.float32)
_CODE_PAIRS = torch.stack((_CODES.repeat(16), _CODES.repeat_interleave(16)), dim=1)  # by byte
_FACTORS = torch.tensor([2.0 ** (byte - 127) for byte in range(255)], dtype=torch.float32)


class PlainKernels:
    """These wait for the device, so no graph can capture them."""

    def __init__(self, kv_dtype: torch.dtype = torch.float32) -> None:
        self.version = f"plain {ARITHMETIC_VERSION}"
        self.dtype, self.kv_dtype = torch.float32, kv_dtype
        self._attention = PagedAttention()

    def prepare(self, matrix: Linear) -> Linear:
        return matrix

    def rms_norm(
        self, x: torch.Tensor, norm: Scale, add: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = x.float()
        factor = (x * x).mean(-1, keepdim=True).add_(norm.epsilon).rsqrt_()
        out = (x * factor).mul_(norm.weight)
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
        _, kv_heads, block_size, head_dim = layer.keys.shape
        sizes = (layer.heads, kv_heads)
        turning, values = qkv.view(len(qkv), -1, head_dim).split((sum(sizes), kv_heads), dim=1)
        if layer.query_norm or layer.key_norm:
            parts = zip(turning.split(sizes, 1), (layer.query_norm, layer.key_norm), strict=True)
            turning = torch.cat([self.rms_norm(x, norm) if norm else x for x, norm in parts], 1)
        if angles is not None:
            turning = _rotate(turning, angles)
        queries, keys = turning.split(sizes, dim=1)
        slots = layer.paging(step).slots
        if int(slots[-1]) == NO_SLOT:
            real = slots != NO_SLOT
            slots, keys, values = slots[real], keys[real], values[real]
        blocks, offsets = slots // block_size, slots % block_size
        for cache, rows in ((layer.keys, keys), (layer.values, values)):
            if cache.dtype == torch.float16:
                rows = rows.clamp(-65504, 65504)
            cache[blocks, :, offsets] = rows.to(cache.dtype)
        return queries.contiguous()

    def attend(self, queries: torch.Tensor, layer: Layer, step: Step) -> torch.Tensor:
        return self._attention(queries.float(), layer, step)

    def _affine(self, x: torch.Tensor, matrix: Linear, expert: int | None = None) -> torch.Tensor:
        out = self._product(x.float(), matrix, expert)
        if matrix.bias is None:
            return out
        return out.add_(matrix.bias if expert is None else matrix.bias[expert])

    def _product(self, x: torch.Tensor, matrix: Linear, expert: int | None) -> torch.Tensor:
        padded = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % ROW_MULTIPLE))
        return products(padded[None], _unpacked(matrix, expert).T[None])[0, : len(x)]


def _unpacked(matrix: Linear, expert: int | None) -> torch.Tensor:
    """One matrix's values in float32."""
    weight = matrix.weight if expert is None else matrix.weight[expert]
    if matrix.scales is None:
        return weight.float()
    factors = _FACTORS.to(weight.device)[matrix.scales[expert].int()]
    values = torch.nn.functional.embedding(weight.int(), _CODE_PAIRS.to(weight.device))
    return values.view(*factors.shape, -1).mul_(factors[..., None]).flatten(1)


def _rotate(heads: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    pairs = angles.shape[2]
    cosines, sines = angles.split(1, dim=1)
    first, second, rest = heads.split((pairs, pairs, heads.shape[2] - 2 * pairs), dim=2)
    turned = (first * cosines).sub_(second * sines), (second * cosines).add_(first * sines)
    return torch.cat((*turned, rest), dim=2)
