"""Runs Triton kernels on the CPU, in Triton's interpreter, with three things put right.

- It holds bfloat16 as integers, multiplies those, and truncates when it converts.
- Its dot is numpy's, whose order of summing depends on the shape. A matrix unit takes 16 terms at a
  time, in ascending order, and rounds to float32 after each 16.
- It reads and writes any address. Here one outside the kernel's arguments is an error.

TRITON_INTERPRET would have to be set before anything imports Triton, and could not be undone.
"""

import dataclasses
import functools

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

_interpreted = functools.cache(InterpretedFunction)
_called = set()


def interpret(patch):
    """Until the `pytest.MonkeyPatch` is undone."""
    extents = []

    def run(function, *args, **options):
        extents[:] = [_extent(arg) for arg in args if isinstance(arg, torch.Tensor)]
        with np.errstate(all="ignore"):  # lanes that are masked out may hold anything
            _interpreted(function.fn).run(*args, **options)

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data != 0, pointers.data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(start <= low and high < stop for start, stop in extents), "out of bounds"

    def load(pointers, mask, *rest, real=builder.create_masked_load):
        check(pointers, mask)
        return real(pointers, mask, *rest)

    def store(pointers, value, mask, *rest, real=builder.create_masked_store):
        check(pointers, mask)
        return real(pointers, value, mask, *rest)

    def cast(source, target, real=builder.cast_impl):
        if target.scalar == tl.bfloat16:
            rounded = torch.from_numpy(_floats(source)).bfloat16()
            return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        if source.dtype.scalar == tl.bfloat16:
            source = TensorHandle(_floats(source), tl.float32)
        return real(source, target)

    def multiply(left, right, real=builder.create_fmul):
        if left.dtype.scalar != tl.bfloat16:
            return real(left, right)
        return cast(TensorHandle(_floats(left) * _floats(right), tl.float32), tl.bfloat16)

    patch.setattr(builder, "create_fmul", multiply)
    patch.setattr(triton.JITFunction, "run", run)
    patch.setattr(triton.JITFunction, "__call__", _call)
    patch.setattr(builder, "create_masked_load", load)
    patch.setattr(builder, "create_masked_store", store)
    patch.setattr(builder, "cast_impl", cast)
    patch.setattr(builder, "create_dot", _dot)
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


def _call(function, *args, **options):
    # The interpreter's own call sets up the language anew, which takes milliseconds. Once will do.
    interpreted = _interpreted(function.fn)
    first = function.fn not in _called
    _called.add(function.fn)
    return (interpreted if first else interpreted.rewrite())(*args, **options)


def _extent(tensor):
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _floats(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def _dot(left, right, sums, *precision):
    left, right, sums = _floats(left).astype(float), _floats(right).astype(float), sums.data
    for start in range(0, len(right), 16):
        # einsum, because BLAS would start threads
        terms = np.einsum("ik,kj", left[:, start : start + 16], right[start : start + 16])
        sums = (sums + terms).astype(np.float32)
    return TensorHandle(sums, tl.float32)
