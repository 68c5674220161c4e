"""The crowd benchmark, small, against a real `saltern serve`."""

import sys

from benchmarks.crowd import run_crowd, warm_up
from benchmarks.shared.process import running


def test_a_crowd_leaves_nothing_behind(tiny_model):
    command = [sys.executable, "-m", "saltern", "serve", str(tiny_model), "--threads", "1"]
    command += ["--frontends", "2", "--max-num-seqs", "4", "--max-queued-requests", "16"]
    with running([*command, "--kv-cache-size", "256KiB"]) as server:
        warm_up(server)
        outcome = run_crowd(server, 200, longest_stay_s=0.5)
    assert set(outcome.failures()) <= {"/health was slow"}, outcome.describe()
    assert outcome.endings["hung up"] == 40
    assert outcome.endings["answered"] > 0
