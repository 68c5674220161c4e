"""Other ways to join a cluster, and the reasons for which a worker cannot."""

import json
import shutil
import signal
import socket

import pytest

from benchmarks.shared.process import free_port
from tests.dynamo.cluster import Process, cached, prompt, served_by
from tests.launch.commands import saltern


@pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not on PATH")
@pytest.mark.parametrize("events", ["zmq", "nats"])
def test_a_cluster_on_etcd(new_cluster, tmp_path, events):
    if events == "nats" and not shutil.which("nats-server"):
        pytest.skip("nats-server is not on PATH")
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    variables, port = {"ETCD_ENDPOINTS": clients}, free_port()
    if events == "nats":
        variables["NATS_SERVER"] = f"nats://127.0.0.1:{port}"
    with new_cluster(discovery="etcd", events=events, **variables) as cluster:
        etcd = ["etcd", f"--data-dir={tmp_path}", f"--initial-cluster=default={peers}"]
        etcd += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
        etcd += [f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"]
        cluster.start(Process, etcd)
        if events == "nats":
            nats = cluster.start(Process, ("nats-server", "--addr", "127.0.0.1", "--port", port))
            nats.wait_for(lambda: "Server is ready" in nats.log)
        frontend = cluster.frontend()
        first, second = cluster.worker(), cluster.worker("--log-format", "json")
        frontend.wait_until_it_uses(first, second)

        choices = frontend.ask("Hello", n=2, temperature=1, ignore_eos=True)["choices"]
        assert [choice["finish_reason"] for choice in choices] == ["length"] * 2
        holders = {None: second, "a": first, "b": second}
        for salt, worker in holders.items():
            frontend.teach(prompt(1000), worker, cache_salt=salt)
        for salt, worker in [*holders.items()] * 3:
            reply = frontend.ask(prompt(1000), cache_salt=salt)
            assert (served_by(reply), cached(reply)) == (worker.id, 192)
        first.kill()
        for _ in range(5):
            frontend.ask(prompt(1000), cache_salt="a")
        assert all(map(json.loads, second.log.splitlines()))


def test_a_missing_runtime_is_named_with_its_command(tiny_model):
    result = saltern("dynamo", tiny_model, "--discovery-backend", "file")
    assert result.returncode == 1
    assert 'pip install ".[dynamo]"' in result.stderr


def test_a_worker_that_cannot_reach_etcd_says_so_and_can_be_stopped(new_cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with new_cluster(discovery="etcd", ETCD_ENDPOINTS=url) as cluster:
            hasty = cluster.worker(ETCD_STARTUP_CONNECT_TIMEOUT_SECONDS="1")
            patient = cluster.worker()
            patient.wait_for(lambda: "etcd not reachable" in patient.log)
            patient.process.terminate()
            assert patient.process.wait(30) == -signal.SIGTERM
            assert hasty.process.wait(60) == 1
            assert "Cannot join Dynamo by --discovery-backend etcd" in hasty.log
