"""Measure the memory that a sleep gives back, and how long a wake and an update take."""

import re
import time
from pathlib import Path

from benchmarks.shared.arguments import exit_with, model_parser
from benchmarks.shared.process import Server, running, serve_on_cpu
from saltern.formats.hub import find_model

_PROMPTS, _PROMPT_TOKENS = 4, 256


def _work(server: Server) -> None:
    prompts = [[100 + number] * _PROMPT_TOKENS for number in range(_PROMPTS)]
    server.ask("/v1/completions", {"prompt": prompts, "max_tokens": 4})


def _resident(server: Server) -> str:
    status = Path(f"/proc/{server.ask('/server_info')['engine_pid']}/status").read_text()
    (kib,) = re.findall(r"VmRSS:\s*(\d+) kB", status)
    return f"{int(kib) / 1024:.0f} MiB"


def _timed(server: Server, path: str, body: object) -> str:
    started = time.perf_counter()
    server.ask(path, body)
    return f"{time.perf_counter() - started:.2f} s"


def main() -> None:
    model = model_parser("management", __doc__).parse_args().model
    with running(serve_on_cpu(model)) as server:
        for level in (1, 2):
            _work(server)
            awake = _resident(server)
            sleep = _timed(server, "/sleep", {"level": level})
            asleep = _resident(server)
            wake = _timed(server, "/wakeup", {})
            print(f"Level {level}: the engine holds {awake}, and asleep {asleep}.", end=" ")
            print(f"Sleeping takes {sleep}, and waking {wake}.", flush=True)
        update = _timed(server, "/update_weights", {"model_path": str(find_model(model))})
        print(f"An update from a folder takes {update}, and leaves {_resident(server)}.")


if __name__ == "__main__":
    exit_with(main)
