"""KV writes and attention: equal to the plain kernels, and the same bits however rows are run."""

import dataclasses
import mmap
from array import array

import pytest
import torch

from saltern.backends.runner import Capacity, Slice
from saltern.backends.torch.kernels import Layer, Scale
from saltern.backends.torch.plain import PlainKernels
from saltern.backends.torch.step import StepBuffers
from saltern.backends.torch.triton import attention
from saltern.backends.torch.triton.kernels import TritonKernels
from tests.triton_kernels.comparing import BF16, F16, F32, PLAIN, assert_close, assert_same_bits

LENGTH = 576


class Cache:
    """One layer of two, in a pool full of NaN. Each of two sequences has scattered blocks."""

    def __init__(self, device, dtype, heads, kv_heads, head_dim, block_size=16, **features):
        blocks = 2 * LENGTH // block_size
        shape = (blocks, 2, 2, kv_heads, block_size, head_dim)
        self.pool = torch.full(shape, torch.nan, dtype=dtype, device=device)
        keys, values = self.pool[:, 1].unbind(1)
        self.layer = Layer(heads=heads, keys=keys, values=values, scale=head_dim**-0.5, **features)
        self.tables = torch.randperm(blocks).view(2, -1).tolist()
        capacity = Capacity(
            max_model_len=LENGTH,
            max_slices=300,
            max_rows=LENGTH,
            max_wanted=300,
            block_size=block_size,
            blocks=blocks,
            window_blocks=blocks,
            window=self.layer.window,
        )
        self.buffers = StepBuffers(capacity, device, vocab_size=1, window=self.layer.window)

    def step(self, *pieces, padded=None):
        """A piece is (sequence, start, stop)."""
        slices = []
        for sequence, start, stop in pieces:
            table = array("i", self.tables[sequence])
            sliding = array("i", [block + len(self.pool) for block in table])
            slices.append(Slice(array("i", [0] * stop), table, start, stop, 0, sliding))
        return self.buffers.fill(slices, padded)

    def attend(self, kernels, queries, *pieces, padded=None):
        """Only the slots that the pieces see hold numbers."""
        whole, size = self.pool.clone(), self.pool.shape[4]
        self.pool.fill_(torch.nan)
        for sequence, start, stop in pieces:
            places = torch.arange(max(0, start + 1 - (self.layer.window or stop)), stop)
            at = (
                torch.tensor(self.tables[sequence])[places // size],
                1,
                ...,
                places % size,
                slice(None),
            )
            self.pool[at] = whole[at]
        rows = torch.cat([queries[sequence, start:stop] for sequence, start, stop in pieces])
        given = torch.cat(
            [rows, rows.new_empty((padded - len(rows) if padded else 0, *rows.shape[1:]))]
        )
        out = kernels.attend(given, self.layer, self.step(*pieces, padded=padded))
        self.pool.copy_(whole)
        return out[: len(rows)]


@pytest.mark.parametrize(
    ("dtype", "shape", "pairs", "norms", "window"),
    [
        (BF16, (6, 2, 64), 32, True, None),
        (F16, (2, 2, 96), 36, False, 9),
        (F32, (7, 1, 20, 48), 5, True, None),
        (F32, (2, 1, 16), 0, False, None),
    ],
)
def test_store(device, dtype, shape, pairs, norms, window):
    heads, kv_heads, head_dim = shape[:3]
    scales = [Scale(torch.randn(head_dim, device=device), epsilon) for epsilon in (0.1, 0.3)]
    features = dict(zip(("query_norm", "key_norm"), scales, strict=True)) if norms else {}
    cache = Cache(device, dtype, *shape, window=window, **features)
    step = cache.step((0, 46, 50), (1, 0, 1), padded=6)
    qkv = torch.randn(6, (heads + 2 * kv_heads) * head_dim, device=device)
    qkv[0, -1] = 1e6  # beyond float16
    angles = torch.randn(6, 2, pairs, device=device) if pairs else None
    expected_queries = PlainKernels(dtype).store(qkv.clone(), angles, cache.layer, step)
    expected = cache.pool.clone()
    cache.pool.fill_(torch.nan)

    queries = TritonKernels(dtype).store(qkv, angles, cache.layer, step)

    assert_close(queries, expected_queries)
    written = ~expected.isnan()
    assert torch.equal(~cache.pool.isnan(), written)
    assert_close(cache.pool[written].view(-1, head_dim), expected[written].view(-1, head_dim))


@pytest.mark.parametrize(
    ("dtype", "shape", "features"),
    [
        (BF16, (6, 2, 128), {}),
        (BF16, (8, 1, 64, 32), {"window": 128, "sinks": True}),
        (F16, (1, 1, 96, 48), {"window": 270}),
        (BF16, (2, 1, 256), {"window": 40, "soft_cap": 2.0}),
        (F32, (17, 1, 8), {"window": 1, "sinks": True}),
    ],
)
def test_prefill_decode_and_verification_give_the_same_bits(
    device, monkeypatch, dtype, shape, features
):
    heads, _, head_dim = shape[:3]
    if "sinks" in features:
        features = {**features, "sinks": 3 * torch.randn(heads, device=device)}
    cache, kernels = Cache(device, dtype, *shape, **features), TritonKernels(dtype)
    cache.pool.normal_()
    queries = 2 * torch.randn(2, LENGTH, heads, head_dim, device=device).to(dtype)
    pieces = (0, 500, 530), (1, 0, 3)

    with monkeypatch.context() as patch:
        patch.setattr(attention, "MOST_SPAN_BYTES", 0)  # so one program walks all of a row's spans
        prefill = cache.attend(kernels, queries, *pieces)
        assert_same_bits(cache.attend(kernels, queries, (0, 529, 530)), prefill[29:30])

    assert_close(prefill, cache.attend(PLAIN, queries, *pieces), dtype)
    decoded = cache.attend(kernels, queries, (1, 0, 1), (0, 512, 513), padded=4)
    assert_same_bits(decoded, prefill[[30, 12]])
    assert_same_bits(cache.attend(kernels, queries, (0, 510, 514)), prefill[10:14])


def test_a_window_that_leaves_a_span_inside_a_tile(device):
    cache = Cache(device, F32, 1, 1, 16, window=20)
    cache.pool.normal_()
    queries, piece = torch.randn(1, LENGTH, 1, 16, device=device), (0, 270, 280)
    found = cache.attend(TritonKernels(F32), queries, piece)
    assert_close(found, cache.attend(PLAIN, queries, piece))


def test_hundreds_of_slices(device, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SPAN_BYTES", 0)
    cache = Cache(device, F32, 1, 1, 16)
    cache.pool.normal_()
    queries = torch.randn(2, LENGTH, 1, 16, device=device)
    pieces = [(number % 2, number % 7, number % 7 + 1) for number in range(259)]
    found = cache.attend(TritonKernels(F32), queries, *pieces)
    assert_close(found, cache.attend(PLAIN, queries, *pieces))


def test_a_pool_of_more_than_2_to_the_31_elements(device):
    cache, kernels = Cache(device, BF16, 2, 1, 16), TritonKernels(BF16)
    cache.tables[0][:2] = 64, 3
    step, qkv = cache.step((0, 0, 18)), torch.randn(18, 64, device=device)
    count = (2**25 * 64) + 512
    if device.type == "cpu":  # only the pages that are touched take memory
        pool = torch.frombuffer(mmap.mmap(-1, 2 * count, flags=mmap.MAP_PRIVATE), dtype=BF16)
    else:
        pool = torch.empty(count, dtype=BF16, device=device)
    keys, values = pool.as_strided((2, 65, 1, 16, 16), (256, 2**25, 256, 16, 1))
    far = dataclasses.replace(cache.layer, keys=keys, values=values)

    found, expected = (
        kernels.attend(kernels.store(qkv, None, layer, step), layer, step)
        for layer in (far, cache.layer)
    )

    assert_same_bits(found, expected)
    assert_same_bits(values[64], cache.layer.values[64])
