"""Measure what quantization costs: KL divergence from the 16-bit model, and bytes per weight.

The reference is transformers in float32. Its results and llama.cpp's are cached, so a second run
computes only saltern's. The default text is the prose of the Python Language Reference (copyright
Python Software Foundation, PSF License), which comes with the interpreter.
"""

import argparse
import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np

from benchmarks.peers.gguf_export import gguf_file
from benchmarks.peers.installing import CACHE, model_key
from benchmarks.shared.arguments import DEFAULT, common_parser, count, exit_with
from benchmarks.shared.contenders import GGUF_TYPES, LLAMA_CPP, OURS, QUANTIZATIONS
from benchmarks.shared.logits import Logits, Windows, llama_logits, reference_logits, saltern_logits
from benchmarks.shared.tables import print_header, print_row
from saltern.backends.cpu.backend import CpuBackend
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.hub import find_model
from saltern.launch.commands.bench.timing import BenchError
from saltern.models.registry import build_model
from saltern.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class Quality:
    divergence: float  # the mean over positions, in nats
    standard_error: float
    same_top: float  # the share of positions whose likeliest token is the reference's
    weight_bytes: int


def judge(reference: Iterable[Logits], logits: Iterable[Logits], weight_bytes: int) -> Quality:
    divergences, agreements = [], []
    for expected_rows, rows in zip(reference, logits, strict=True):
        for expected, row in zip(expected_rows, rows, strict=True):
            p, q = _log_softmax(expected), _log_softmax(row)
            divergences.append(float((np.exp(p) * (p - q)).sum(dtype=np.float64)))
            agreements.append(p.argmax() == q.argmax())
    return Quality(
        divergence=float(np.mean(divergences)),
        standard_error=float(np.std(divergences)) / math.sqrt(len(divergences)),
        same_top=float(np.mean(agreements)),
        weight_bytes=weight_bytes,
    )


def _log_softmax(row: Logits) -> Logits:
    shifted: Logits = row - row.max()
    return shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))


def python_prose() -> str:
    """The long paragraphs of running text, without code, tables or lists."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = (
        " ".join(block.split())
        for block in blocks
        if len(block) > 300 and block[0].isupper() and "  " * 2 not in block and "*" not in block
    )
    return "\n\n".join(dict.fromkeys(prose))


def spread_windows(tokens: list[int], windows: int, length: int) -> Windows:
    """Evenly spaced, so that a short measurement still sees several subjects."""
    stride = len(tokens) // windows
    if stride < length:
        raise BenchError(f"The text has {len(tokens)} tokens, and {windows * length} are needed.")
    return np.array([tokens[i * stride : i * stride + length] for i in range(windows)], np.int32)


class Trial:
    """One model on one text."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._name, self._threads = arguments.model, arguments.threads
        checkpoint = open_checkpoint(find_model(self._name))
        self._source, self._model = checkpoint.folder, build_model(checkpoint)
        self.weights = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
        text = arguments.text.read_text() if arguments.text else python_prose()
        tokenizer = Tokenizer(self._source, vocab_size=self._model.vocab_size)
        self._windows = spread_windows(tokenizer.encode(text), arguments.windows, arguments.window)
        digest = hashlib.sha256(repr(self._windows.tolist()).encode()).hexdigest()[:8]
        self._folder = CACHE / "quality" / f"{model_key(self._name)}-{digest}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def saltern(self, bits: int) -> Quality:
        backend = CpuBackend(self._model, threads=self._threads, quantization=QUANTIZATIONS[bits])
        logits = saltern_logits(backend, self._windows)
        return judge(self._reference(), logits, backend.footprint.weight_bytes)

    def llama_cpp(self, precision: str) -> Quality:
        path = self._folder / f"{precision}.json"
        if not path.exists():
            file = gguf_file(self._name, precision)
            size_bytes = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors)
            logits = llama_logits(file, self._windows, self._threads)
            quality = judge(self._reference(), logits, size_bytes)
            path.write_text(json.dumps(dataclasses.asdict(quality)))
        return Quality(**json.loads(path.read_text()))

    def _reference(self) -> Iterable[Logits]:
        path, partial = self._folder / "reference.npy", self._folder / "partial.npy"
        if not path.exists():
            np.save(partial, list(reference_logits(self._source, self._windows, self._threads)))
            partial.rename(path)
        return list(np.asarray(np.load(path, mmap_mode="r")))


def _print_quality(name: str, quality: Quality, weights: int) -> None:
    divergence = f"{quality.divergence:.6f} ± {quality.standard_error:.6f}"
    print_row(name, divergence, f"{quality.same_top:.1%}", f"{quality.weight_bytes / weights:.4f}")


def main() -> None:
    parser = common_parser("quality", __doc__, bits=[8, 4])
    add = parser.add_argument
    add("--only", nargs="+", choices=[LLAMA_CPP, OURS], default=[LLAMA_CPP, OURS])
    add("--windows", type=count, default=4, help=DEFAULT)
    add("--window", type=count, default=512, help="tokens in each (default: %(default)s)")
    add("--text", type=Path, help="a UTF-8 file to use instead")
    arguments = parser.parse_args()
    trial = Trial(arguments)
    print(f"{arguments.model}, {arguments.windows} windows of {arguments.window} tokens\n")
    print_header("Weights", "Mean KL divergence", "Same top token", "Bytes per weight")
    for bits in arguments.bits:
        if LLAMA_CPP in arguments.only:
            precision = GGUF_TYPES[bits][0]
            _print_quality(f"{LLAMA_CPP} {precision}", trial.llama_cpp(precision), trial.weights)
        if OURS in arguments.only:
            _print_quality(f"{OURS} {QUANTIZATIONS[bits]}", trial.saltern(bits), trial.weights)


if __name__ == "__main__":
    exit_with(main, OSError)
