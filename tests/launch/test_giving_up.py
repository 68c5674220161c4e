"""A server that can no longer serve says why, exits with 1, and leaves nothing behind."""

import os
import shutil
import signal

import pytest

from saltern.launch.processes.restarts import FAILURES_IN_A_ROW, KILLS_IN_A_ROW
from tests.launch.commands import serving, starting

# Python runs this as each process starts. Once it is armed, every engine meets the fault.
DEFECT = """
import os, signal, sys

def once_ready(number):
    from saltern.engine.thread import EngineThread
    EngineThread.wait = lambda self: os.kill(os.getpid(), number)

if "saltern.launch.processes.worker" in sys.orig_argv and os.path.exists(__file__ + ".armed"):
    {fault}
"""


def last_words(server, pids):
    assert server.process.wait(60) == 1
    server.assert_nothing_is_left(pids)
    return server.log.splitlines()[-1]


@pytest.mark.parametrize(
    ("fault", "cause", "engines"),
    [
        ("once_ready(signal.SIGUSR1)", "SIGUSR1", FAILURES_IN_A_ROW),
        ("os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL", KILLS_IN_A_ROW),
    ],
    ids=["crash with no request", "are killed while loading"],
)
def test_engines_that_keep_dying(tiny_model, tmp_path, fault, cause, engines):
    (tmp_path / "sitecustomize.py").write_text(DEFECT.format(fault=fault))
    with serving(tiny_model, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as server:
        pids = server.pids()
        (tmp_path / "sitecustomize.py.armed").touch()
        os.kill(server.child("worker"), signal.SIGKILL)

        assert f"cannot be restarted: it was killed by {cause}" in last_words(server, pids)
        assert server.log.count("Restarting the engine") == engines


def test_a_frontend_that_cannot_be_replaced(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with serving(folder) as server:
        pids = server.pids()
        (folder / "tokenizer.json").unlink()
        os.kill(server.child("processes.frontend"), signal.SIGKILL)

        reason = last_words(server, pids)
        assert "frontend cannot be replaced" in reason and "tokenizer.json" in reason


def test_a_socket_that_has_been_removed(tiny_model):
    with serving(tiny_model) as server:
        pids = server.pids()
        next(server.temporary.glob("*/engine.sock")).unlink()

        assert "engine.sock has been removed" in last_words(server, pids)


def test_no_room_for_the_private_directory(tiny_model):
    small_files = ("sh", "-c", 'ulimit -f 2048 && exec "$@"', "sh")
    with starting(tiny_model, prefix=small_files) as server:
        assert "Set TMPDIR" in last_words(server, [])
