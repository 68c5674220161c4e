"""Sizing the pool from a GPU's memory, and running out of it."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from saltern import LLM, EngineError, InvalidOption, SamplingParams
from saltern.backends.choice import usable_bytes
from saltern.backends.torch.backend import TorchBackend
from saltern.backends.torch.plain import PlainKernels
from saltern.backends.torch.pool import Pool
from saltern.backends.torch.stepper import Launching
from saltern.contracts.options import EngineOptions
from saltern.contracts.progress import no_progress
from saltern.engine.memory import plan_memory
from tests.gpu.devices import CAPACITY, needs_gpu

GIB = 1024**3


def raising(error):
    def fail(*args, **options):
        raise error

    return fail


@pytest.mark.parametrize(
    ("free", "held", "total", "usable"),
    [(70, 0, 80, 66), (10, 60, 80, 66), (7, 0, 8, 6), (0, 0, 8, 0)],
)
def test_usable_memory_is_what_others_leave_less_a_reserve(monkeypatch, free, held, total, usable):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * GIB, total * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: held * GIB)
    assert usable_bytes("cuda") == usable * GIB


def test_the_pool_takes_what_is_left_of_a_gpu(small_models):
    backend = TorchBackend(small_models[0], threads=1)
    backend.footprint = replace(backend.footprint, device="cuda", kv_bytes_per_token=2**17)

    def plan(size_bytes, **options):
        options = EngineOptions(**options)
        return plan_memory(backend, options, max_positions=2**15, usable_bytes=size_bytes)

    full = plan(60 * GIB)
    assert 0 <= 60 * GIB - full.weight_bytes - full.scratch_bytes - full.kv_cache_bytes < 2**21
    assert plan(60 * GIB, max_num_seqs=2).kv_cache_bytes == 2 * 2**15 * 2**17
    with pytest.raises(InvalidOption, match=r"GPU memory.*Lower --kv-cache-size.*--device cpu"):
        plan(60 * GIB, kv_cache_size=61 * GIB)


@pytest.mark.parametrize(
    ("owner", "method", "words"),
    [
        (PlainKernels, "prepare", "loading the weights.*smaller model"),
        (Pool, "__init__", "allocating the KV cache.*Lower --kv-cache-size"),
        (PlainKernels, "attend", "warming up.*--max-num-batched-tokens"),
    ],
)
def test_a_load_that_runs_out_names_the_remedy(small_models, monkeypatch, owner, method, words):
    monkeypatch.setattr(owner, method, raising(torch.OutOfMemoryError("CUDA out of memory.")))
    launching = Launching(warm_up=True)
    backend = TorchBackend(small_models[0], threads=1, kernels=PlainKernels(), launching=launching)
    with pytest.raises(InvalidOption, match=f"The GPU ran out of memory while {words}"):
        backend.load(CAPACITY, no_progress)


@pytest.mark.parametrize(
    ("message", "kind", "words"),
    [
        ("CUDA error: out of memory", InvalidOption, "--max-num-seqs"),
        ("CUDA error: an illegal memory access", torch.AcceleratorError, "illegal"),
    ],
)
def test_the_drivers_errors_in_a_capture(small_models, message, kind, words):
    launching = Launching(capture=raising(torch.AcceleratorError(message)))
    with pytest.raises(kind, match=words):
        TorchBackend(small_models[0], threads=1, launching=launching).load(CAPACITY, no_progress)


def test_a_step_that_runs_out_tells_the_caller(tiny_model, monkeypatch):
    with LLM(tiny_model, backend="torch", device="cpu", threads=1) as llm:
        monkeypatch.setattr(PlainKernels, "attend", raising(torch.OutOfMemoryError("CUDA")))
        with pytest.raises(EngineError, match=r"while running a step.*Lower --kv-cache-size"):
            llm.generate([5, 6], SamplingParams(max_tokens=1))


@needs_gpu
def test_a_pool_larger_than_the_gpu_is_refused(small_models):
    backend = TorchBackend(small_models[0], device="cuda", threads=1)
    with pytest.raises(InvalidOption, match="allocating the KV cache"):
        backend.load(replace(CAPACITY, blocks=2**30), no_progress)
    with closing(backend.load(CAPACITY, no_progress)) as runner:
        assert runner.fingerprint
