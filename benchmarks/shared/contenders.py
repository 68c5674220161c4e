"""The servers and settings that are timed. A new precision or peer is a new row of CONTENDERS."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

from benchmarks.peers import llama_cpp, openvino_peer, vllm_peer
from benchmarks.peers.gguf_export import gguf_file
from benchmarks.peers.piped import piped
from benchmarks.shared.process import running, serve_on_cpu
from saltern.launch.commands.api_client import Target
from saltern.launch.commands.bench.timing import time_workload
from saltern.launch.commands.bench.workloads import Workload

OURS, LLAMA_CPP, OPENVINO, VLLM = "saltern", "llama.cpp", "OpenVINO", "vLLM"
QUANTIZATIONS = {16: "none", 8: "int8", 4: "int4"}
GGUF_TYPES = {16: ("F16", "BF16"), 8: ("Q8_0",), 4: ("Q4_0",)}

Timer = Callable[[Workload], float]
"""Runs a workload, checks the work done, and returns the wall time in seconds."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    model: str
    threads: int
    avx2: bool = False


@dataclass(frozen=True, slots=True)
class Contender:
    name: str
    server: str
    bits: int  # only contenders with as many bits per weight are compared
    prepare: Callable[[Setup], list[str]]  # builds what is needed, and returns a command
    start: Callable[[Sequence[str]], AbstractContextManager[Timer]]  # runs that command


def saltern_command(setup: Setup, *, bits: int, speculative: str = "none") -> list[str]:
    return [
        *(("env", "SALTERN_CPU_TIER=avx2") if setup.avx2 else ()),
        *serve_on_cpu(setup.model),
        *("--threads", str(setup.threads)),
        *("--quantization", QUANTIZATIONS[bits], "--speculative", speculative),
    ]


def llama_command(setup: Setup, *, precision: str, flags: Sequence[str]) -> list[str]:
    return [
        *llama_cpp.server_command(avx2=setup.avx2),
        *("--model", str(gguf_file(setup.model, precision))),
        *("--threads", str(setup.threads), "--threads-batch", str(setup.threads), *flags),
    ]


def _openvino_command(setup: Setup, *, bits: int) -> list[str]:
    return openvino_peer.worker_command(setup.model, bits, setup.threads)


def _vllm_command(setup: Setup) -> list[str]:
    return vllm_peer.server_command(setup.model, setup.threads)


@contextmanager
def over_http(command: Sequence[str]) -> Iterator[Timer]:
    with running(command) as server:
        yield lambda workload: time_workload(Target(url=server.url), workload).wall_s


_LLAMA_SETTINGS = {
    "": ["--no-kv-unified"],
    "-unified": ["--kv-unified"],
    "-noflash": ["--no-kv-unified", "--flash-attn", "off"],
    "-unified-noflash": ["--kv-unified", "--flash-attn", "off"],
}


def _contenders(bits: int) -> Iterator[Contender]:
    name = OURS if bits == 16 else f"{OURS}-{QUANTIZATIONS[bits]}"
    yield Contender(name, OURS, bits, partial(saltern_command, bits=bits), over_http)
    name = f"openvino-{openvino_peer.FORMATS[bits]}"
    prepare = partial(_openvino_command, bits=bits)
    yield Contender(name, OPENVINO, bits, prepare, partial(piped, OPENVINO))
    if bits == 16:
        yield Contender("vllm-bf16", VLLM, bits, _vllm_command, over_http)
    for precision in GGUF_TYPES[bits]:
        for suffix, setting in _LLAMA_SETTINGS.items():
            name, flags = f"llama-{precision.lower()}{suffix}", ["-np", "16", "-c", "32768"]
            prepare = partial(llama_command, precision=precision, flags=flags + setting)
            yield Contender(name, LLAMA_CPP, bits, prepare, over_http)


CONTENDERS = tuple(contender for bits in QUANTIZATIONS for contender in _contenders(bits))
