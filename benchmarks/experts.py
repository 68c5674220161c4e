"""Time layers of experts against dense feed-forward layers with the same active weights.

The weights are random, so rows spread evenly over the experts, which is the hardest case. The
models have next to no attention or vocabulary, whose equal cost would hide the difference.
Steps of the two models alternate, and the medians are reported.
"""

import argparse
import math
import random
import statistics
import tempfile
import time
from array import array
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.shared.arguments import DEFAULT, exit_with
from benchmarks.shared.tables import print_header, print_row
from saltern.backends.cpu.backend import CpuBackend
from saltern.backends.cpu.library import choose_tier
from saltern.backends.machine import cpu_name, usable_cpus
from saltern.backends.ops import Attention, Expert, Experts, Matrix, Norm, Ops, Rows
from saltern.backends.runner import Capacity, Runner, Slice
from saltern.contracts.progress import no_progress
from saltern.formats.mxfp4 import BLOCK_WEIGHTS, MXFP4
from saltern.formats.tensor import Tensor

_HIDDEN, _INNER, _EXPERTS, _CHOSEN, _LAYERS = 2048, 768, 64, 8, 3
_VOCAB, _ROWS, _BLOCK = 512, 512, 16
_FORMATS = ("16-bit", "int8", "int4", "MXFP4", "MXFP4+int8")
_CAPACITY = Capacity(
    max_model_len=_ROWS,
    max_slices=1,
    max_rows=_ROWS,
    max_wanted=1,
    block_size=_BLOCK,
    blocks=_ROWS // _BLOCK,
)


class Noise:
    """Cuts tensors out of three small files, each from a place of its own."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0
        generator, size = np.random.default_rng(0), 2 * _HIDDEN * _INNER * _CHOSEN
        (generator.standard_normal(size, np.float32) / 50).astype("<f2").tofile(folder / "F16")
        generator.integers(0, 256, size, np.uint8).tofile(folder / MXFP4)
        generator.integers(119, 122, size, np.uint8).tofile(folder / "U8")

    def tensor(self, dtype: str, *shape: int) -> Tensor:
        self._count += 1
        tensor = Tensor(
            name=str(self._count),
            dtype=dtype,
            shape=shape,
            path=self._folder / dtype,
            offset_bytes=1002 * self._count,
        )
        if dtype != MXFP4:
            return tensor
        return replace(tensor, exponents=self.tensor("U8", shape[0], shape[1] // BLOCK_WEIGHTS))

    def matrix(self, outputs: int, inputs: int, dtype: str = "F16") -> Matrix:
        return Matrix((self.tensor(dtype, outputs, inputs),))


class FeedForwards:
    vocab_size, max_positions = _VOCAB, _ROWS

    def __init__(self, noise: Noise, dtype: str, *, dense: bool) -> None:
        self._noise, self._dtype, self._dense = noise, dtype, dense

    def __call__(self, ops: Ops[Rows]) -> Rows:
        noise, table = self._noise, self._noise.matrix(_VOCAB, _HIDDEN)
        x = ops.embed(table)
        attention = Attention(heads=1, kv_heads=1, head_dim=16)
        ops.attention(ops.linear(x, noise.matrix(48, _HIDDEN)), attention)
        for _ in range(_LAYERS):
            normed = ops.rms_norm(x, Norm(noise.tensor("F16", _HIDDEN), 1e-6, offset=1))
            if self._dense:
                only = self._expert(_CHOSEN * _INNER)
                x = ops.linear(ops.gated(normed, only.gate, only.up), only.down, add=x)
                continue
            experts = Experts(
                router=noise.matrix(_EXPERTS, _HIDDEN),
                experts=tuple(self._expert(_INNER) for _ in range(_EXPERTS)),
                chosen=_CHOSEN,
                renormalize=True,
            )
            x = ops.experts(normed, experts, add=x)
        return ops.linear(ops.wanted(x), table)

    def _expert(self, inner: int) -> Expert:
        gate, up = (self._noise.matrix(inner, _HIDDEN, self._dtype) for _ in range(2))
        return Expert(gate=gate, up=up, down=self._noise.matrix(_HIDDEN, inner, self._dtype))


def step_ms(runner: Runner, rows: int) -> float:
    tokens = array("i", random.sample(range(_VOCAB), rows))
    step = [Slice(tokens, array("i", range(_CAPACITY.blocks)), 0, rows, 1)]
    started = time.perf_counter()
    runner.forward(step)
    return 1000 * (time.perf_counter() - started)


def measure(noise: Noise, format: str, threads: int, folder: Path) -> None:
    def load(*, dense: bool) -> closing[Runner]:
        model = FeedForwards(noise, MXFP4 if MXFP4 in format else "F16", dense=dense)
        quantization = format[-4:] if "int" in format else "none"
        backend = CpuBackend(model, threads=threads, quantization=quantization)
        return closing(backend.load(_CAPACITY, no_progress, folder))

    with load(dense=False) as grouped, load(dense=True) as dense:
        for rows in (1, 16, _ROWS):
            turns = range(math.ceil(150 / math.sqrt(rows)))
            pairs = [(step_ms(grouped, rows), step_ms(dense, rows)) for _ in turns]
            ours, theirs = (statistics.median(column) for column in zip(*pairs, strict=True))
            print_row(format, rows, f"{ours:.2f} ms", f"{theirs:.2f} ms", f"{ours / theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, default=_FORMATS)
    parser.add_argument("--threads", type=int, default=usable_cpus(), help=DEFAULT)
    arguments = parser.parse_args()
    print(f"{cpu_name()}, {choose_tier()}, {arguments.threads} threads\n")
    print_header("Weights", "Rows", "Experts", "Dense", "Ratio")
    for format in arguments.formats:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Noise(Path(scratch)), format, arguments.threads, Path(scratch))


if __name__ == "__main__":
    exit_with(main)
