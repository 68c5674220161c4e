"""Times embedding sentences of mixed length, against sentence-transformers and ONNX Runtime.

The model must have mean pooling.
"""

import argparse
import base64
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import numpy.typing as npt
from huggingface_hub import hf_hub_download

from benchmarks.peers.installing import environment_with
from benchmarks.peers.piped import script_command, worker
from benchmarks.shared.arguments import DEFAULT, count, exit_with, model_parser
from benchmarks.shared.process import Server, running, serve_on_cpu
from benchmarks.shared.tables import print_header, print_row
from saltern import LLM
from saltern.formats.hub import find_model
from saltern.launch.commands.bench.timing import BenchError

_MODEL, _GRAPH = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_PACKAGES = ("torch==2.13.0", "sentence-transformers==6.3.0", "onnxruntime==1.32.0")
_REFERENCE = "sentence-transformers"
_PEERS = (_REFERENCE, "ONNX Runtime")
_LEAST_COSINE = 0.999
_FAR_BEHIND = 1.5

Vectors = npt.NDArray[np.float32]
Timed = Callable[[], tuple[float, Vectors]]
Setting = tuple[str, int | None]  # a contender, and its batch size if it needs one


def sentences(total: int) -> list[str]:
    """Runs of 3 to 150 words from the project's licence, with a median of 18."""
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    draw = random.Random(0)
    lengths = [min(max(round(draw.lognormvariate(2.9, 0.7)), 3), 150) for _ in range(total)]
    starts = [draw.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]


def main() -> None:
    parser = model_parser("embeddings", __doc__, model=_MODEL, threads=True)
    option = partial(parser.add_argument, help=DEFAULT)
    option("--onnx", default=_GRAPH, help="the hub id with its onnx/model.onnx")
    option("--sentences", type=count, default=1000)
    option("--batches", type=count, nargs="+", default=[8, 16, 32, 64])
    option("--rounds", type=count, default=6)
    option("--peer-python", type=Path, help="an interpreter with both peers; default: install one")
    _report(_measure(parser.parse_args()))


def _measure(arguments: argparse.Namespace) -> dict[Setting, list[float]]:
    texts, model, threads = sentences(arguments.sentences), arguments.model, arguments.threads
    command = [*serve_on_cpu(model), "--threads", str(threads)]
    with (
        _peers(arguments, texts) as peer,
        LLM(model, device="cpu", threads=threads) as llm,
        running(command) as server,
    ):
        tokens = server.ask("/v1/embeddings", {"input": texts})["usage"]["prompt_tokens"]
        print(f"{model}: {len(texts):,} sentences, {tokens:,} tokens, {threads} threads")
        llm.encode(texts[:32])
        contenders: dict[Setting, Timed] = {
            (name, batch): partial(peer, name, batch)
            for name in _PEERS
            for batch in arguments.batches
        }
        contenders["saltern, `LLM.encode`", None] = partial(_timed, llm.encode, texts)
        contenders["saltern, HTTP", None] = partial(_timed, partial(_over_http, server), texts)
        return _take_turns(contenders, arguments.rounds)


def _take_turns(contenders: Mapping[Setting, Timed], rounds: int) -> dict[Setting, list[float]]:
    walls_s: dict[Setting, list[float]] = defaultdict(list)
    reference, worst = None, defaultdict[str, float](lambda: 1.0)
    for number in range(rounds):
        for setting in _still_racing(walls_s) if number else list(contenders):
            wall_s, vectors = contenders[setting]()
            walls_s[setting].append(wall_s)
            print(f"round {number + 1}: {setting[0]}, {wall_s:.2f} s", file=sys.stderr)
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
            reference = vectors if reference is None else reference
            cosine = float((vectors * reference).sum(axis=1).min())
            if not cosine >= _LEAST_COSINE:
                raise BenchError(f"{setting[0]} has a cosine of {cosine} with {_REFERENCE}.")
            worst[setting[0]] = min(worst[setting[0]], cosine)
    print("Least cosines:", "; ".join(f"{name} {value:.6f}" for name, value in worst.items()))
    return walls_s


def _still_racing(walls_s: Mapping[Setting, list[float]]) -> list[Setting]:
    """Each peer at its best batch size, unless it is far behind the other; and saltern."""
    slowest_first = sorted(walls_s, key=lambda setting: -min(walls_s[setting]))
    best = {setting[0]: setting for setting in slowest_first}
    limit_s = _FAR_BEHIND * _peer_s(walls_s)
    return [
        each for name, each in best.items() if name not in _PEERS or min(walls_s[each]) < limit_s
    ]


def _peer_s(walls_s: Mapping[Setting, list[float]]) -> float:
    return min(min(each) for (name, _), each in walls_s.items() if name in _PEERS)


def _report(walls_s: Mapping[Setting, list[float]]) -> None:
    peer_s = _peer_s(walls_s)
    print_header("", "Batch", "Best, s", "Each round", "Speed-up")
    for (name, batch), each in walls_s.items():
        rounds, best_s = ", ".join(f"{wall_s:.2f}" for wall_s in each), min(each)
        print_row(name, batch or "", f"{best_s:.2f}", rounds, f"{peer_s / best_s:.2f}x")


def _timed(embed: Callable[[list[str]], Vectors], texts: list[str]) -> tuple[float, Vectors]:
    started_s = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - started_s, vectors


def _over_http(server: Server, texts: list[str]) -> Vectors:
    """In base64, as the `openai` package asks by default."""
    reply = server.ask("/v1/embeddings", {"input": texts, "encoding_format": "base64"})
    return np.stack([_floats(item["embedding"]) for item in reply["data"]])


def _floats(encoded: str) -> Vectors:
    return np.frombuffer(base64.b64decode(encoded), np.float32)


@contextmanager
def _peers(
    arguments: argparse.Namespace, texts: list[str]
) -> Iterator[Callable[[str, int], tuple[float, Vectors]]]:
    python = arguments.peer_python or environment_with("embeddings", _PACKAGES)
    files = find_model(arguments.model), hf_hub_download(arguments.onnx, "onnx/model.onnx")
    command = script_command(python, "embedding_worker.py", *files, arguments.threads)
    with worker("The peers' process", command) as ask:

        def timed(name: str, batch: int) -> tuple[float, Vectors]:
            wall_s, vectors = ask([name, batch])
            return wall_s, _floats(vectors).reshape(len(texts), -1)

        ask(texts)
        yield timed


if __name__ == "__main__":
    exit_with(main)
