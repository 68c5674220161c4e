"""The servers and settings that are timed. A new precision or peer is a new row of CONTENDERS."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import llama_cpp
from benchmarks.gguf_export import gguf_file

OURS = "saltern"


@dataclass(frozen=True, slots=True)
class Contender:
    name: str
    server: str
    bits: int  # only contenders with as many bits per weight are compared
    # Given a model and a thread count, builds what is needed and returns the server's command.
    # The server must take --host and --port, and answer /health with 200 once it is ready.
    prepare: Callable[[str, int], list[str]]


def _saltern(model: str, threads: int) -> list[str]:
    return [sys.executable, "-m", "saltern", "serve", model, "--threads", str(threads)]


def _llama_server(precision: str, flags: list[str], model: str, threads: int) -> list[str]:
    return [
        str(llama_cpp.build() / "llama-server"),
        *("--model", str(gguf_file(model, precision))),
        *("--threads", str(threads), "--threads-batch", str(threads)),
        *("-np", "16", "-c", "32768", *flags),
    ]


_LLAMA_PRECISIONS = {"F16": 16, "BF16": 16}
_LLAMA_SETTINGS = {
    "": ["--no-kv-unified"],
    "-unified": ["--kv-unified"],
    "-noflash": ["--no-kv-unified", "--flash-attn", "off"],
    "-unified-noflash": ["--kv-unified", "--flash-attn", "off"],
}

CONTENDERS = (
    Contender("saltern", OURS, 16, _saltern),
    *(
        Contender(
            f"llama-{precision.lower()}{suffix}",
            "llama.cpp",
            bits,
            partial(_llama_server, precision, flags),
        )
        for precision, bits in _LLAMA_PRECISIONS.items()
        for suffix, flags in _LLAMA_SETTINGS.items()
    ),
)
