"""Decode steps from graphs: CUDA's on a GPU, and else the stand-in with Triton's interpreter."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="Triton is built for Linux only")

from saltern.backends.torch.backend import TorchBackend
from saltern.backends.torch.graphs import CudaCapture, bucket_sizes
from saltern.backends.torch.plain import PlainKernels
from saltern.backends.torch.stepper import Launching
from saltern.backends.torch.triton.kernels import TritonKernels
from saltern.contracts.progress import no_progress
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_model
from tests.gpu.devices import CAPACITY, DEVICES, VOCAB, Stream, advance, needs_gpu
from tests.gpu.replaying import TapeCapture, Uncapturable
from tests.models.families import make_family
from tests.triton_kernels.interpreting import interpret


def load(model, launching, device="cpu", kernels=None, capacity=CAPACITY):
    kernels = kernels or TritonKernels(torch.float16)
    backend = TorchBackend(model, device=device, threads=1, kernels=kernels, launching=launching)
    return closing(backend.load(capacity, no_progress))


def decode(runner):
    """Padded and full buckets, a block's end, and rows that change their places."""
    a, b, c = Stream(0, 15), Stream(1, 2), Stream(2, 3)
    return [advance(runner, streams) for streams in ([a, b, c], [a, b, c], [c, a, b], [b])]


@pytest.mark.parametrize("device", DEVICES)
def test_graphs_and_guesses_change_no_bit(small_models, device, monkeypatch):
    tape = TapeCapture()
    if device == "cpu":
        interpret(monkeypatch)
    launching = Launching(capture=CudaCapture if device == "cuda" else lambda: tape, run_ahead=True)
    with load(small_models[1], Launching(), device) as eager:
        expected = decode(eager)
    with load(small_models[1], launching, device) as runner:
        assert decode(runner) == expected
    assert np.isfinite(np.frombuffer(expected[-1][0], np.float32)).all()
    assert tape.replays == (4 if device == "cpu" else 0)  # one decode step, then three guesses


@needs_gpu
def test_graphs_are_captured_again_after_a_sleep(small_models):
    with load(small_models[1], Launching.on("cuda"), "cuda") as runner:
        before, held = decode(runner), torch.cuda.memory_reserved()
        runner.release(thorough=False)
        assert torch.cuda.memory_reserved() < held
        runner.restore()
        assert decode(runner) == before


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss_mxfp4", "gpt2"])
def test_every_operation_can_be_captured(family, tmp_path, monkeypatch):
    monkeypatch.setattr("triton.JITFunction.run", lambda *args, **options: None)
    model = build_model(open_checkpoint(make_family(family, tmp_path, vocab_size=VOCAB)))
    tape = TapeCapture()
    launching = Launching(warm_up=True, capture=lambda: tape)
    with load(model, launching, capacity=replace(CAPACITY, max_slices=1)) as runner:
        runner.forward([Stream(0, 1).slice()])
    assert tape.replays == 1


def test_the_stand_in_refuses_kernels_that_read_the_device(small_models):
    with pytest.raises(Uncapturable):
        load(small_models[0], Launching(capture=TapeCapture), kernels=PlainKernels())


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x[0].item(),
        lambda x: bool(x.any()),
        lambda x: x[x > 1],
        torch.nonzero,
        lambda x: x.tolist(),
        lambda x: x + torch.tensor([1.0]),
    ],
)
def test_the_stand_in_refuses_what_a_capture_would(work):
    x = torch.arange(3.0)
    with pytest.raises(Uncapturable):
        TapeCapture()(lambda: work(x))


def test_the_stand_in_follows_memory_and_forgets_python():
    x, out, factors = torch.ones(2), torch.zeros(2), [2]
    replay = TapeCapture()(lambda: out.copy_(x * factors[0]))
    x[1], factors[0] = 5, 100
    replay()
    assert out.tolist() == [2, 10]


@pytest.mark.parametrize("most", [1, 3, 16, 17, 64, 300])
def test_every_batch_has_a_bucket(most):
    sizes = bucket_sizes(most)
    assert sizes == sorted(set(sizes)) and (sizes[0], sizes[-1]) == (1, most)
