"""Measure how soon a second start answers, the memory it holds, and the size of an install."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.shared.arguments import exit_with, model_parser
from benchmarks.shared.process import running, serve_on_cpu
from saltern.launch.commands.api_client import Target
from saltern.launch.commands.bench.timing import time_workload
from saltern.launch.commands.bench.workloads import WORKLOADS

_MIB = 2**20
_STARTS = 3


def measure_start(model: str) -> str:
    question = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    times_s = []
    for _ in range(1 + _STARTS):  # the first may download and pack
        started = time.perf_counter()
        with running(serve_on_cpu(model)) as server:
            server.ask("/v1/chat/completions", question)
            times_s.append(time.perf_counter() - started)
    listed = ", ".join(f"{seconds:.2f}" for seconds in times_s[1:])
    return f"Later starts, from launch to the first chat answer: {listed} s"


def measure_memory(model: str) -> str:
    with running(serve_on_cpu(model)):
        pass  # packing happens once, and is not what is measured
    with running(serve_on_cpu(model)) as server:
        time_workload(Target(url=server.url), WORKLOADS["batch"])
        info, load = server.ask("/server_info"), server.ask("/load")
        peak, processes = server.peak_mib(), len(server.pids())
    weights = info["weight_bytes"] / _MIB
    blocks = load["used_kv_blocks"] + load["cached_kv_blocks"]
    kv = info["kv_cache_bytes"] * blocks / load["total_kv_blocks"] / _MIB
    return (
        f"Peak resident memory of {processes} processes after the batch workload: "
        f"{peak:.0f} MiB = {weights:.0f} of weights + {kv:.0f} of KV blocks "
        f"+ {peak - weights - kv:.0f} more"
    )


def measure_install() -> str:
    with tempfile.TemporaryDirectory() as scratch:
        venv = Path(scratch, "venv")
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        empty_bytes = _size_bytes(venv)
        pip = [str(venv / "bin" / "python"), "-m", "pip", "install", "--quiet"]
        project = Path(__file__).parent.parent
        subprocess.run([*pip, f"--config-settings=build-dir={scratch}/build", project], check=True)
        added_bytes = _size_bytes(venv) - empty_bytes
    return f"A default install adds {added_bytes / _MIB:.0f} MiB to an empty environment"


def _size_bytes(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())


def main() -> None:
    parser = model_parser("footprint", __doc__)
    parts = ["start", "memory", "install"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    if "start" in arguments.only:
        print(measure_start(arguments.model), flush=True)
    if "memory" in arguments.only:
        print(measure_memory(arguments.model), flush=True)
    if "install" in arguments.only:
        print(measure_install())


if __name__ == "__main__":
    exit_with(main)
