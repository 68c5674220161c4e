"""The timings of `benchmarks.gpu`. The two sides take turns, since each wants the whole GPU."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from benchmarks.gpu.checks import CONTEXT, Finding, Subject
from benchmarks.peers import transformers_peer
from benchmarks.shared.contenders import OURS, VLLM, Setup, Timer, over_http, saltern_command
from saltern.formats.checkpoint import open_checkpoint
from saltern.launch.commands.bench.workloads import WORKLOADS
from saltern.models.registry import build_model

_COPY_BYTES = {"cuda": 2**30, "cpu": 2**26}  # more than the caches hold
_BANDWIDTH_TARGET = 0.8


def measure_speed(subject: Subject, vllm: str | None, rounds: int) -> Iterator[Finding]:
    bandwidth, token_bytes = _bytes_per_second(subject.device), _bytes_per_token(subject)
    yield Finding("memory bandwidth, by a copy", f"{bandwidth / 1e9:.0f} GB/s")
    yield Finding("weights read for one token", f"{token_bytes / 1e6:.1f} MB")
    peer, batch_s = VLLM if vllm else "transformers", {}
    for name, start in ((OURS, _ours(subject)), (peer, _peer(subject, vllm))):
        with start as timer:
            token_s, batch_s[name] = _time(timer, rounds)
        share = token_bytes / token_s / bandwidth
        target = f" (target: {_BANDWIDTH_TARGET:.0%})" if name == OURS else ""
        result = f"{1 / token_s:.0f} tokens/s, {share:.0%} of the bandwidth{target}"
        yield Finding(f"{name}, one stream", result)
        tokens = WORKLOADS["batch"].requests * WORKLOADS["batch"].new_tokens
        yield Finding(f"{name}, batch", f"{tokens / batch_s[name]:.0f} tokens/s")
    target = " (target: 1x)" if vllm else ""
    yield Finding(f"batch throughput over {peer}", f"{batch_s[peer] / batch_s[OURS]:.2f}x{target}")


def _time(timer: Timer, rounds: int) -> tuple[float, float]:
    """The best seconds for a token of one stream, its short prompt included, and for the batch."""
    single, batch = WORKLOADS["single"], WORKLOADS["batch"]
    for workload in (single, batch):  # the same shapes, so that nothing is left to compile
        timer(replace(workload, new_tokens=4))
    single_s, batch_s = (min(timer(each) for _ in range(rounds)) for each in (single, batch))
    return single_s / single.new_tokens, batch_s


def _ours(subject: Subject) -> AbstractContextManager[Timer]:
    command = saltern_command(Setup(model=str(subject.folder), threads=subject.threads), bits=16)
    command += ["--backend", "torch", "--device", subject.device]
    return over_http([*command, "--max-model-len", str(CONTEXT)])


def _peer(subject: Subject, vllm: str | None) -> AbstractContextManager[Timer]:
    folder, device = str(subject.folder), subject.device
    if vllm is None:
        dtype = "auto" if device == "cuda" else "float32"
        return transformers_peer.timer(folder, dtype=dtype, threads=subject.threads, device=device)
    command = ["env", "VLLM_NO_USAGE_STATS=1", "VLLM_HOST_IP=127.0.0.1", "HF_HUB_OFFLINE=1"]
    command += [vllm, "serve", folder, "--max-model-len", str(CONTEXT)]
    return over_http([*command, "--gpu-memory-utilization", "0.8"])  # this process holds a little


def _bytes_per_second(device: str) -> float:
    """The best of some large copies, counting the bytes read and the bytes written."""
    import torch

    source = torch.rand(_COPY_BYTES[device] // 4, device=device)
    target, best_s, copies = source.clone(), float("inf"), 8
    for _ in range(3):
        target[-1].item()  # waits for the device
        started = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[-1].item()
        best_s = min(best_s, time.perf_counter() - started)
    del source, target
    torch.cuda.empty_cache()
    return 2 * copies * _COPY_BYTES[device] / best_s


def _bytes_per_token(subject: Subject) -> float:
    """The matrices at 16 bits or in MXFP4: of the experts only those chosen, and no embedding."""
    import torch

    from saltern.backends.torch.plain import PlainKernels
    from saltern.backends.torch.recorder import Recorder
    from saltern.backends.torch.weights import Loader, Product

    recorder, loader = Recorder(), Loader(PlainKernels(), torch.device("cpu"), packed_bytes=2)
    build_model(open_checkpoint(subject.folder), CONTEXT)(recorder)
    chosen = max((bank.chosen for bank in recorder.banks), default=0)
    return sum(
        loader.size_bytes([each]) * (chosen / each.experts if each.experts else 1)
        for each in recorder.weights()
        if isinstance(each, Product)
    )
