"""Norms, products and experts: equal to the plain kernels, and the same bits in any batch."""

import pytest
import torch

from saltern.backends.ops import Clamped
from saltern.backends.torch.kernels import Bank, Linear, Scale
from saltern.backends.torch.triton import schedule
from saltern.backends.torch.triton.kernels import TritonKernels
from tests.triton_kernels.comparing import BF16, F16, F32, PLAIN, assert_close, assert_same_bits

CLAMPED = Clamped(alpha=1.702, limit=1.0)


def matrix(device, dtype, *shape, bias=True):
    biases = torch.randn(shape[:-1], device=device) if bias else None
    if dtype != "mxfp4":
        return Linear((torch.randn(shape, device=device) * shape[-1] ** -0.5).to(dtype), biases)
    *lines, inputs = shape
    codes = torch.randint(256, (*lines, inputs // 2), dtype=torch.uint8, device=device)
    scales = torch.randint(119, 124, (*lines, inputs // 32), dtype=torch.uint8, device=device)
    return Linear(codes, biases, scales)


def bank(device, dtype, experts, hidden, inner, chosen, renormalize=True, gating="silu"):
    return Bank(
        gate_up=matrix(device, dtype, experts, 2 * inner, hidden, bias=gating == CLAMPED),
        down=matrix(device, dtype, experts, hidden, inner, bias=gating == CLAMPED),
        chosen=chosen,
        renormalize=renormalize,
        gating=gating,
    )


@pytest.fixture
def large_tiles(device, monkeypatch):
    """Matrices that the interpreter can afford are too small for the largest tile otherwise."""
    monkeypatch.setattr(schedule, "LARGE_TILES", 2)


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 576), (F16, 4096), (F32, 7)])
def test_norm(device, dtype, width):
    x, add = torch.randn(2, 3, width, device=device).clone().unbind()
    norm, kernels = Scale(torch.randn(width, device=device), 0.1), TritonKernels(dtype)

    normed, added = kernels.rms_norm(x, norm), kernels.rms_norm(x, norm, add.clone())

    assert (normed.dtype, added.dtype) == (dtype, F32)
    assert_close(normed, PLAIN.rms_norm(x, norm))
    assert_close(added, PLAIN.rms_norm(x, norm, add))
    assert_same_bits(kernels.rms_norm(x[2:].clone(), norm), normed[2:])


@pytest.mark.parametrize(
    ("dtype", "outputs", "inputs", "activation"),
    [
        (BF16, 130, 256, "identity"),
        (BF16, 70, 1608, "gelu_tanh"),  # three segments, of which the last is ragged
        (F16, 64, 1024, "silu"),
        (F16, 1, 40, "relu"),
        (F32, 20, 1030, "tanh"),
        (F32, 65, 17, "gelu"),
    ],
)
def test_linear_gives_a_row_the_same_bits_in_any_batch(
    device, large_tiles, dtype, outputs, inputs, activation
):
    kernels, weights = TritonKernels(dtype), matrix(device, dtype, outputs, inputs)
    x, add = torch.randn(131, inputs, device=device), torch.randn(131, outputs, device=device)

    together = kernels.linear(x, weights, add, activation)

    assert_close(together.T, PLAIN.linear(x.to(dtype), weights, add, activation).T)
    for rows in (1, 17, 65):
        fewer = kernels.linear(x[-rows:].clone(), weights, add[-rows:].clone(), activation)
        assert_same_bits(fewer, together[-rows:])


def test_every_band_of_rows_is_computed(device):
    x, weights = torch.randn(650, 32, device=device), matrix(device, F32, 70, 32, bias=False)
    assert_close(TritonKernels(F32).linear(x, weights), PLAIN.linear(x, weights))


def test_a_router_keeps_all_the_bits_of_its_weights(device):
    x, router = torch.randn(3, 96, device=device).to(BF16), matrix(device, F32, 8, 96)
    assert_close(TritonKernels(BF16).linear(x, router), PLAIN.linear(x, router))


@pytest.mark.parametrize(("dtype", "gating"), [(BF16, "silu"), (F16, CLAMPED), (F32, "gelu_tanh")])
def test_gated_gives_a_row_the_same_bits_in_any_batch(device, large_tiles, dtype, gating):
    kernels, weights = TritonKernels(dtype), matrix(device, dtype, 2 * 72, 136, bias=dtype != BF16)
    x = torch.randn(131, 136, device=device).to(dtype)

    together = kernels.gated(x, weights, gating)

    assert together.dtype == dtype
    assert_close(together, PLAIN.gated(x, weights, gating))
    for rows in (1, 17):
        assert_same_bits(kernels.gated(x[-rows:].clone(), weights, gating), together[-rows:])


@pytest.mark.parametrize(
    ("dtype", "weights", "experts", "chosen", "renormalize", "gating", "rows"),
    [
        (BF16, BF16, 6, 2, True, "silu", 40),
        (F32, F32, 5, 1, False, "gelu_tanh", 9),
        (BF16, "mxfp4", 3, 3, True, CLAMPED, 66),
        (F32, "mxfp4", 4, 2, False, CLAMPED, 5),
    ],
)
def test_experts_give_a_row_the_same_bits_in_any_batch(
    device, large_tiles, dtype, weights, experts, chosen, renormalize, gating, rows
):
    kernels = TritonKernels(dtype)
    layer = bank(device, weights, experts, 160, 96, chosen, renormalize, gating)
    x, add = torch.randn(rows, 160, device=device).to(dtype), torch.randn(rows, 160, device=device)
    logits = torch.randn(rows, experts, device=device).round()  # with ties
    logits[:, 1] += 2  # and a favourite, which needs several tiles

    together = kernels.experts(x, logits, layer, add)

    assert_close(together, PLAIN.experts(x, logits, layer, add), dtype)
    for count in (1, rows // 3):
        few_x, few_logits, few_add = (whole[-count:].clone() for whole in (x, logits, add))
        assert_same_bits(kernels.experts(few_x, few_logits, layer, few_add), together[-count:])


def test_mxfp4_values_are_exact(device):
    weights = matrix(device, "mxfp4", 1, 64, 64, bias=False)
    weights.scales[0, :2] = torch.tensor([[2, 97], [157, 252]])
    members = torch.arange(64, dtype=torch.int32, device=device)[None]
    everyone = schedule.Groups(members.new_tensor([64]), members, chosen=1)

    found = schedule.product(
        torch.eye(64, dtype=BF16, device=device), weights, F32, groups=everyone
    )

    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64, device=device)
    nibbles = torch.stack((weights.weight[0] & 15, weights.weight[0] >> 4), dim=2).flatten(1)
    factors = (weights.scales[0].double() - 127).exp2().repeat_interleave(32, dim=1)
    assert torch.equal(found.T.double(), torch.cat((sizes, -sizes))[nibbles.long()] * factors)


def test_unchosen_experts_and_padding_rows_do_no_harm(device):
    kernels, layer = TritonKernels(BF16), bank(device, BF16, 5, 32, 32, chosen=2)
    x, add = torch.randn(4, 32, device=device).to(BF16), torch.randn(4, 32, device=device)
    logits = torch.tensor([[0.0, 1, 0, 2, 0]] * 4, device=device)
    expected = kernels.experts(x, logits, layer, add)

    layer.gate_up.weight[::2] = layer.down.weight[::2] = torch.nan
    x[1:], logits[1], logits[2], logits[3] = torch.nan, torch.nan, -torch.inf, torch.inf

    assert_same_bits(kernels.experts(x, logits, layer, add)[:1], expected[:1])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs --gpu: too slow when interpreted")
@pytest.mark.parametrize(("outputs", "inputs"), [(6144, 4096), (4096, 14336), (151936, 896)])
def test_real_sizes_give_a_row_the_same_bits_in_any_batch(device, outputs, inputs):
    kernels, weights = TritonKernels(BF16), matrix(device, BF16, outputs, inputs)
    x = torch.randn(1030, inputs, device=device).to(BF16)

    plain, gated = kernels.linear(x, weights), kernels.gated(x, weights, "silu")

    assert_close(plain, PLAIN.linear(x, weights), F16)  # a matrix unit truncates its sums
    assert_close(gated, PLAIN.gated(x, weights, "silu"))
    for rows in (1, 16, 17, 64, 65, 300):
        assert_same_bits(kernels.linear(x[-rows:], weights), plain[-rows:])
        assert_same_bits(kernels.gated(x[-rows:], weights, "silu"), gated[-rows:])
