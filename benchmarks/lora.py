"""Time a batch whose requests are spread over LoRA adapters against the same batch without any.

Both run on one server, in turns, and the medians are reported. The adapters are random, and change
every linear module of every layer.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.shared.arguments import DEFAULT, common_parser, count, exit_with
from benchmarks.shared.contenders import Setup, saltern_command
from benchmarks.shared.process import Server, running
from benchmarks.shared.streams import complete, events, random_request
from benchmarks.shared.tables import print_header, print_row
from saltern.backends.machine import cpu_name
from saltern.formats.checkpoint import open_checkpoint
from saltern.formats.hub import find_model
from saltern.formats.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from saltern.launch.commands.bench.timing import BenchError
from saltern.launch.commands.bench.workloads import WARM_UP, WORKLOADS, Workload


def write_adapter(folder: Path, model: str, rank: int, seed: int) -> Path:
    random, tensors = np.random.default_rng(seed), {}
    for name, weight in open_checkpoint(find_model(model)).tensors.items():
        if name.endswith("_proj.weight"):
            (outputs, inputs), module = weight.shape, name.removesuffix(".weight")
            for letter, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                values = random.standard_normal(shape, np.float32) / 30
                tensors[f"base_model.model.{module}.lora_{letter}.weight"] = values
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    folder.mkdir()
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    return folder


def tokens_per_s(server: Server, workload: Workload, adapters: Sequence[str]) -> float:
    bodies = [
        random_request(workload.prompt_tokens, workload.new_tokens)
        | ({"model": adapters[number % len(adapters)]} if adapters else {})
        for number in range(workload.requests)
    ]
    with ThreadPoolExecutor(workload.requests) as clients:
        started = time.perf_counter()
        list(clients.map(lambda body: complete(server, body), bodies))
        return workload.requests * workload.new_tokens / (time.perf_counter() - started)


def check_applied(server: Server, adapters: Sequence[str]) -> None:
    body = random_request(8, 2) | {"logprobs": 1}
    answers = {
        tuple(
            logprob
            for event in events(server, each)
            for choice in event["choices"]
            for logprob in (choice.get("logprobs") or {}).get("token_logprobs", ())
        )
        for each in (body, *(body | {"model": name} for name in adapters))
    }
    if len(answers) <= len(adapters):
        raise BenchError("An adapter gave the same logprobs as the base model or another adapter.")


def measure(server: Server, workload: Workload, adapters: Sequence[str], rounds: int) -> list[str]:
    tokens_per_s(server, WARM_UP, adapters)
    pairs = [
        (tokens_per_s(server, workload, ()), tokens_per_s(server, workload, adapters))
        for _ in range(rounds)
    ]
    base, adapted = (statistics.median(column) for column in zip(*pairs, strict=True))
    kept = ", ".join(f"{second / first:.0%}" for first, second in pairs)
    return [f"{base:.1f}", f"{adapted:.1f}", f"{adapted / base:.0%}", kept]


def main() -> None:
    batch, parser = WORKLOADS["batch"], common_parser("lora", __doc__, bits=[16])
    parser.add_argument("--adapters", type=count, default=8, help=DEFAULT)
    parser.add_argument("--rank", type=count, default=16, help=DEFAULT)
    parser.add_argument("--rounds", type=count, default=3, help=DEFAULT)
    parser.add_argument("--requests", type=count, nargs="+", default=[batch.requests], help=DEFAULT)
    options = parser.parse_args()
    setup = Setup(model=options.model, threads=options.threads)
    names = [f"adapter-{number}" for number in range(options.adapters)]
    print(f"{options.model} on {cpu_name()}, {options.threads} threads\n")
    print_header("Bits", "Requests", "Base, tokens/s", "With adapters", "Kept", "In each round")
    with tempfile.TemporaryDirectory() as scratch:
        modules = [
            f"{name}={write_adapter(Path(scratch, name), options.model, options.rank, seed)}"
            for seed, name in enumerate(names)
        ]
        for bits in options.bits:
            with running(
                [*saltern_command(setup, bits=bits), "--lora-modules", *modules]
            ) as server:
                check_applied(server, names)
                for requests in options.requests:
                    workload = replace(batch, requests=requests)
                    print_row(bits, requests, *measure(server, workload, names, options.rounds))


if __name__ == "__main__":
    exit_with(main)
