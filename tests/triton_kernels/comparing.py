import torch

from saltern.backends.torch.plain import PlainKernels

PLAIN = PlainKernels()
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
_ERRORS = {BF16: 1e-2, F16: 1.5e-3, F32: 2e-5}  # a few roundings


def assert_close(found, expected, precision=None):
    """Each row, against its largest value. `precision` is the narrowest type on the way."""
    assert found.shape == expected.shape
    found, precision = found.flatten(1), precision or found.dtype
    expected = expected.flatten(1).float()
    errors = (found.float() - expected).abs().amax(1) / expected.abs().amax(1)
    assert errors.max() < _ERRORS[precision]


def assert_same_bits(found, expected):
    assert found.isfinite().all()
    assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))
