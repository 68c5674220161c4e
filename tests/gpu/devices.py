"""Marks for tests that need a GPU."""

import pytest
import torch

needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs an NVIDIA GPU and a CUDA build of torch"
)
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
