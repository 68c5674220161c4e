"""Time the torch backend on the CPU, over HTTP, against transformers' batched `generate`.

The two take turns. transformers runs in each dtype that comes near the best in a short trial.
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from benchmarks.peers import transformers_peer
from benchmarks.shared.arguments import DEFAULT, count, exit_with, model_parser
from benchmarks.shared.contenders import Setup, Timer, over_http, saltern_command
from benchmarks.shared.tables import print_header, print_row
from saltern.backends.machine import cpu_name
from saltern.launch.commands.bench.workloads import WARM_UP, WORKLOADS, Workload

_TRIAL = Workload(requests=16, prompt_tokens=8, new_tokens=8)  # a sixteenth of `batch`
_LAG = 1.3
_OURS = "saltern-torch"

Start = Callable[[], AbstractContextManager[Timer]]


def parse_arguments() -> argparse.Namespace:
    parser = model_parser("torch_cpu", __doc__, threads=True)
    add, dtypes = parser.add_argument, transformers_peer.DTYPES
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=["batch"])
    add("--dtypes", nargs="+", choices=dtypes, default=dtypes, help="transformers'; default: all")
    add("--rounds", type=count, default=2, help=DEFAULT)
    return parser.parse_args()


def _turn(name: str, start: Start, workloads: dict[str, Workload]) -> dict[str, float]:
    walls_s = {}
    with start() as time:
        time(WARM_UP)
        for label, workload in workloads.items():
            walls_s[label] = time(workload)
            print(f"{name}, {label}: {walls_s[label]:.2f} s", file=sys.stderr, flush=True)
    return walls_s


def _peers(arguments: argparse.Namespace) -> dict[str, Start]:
    start = partial(transformers_peer.timer, arguments.model, threads=arguments.threads)
    peers: dict[str, Start] = {
        f"transformers-{dtype}": partial(start, dtype=dtype) for dtype in arguments.dtypes
    }
    if len(peers) == 1:
        return peers
    trials = {name: _turn(name, peers[name], {"trial": _TRIAL})["trial"] for name in peers}
    return {name: peers[name] for name in peers if trials[name] <= _LAG * min(trials.values())}


def main() -> None:
    arguments = parse_arguments()
    command = saltern_command(Setup(model=arguments.model, threads=arguments.threads), bits=16)
    peers = _peers(arguments)
    ours: Start = partial(over_http, [*command, "--backend", "torch"])
    starts = {_OURS: ours, **peers}
    workloads = {label: WORKLOADS[label] for label in arguments.workloads}
    walls_s = defaultdict(list)
    for _ in range(arguments.rounds):
        for name, start in starts.items():
            for label, wall_s in _turn(name, start, workloads).items():
                walls_s[name, label].append(wall_s)
    print(f"{arguments.model} on {cpu_name()}, {arguments.threads} threads\n")
    print_header("Workload", f"{_OURS}, s", "Best peer, s", "Speed-up", "Peer's setting")
    for label in workloads:
        ours_s = min(walls_s[_OURS, label])
        peer_s, peer = min((min(walls_s[name, label]), name) for name in peers)
        print_row(label, f"{ours_s:.2f}", f"{peer_s:.2f}", f"{peer_s / ours_s:.2f}x", peer)


if __name__ == "__main__":
    exit_with(main)
