"""Health and exit status tell the truth, and however a server ends, it leaves nothing behind."""

import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
from collections import defaultdict
from contextlib import contextmanager, suppress

import httpx
import pytest

from benchmarks.shared.process import free_port
from saltern import LLM
from tests.launch.commands import alive, serving, starting, wait_for

ONE_SLOT = ("--threads", 1, "--max-num-seqs", 1)
SHORT = {"prompt": "One", "max_tokens": 2}
LONG = {"prompt": "One", "n": 2, "max_tokens": 400, "seed": 1, "ignore_eos": True, "stream": True}
ENDLESS = LONG | {"prompt": ["One"] * 100, "n": 128}
FIRST_PROCESS = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child")

http = httpx.Client(timeout=90, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def health(url):
    with suppress(httpx.ConnectError):
        return http.get(f"{url}/health").status_code


def facts(server):
    return http.get(f"{server.url}/server_info").json()


def post(server, body):
    return http.post(f"{server.url}/v1/completions", json=body)


@contextmanager
def stream(server, body):
    with http.stream("POST", f"{server.url}/v1/completions", json=body) as reply:
        assert reply.status_code == 200
        yield (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))


def texts(events):
    joined = defaultdict(str)
    for event in events:
        for choice in event["choices"]:
            joined[choice["index"]] += choice["text"] + (choice["finish_reason"] or "")
    return joined


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--frontends", 2, "--hang-timeout", 2, "--max-queued-requests", 1)
    with serving(tiny_model, *ONE_SLOT, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(server):
    with stream(server, LONG) as events:
        return texts(events)


@pytest.fixture(scope="module")
def slow_load(tiny_model, tmp_path_factory):
    """An environment in which the engine waits for another to finish packing the weights."""
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SALTERN_CACHE", str(cache))
        LLM(tiny_model).shutdown()
    next(cache.glob("*.pack")).unlink()
    with next(cache.glob("*.lock")).open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield os.environ | {"SALTERN_CACHE": str(cache)}


def test_a_killed_engine_only_pauses_a_stream(server, undisturbed):
    before = facts(server)
    with stream(server, LONG) as events:
        first = next(events)
        os.kill(before["engine_pid"], signal.SIGKILL)
        assert texts([first, *events]) == undisturbed

    wait_for(lambda: facts(server)["engine_restarts"] == before["engine_restarts"] + 1)
    assert facts(server)["engine_pid"] != before["engine_pid"]
    assert "killed by SIGKILL" in server.log


def test_a_stuck_engine_is_unhealthy_and_is_then_restarted(server, undisturbed):
    wait_for(lambda: health(server.url) == 200)
    pid = facts(server)["engine_pid"]
    with stream(server, LONG) as events:
        os.kill(pid, signal.SIGSTOP)
        wait_for(lambda: health(server.url) == 503)
        assert texts(events) == undisturbed

    wait_for(lambda: health(server.url) == 200)
    assert not alive(pid)
    assert "stopped by a signal" in server.log


def test_a_full_queue_is_healthy(server):
    wait_for(lambda: health(server.url) == 200)
    with stream(server, ENDLESS) as events:
        next(events)
        with stream(server, ENDLESS):
            assert post(server, SHORT).status_code == 429
            assert health(server.url) == 200
    wait_for(lambda: post(server, SHORT).status_code == 200)


def test_kills_while_it_reloads_do_not_wear_the_supervisor_out(server):
    killed = [None]
    while len(killed) <= 12:
        pid = wait_for(lambda: (pid := facts(server)["engine_pid"]) not in killed and pid)
        os.kill(pid, signal.SIGTERM if len(killed) % 2 else signal.SIGKILL)
        killed.append(pid)

    assert post(server, SHORT).status_code == 200


def test_every_frontend_answers_and_a_dead_one_is_replaced(server):
    first, second = facts(server)["frontend_pids"]
    os.kill(first, signal.SIGKILL)
    wait_for(lambda: not alive(first))
    assert post(server, SHORT).status_code == 200

    os.kill(second, signal.SIGTERM)
    wait_for(lambda: not alive(second))
    assert post(server, SHORT).status_code == 200  # never a 503 from one that is still starting
    wait_for(lambda: len({*facts(server)["frontend_pids"]} - {first, second}) == 2)


def test_an_engine_that_cannot_be_restarted_is_fatal(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with serving(folder, *ONE_SLOT) as server, stream(server, ENDLESS) as events:
        pids = server.pids()
        (folder / "model.safetensors").unlink()
        os.kill(facts(server)["engine_pid"], signal.SIGKILL)
        *_, last = events

        assert server.process.wait(60) == 1
        for said in (last["error"]["message"], server.log.splitlines()[-1]):
            assert "cannot be restarted" in said
            assert "model.safetensors" in said
        server.assert_nothing_is_left(pids)


def test_an_engine_that_dies_in_its_first_load_is_fatal(tiny_model, slow_load):
    with starting(tiny_model, env=slow_load) as server:
        os.kill(server.child("worker"), signal.SIGKILL)

        assert server.process.wait(60) == 1
        assert server.log == "saltern: error: The engine was killed by SIGKILL while loading.\n"


def test_a_killed_launcher_leaves_nothing_while_loading_or_serving(tiny_model, slow_load):
    port = free_port()
    with starting(tiny_model, "--port", port, env=slow_load) as server:
        server.child("worker")
        assert health(f"http://127.0.0.1:{port}") == 503
        pids = server.pids()
        server.process.kill()
        server.assert_nothing_is_left(pids)

    with serving(tiny_model, *ONE_SLOT, "--port", port, start_new_session=True) as server:
        (directory,), pids = server.temporary.iterdir(), server.pids()
        assert directory.stat().st_mode & 0o777 == 0o700
        with stream(server, ENDLESS) as events, pytest.raises(httpx.TransportError):
            os.kill(server.child("worker"), signal.SIGSTOP)
            os.killpg(server.process.pid, signal.SIGKILL)
            list(events)
        server.assert_nothing_is_left(pids)
    socket.create_server(("127.0.0.1", port)).close()


def test_sigterm_lets_open_requests_finish_even_through_a_restart(tiny_model, undisturbed):
    with serving(tiny_model, *ONE_SLOT, "--shutdown-timeout", 600) as server:
        pids, engine = server.pids(), server.child("worker")
        with stream(server, LONG) as events:
            os.kill(engine, signal.SIGSTOP)  # so that the request stays open
            server.process.terminate()
            wait_for(lambda: "Stopping" in server.log)
            server.process.terminate()

            assert (health(server.url), post(server, SHORT).status_code) == (503, 503)
            with suppress(ProcessLookupError):
                os.kill(engine, signal.SIGKILL)
            assert texts(events) == undisturbed

        assert server.process.wait(60) == 0
        assert not any(map(alive, pids))
        assert not any(server.temporary.iterdir())


@pytest.mark.parametrize(("number", "timeout_s"), [(signal.SIGTERM, 0.2), (signal.SIGINT, 600)])
def test_the_deadline_or_a_second_ctrl_c_ends_open_requests(tiny_model, number, timeout_s):
    flags = (*ONE_SLOT, "--shutdown-timeout", timeout_s)
    with serving(tiny_model, *flags, process_group=0) as server, stream(server, ENDLESS) as events:
        os.killpg(server.process.pid, number)  # as a terminal does
        if number == signal.SIGINT:
            wait_for(lambda: "Stopping" in server.log)
            os.killpg(server.process.pid, number)
        *_, last = events

        assert "shut down" in last["error"]["message"]
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
        assert "Restarting" not in server.log


@pytest.mark.parametrize("prefix", [(), FIRST_PROCESS], ids=["ordinary", "first process"])
def test_sigterm_while_loading_exits_cleanly(tiny_model, slow_load, prefix):
    if prefix and not (shutil.which("unshare") and subprocess.call([*prefix, "true"]) == 0):
        pytest.skip("needs process namespaces")
    with starting(tiny_model, env=slow_load, prefix=prefix) as server:
        server.child("worker")
        pids = server.pids()
        os.kill(pids[1] if prefix else pids[0], signal.SIGTERM)

        assert server.process.wait(60) == 0
        assert server.log == ""
        server.assert_nothing_is_left(pids)
