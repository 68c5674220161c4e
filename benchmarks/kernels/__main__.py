"""Print each kernel's share of its limit: the memory's bandwidth, or the dot instructions' rate.

Whole steps of a SmolLM2 model are timed, so the small operations count against the products.
Attention is the extra time that a long context costs. Each timing is paired with a fresh
measurement of its limit, since a shared machine drifts, and the median share is reported.
"""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.shared.arguments import exit_with, model_parser
from benchmarks.shared.tables import print_header, print_row
from saltern.backends.cpu.backend import CpuBackend
from saltern.backends.cpu.library import choose_tier
from saltern.backends.cpu.pages import zeroed_pages
from saltern.backends.machine import cpu_name
from saltern.backends.runner import Capacity, Runner, Slice
from saltern.contracts.progress import no_progress
from saltern.formats.checkpoint import Checkpoint, open_checkpoint
from saltern.formats.hub import find_model
from saltern.models.registry import build_model

_SOURCES = Path(__file__).parents[2] / "src/saltern/backends/cpu/csrc"
_TIER_DEFINES = {
    "scalar": [],
    "neon": ["NEON"],
    "avx2": ["AVX2"],
    "avx512": ["AVX512"],
    "avx512_vnni": ["AVX512", "VNNI"],
    "avx512_bf16": ["AVX512", "VNNI"],
    "avx512_zen5": ["AVX512", "VNNI"],
    "amx": ["AVX512", "VNNI"],
}
_DOTS = {"none": "dot_int16", "int8": "dot_int8", "int4": "dot_int4"}
_READ_BYTES = 512 << 20
_CONTEXT, _BLOCK, _ROWS = 8000, 16, 256
_CAPACITY = Capacity(
    max_model_len=_CONTEXT,
    max_slices=16,
    max_rows=_ROWS,
    max_wanted=16,
    block_size=_BLOCK,
    blocks=_CONTEXT // _BLOCK,
)


class Limits:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)
        self._memory = zeroed_pages(_READ_BYTES)
        self._memory.bytes[:] = 0x3C
        defines = [f"-DTIER_{name}" for name in _TIER_DEFINES[choose_tier()]]
        with tempfile.TemporaryDirectory() as scratch:
            path = f"{scratch}/limits.so"
            flags = ["-O3", "-march=native", "-shared", "-fPIC", f"-I{_SOURCES}", *defines]
            source = Path(__file__).with_name("limits.c")
            subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", path], check=True)
            self._library = ctypes.CDLL(path)

    def bytes_per_s(self) -> float:
        share = _READ_BYTES // self._threads // 4096 * 4096

        def read(thread: int) -> float:
            start = ctypes.c_void_p(self._memory.address + thread * share)
            self._library.read_memory(start, ctypes.c_size_t(share))
            return share

        return self._rate(read)

    def operations_per_s(self, dot: str) -> float:
        function = self._library[dot]
        function.restype = ctypes.c_double
        data = ctypes.c_void_p(self._memory.address)
        return self._rate(lambda _: 2 * function(data, ctypes.create_string_buffer(2048), 100_000))

    def _rate(self, work: Callable[[int], float]) -> float:
        started = time.perf_counter()
        return sum(self._pool.map(work, range(self._threads))) / (time.perf_counter() - started)


def step_s(runner: Runner, sequences: int, rows: int, stop: int) -> float:
    """Time a step that computes the last `rows` of `stop` tokens, for each sequence."""
    tokens = array("i", range(1000, 1000 + stop))
    slices = [
        Slice(tokens, array("i", range(first, _CAPACITY.blocks)), stop - rows, stop, 1)
        for first in range(sequences)
    ]
    started = time.perf_counter()
    runner.forward(slices)
    return time.perf_counter() - started


def report(
    name: str, work: float, seconds: Callable[[], float], limit: Callable[[], float], unit: str
) -> None:
    pairs: list[tuple[float, float]] = []
    deadline = time.perf_counter() + 2
    while len(pairs) < 3 or time.perf_counter() < deadline:
        pairs.append((work / seconds() / 1e9, limit() / 1e9))
    rate, most = (statistics.median(column) for column in zip(*pairs, strict=True))
    share = statistics.median(got / possible for got, possible in pairs)
    print_row(name, f"{rate:.1f} {unit}", f"{most:.1f} {unit}", f"{share:.0%}")


def measure(checkpoint: Checkpoint, quantization: str, threads: int, limits: Limits) -> None:
    config = checkpoint.config
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    head = hidden * config["vocab_size"]
    shapes = [tensor.shape for name, tensor in checkpoint.tensors.items() if ".layers." in name]
    body = sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)
    # Portable, since the limit is that of the integer instructions, not the BF16 one.
    backend = CpuBackend(
        build_model(checkpoint), threads=threads, quantization=quantization, arithmetic="portable"
    )
    footprint, label = backend.footprint, quantization.replace("none", "16-bit")
    bandwidth, peak = limits.bytes_per_s, partial(limits.operations_per_s, _DOTS[quantization])
    with closing(backend.load(_CAPACITY, no_progress)) as runner:
        step = partial(step_s, runner)
        one_row = partial(step, 1, 1, _BLOCK)
        report(f"{label}, 1 row", footprint.weight_bytes, one_row, bandwidth, "GB/s")
        for rows in (8, 16):
            batch = partial(step, rows, 1, _BLOCK)
            report(f"{label}, {rows} rows", 2 * rows * (body + head), batch, peak, "GOP/s")
        prompt = partial(step, 1, _ROWS, _ROWS)
        # Of the last layer, a prompt needs little more than the keys and values.
        report(f"{label}, {_ROWS} rows", 2 * _ROWS * body * (1 - 1 / layers), prompt, peak, "GOP/s")
        if quantization != "none":
            return
        for block in range(_ROWS // _BLOCK, _CAPACITY.blocks):
            runner.copy_block(block % (_ROWS // _BLOCK), block)
        read = footprint.kv_bytes_per_token * (_CONTEXT - _BLOCK)
        name = f"attention over {_CONTEXT:,} tokens"
        report(f"{name}, 1 row", read, lambda: step(1, 1, _CONTEXT) - one_row(), bandwidth, "GB/s")
        work = 4 * hidden * layers * _ROWS * (_CONTEXT - _ROWS)
        name += f", {_ROWS} rows"
        report(name, work, lambda: step(1, _ROWS, _CONTEXT) - prompt(), peak, "GOP/s")


def main() -> None:
    parser = model_parser("kernels", __doc__, threads=True)
    parser.add_argument("--quantization", nargs="+", choices=list(_DOTS), default=list(_DOTS))
    arguments = parser.parse_args()
    checkpoint, limits = open_checkpoint(find_model(arguments.model)), Limits(arguments.threads)
    print(f"{arguments.model} on {cpu_name()}, {choose_tier()}, {arguments.threads} threads\n")
    print_header("Kernel", "Rate", "Limit", "Share")
    for quantization in arguments.quantization:
        measure(checkpoint, quantization, arguments.threads, limits)


if __name__ == "__main__":
    exit_with(main)
