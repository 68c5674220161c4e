"""Keys, tenants, TLS and stalled clients, on a server with two frontends."""

import asyncio
import os
import signal
import subprocess
import sys
import threading

import grpc
import pytest

from saltern.contracts.openengine import schema
from saltern.frontends.grpc import GrpcServer, reflection
from tests.certificates import make_certificate, needs_openssl
from tests.grpc_api.client import ENDLESS, PROMPT, Client, Code, collect, refused
from tests.launch.commands import alive, command_line, saltern, wait_for
from tests.tiny import make_tiny_encoder

pytestmark = needs_openssl

FOR_OPERATORS = {"GetKvEventSources", "SubscribeKvEvents", "LoadLora", "UnloadLora"}
TENANTS = '[tenants.acme]\nkey = "acme-key"\nmax_requests = 1\n[tenants.bolt]\nkey = "bolt-key"\n'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    make_certificate(folder)
    (folder / "tenants.toml").write_text(TENANTS)
    return folder


@pytest.fixture(scope="module")
def node(fleet, folder):
    return fleet.serve(
        *("--api-key", "api-key", "--admin-key", "admin-key", "--tenants", folder / "tenants.toml"),
        *("--ssl-certfile", folder / "cert", "--ssl-keyfile", folder / "key"),
        *("--frontends", 2, "--client-timeout", 3),
    ).ready()


@pytest.fixture(scope="module")
def connect(node, folder):
    return lambda key=None: Client(node.grpc, key, (folder / "cert").read_bytes())


def status(client, path):
    try:
        next(client.channel.unary_stream(path)(b"", metadata=client.headers, timeout=90))
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


def test_every_method_but_health_needs_its_key(connect):
    paths = {name: method.path for name, method in schema.METHODS.items()}
    paths |= {path: path for path in reflection.PATHS}
    closed = (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED)

    def refusals(key):
        client = connect(key)
        found = {name: status(client, path) for name, path in paths.items()}
        return {name: code for name, code in found.items() if code in closed}

    for key in (None, "wrong"):
        assert refusals(key) == dict.fromkeys(paths.keys() - {"Health"}, Code.UNAUTHENTICATED)
    for key in ("api-key", "acme-key"):
        assert refusals(key) == dict.fromkeys(FOR_OPERATORS, Code.PERMISSION_DENIED)
    assert refusals("admin-key") == {}
    assert connect().serving()
    assert connect()("GetLoad", headers=[("x-api-key", "api-key")]).total_kv_blocks
    with refused(Code.UNAUTHENTICATED):
        connect()("Health", include_inference_probe=True)
    with refused(Code.PERMISSION_DENIED):
        connect("api-key")("Abort", all_requests={})


def test_plain_text_is_not_served_beside_tls(node):
    with refused(Code.UNAVAILABLE):
        Client(node.grpc).serving()


def test_tenants_share_no_blocks_and_events_name_them(connect, node):
    def cached(key):
        result = connect(key).generate(prompt=PROMPT, stopping={"max_tokens": 1})
        return result.last.usage.cached_prompt_tokens

    assert [cached(key) for key in ("acme-key", "acme-key", "bolt-key", "api-key")] == [0, 16, 0, 0]
    events = next(connect("admin-key")("SubscribeKvEvents", include_snapshot=True)).batch.events
    keys = {tuple(each.block_stored.extra_keys[0].values) for each in events[1:]}
    assert keys == {("acme", ""), ("bolt", ""), ()}
    assert "tenant=acme" in node.log and "acme-key" not in node.log


def test_ids_are_a_tenants_own_and_known_to_every_frontend(connect):
    """The system gives each connection to either frontend."""
    acmes, bolt = [connect("acme-key") for _ in range(12)], connect("bolt-key")
    assert len({each("GetServerInfo").instance_id for each in acmes}) == 1
    queued = acmes[0].accepted(request_id="first", **ENDLESS)
    for owner, other in zip(acmes, [*acmes[1:], connect("admin-key")], strict=True):
        stream = owner.accepted(request_id="mine", prompt="Waits for the tenant's one place")
        with refused(Code.NOT_FOUND):
            bolt("Abort", request_id="mine")
        assert other("Abort", request_id="mine").status == schema.AbortStatus.ABORTED
        assert collect(stream).finished().reason == schema.FinishReason.CANCELLED
    for each in acmes:
        assert each("Abort", request_id="mine").status == schema.AbortStatus.ALREADY_FINISHED
        with refused(Code.ALREADY_EXISTS):
            each.generate(request_id="first", prompt="Again")
    assert bolt.generate(request_id="first", prompt="Mine too").ids()
    queued.cancel()
    wait_for(bolt.is_idle)


def test_clients_that_stall_are_dropped(connect, node):
    client, never = connect("api-key"), threading.Event()
    path = schema.METHODS["Generate"].path
    silent = client.channel.stream_stream(path)(iter(never.wait, True), metadata=client.headers)
    wordy = ENDLESS | {"response": {"output_candidates": {"top_n": 20}}}
    unread = client.accepted(request_id="unread", **wordy)
    with refused(Code.CANCELLED, "sent no whole request"):
        next(silent)
    never.set()
    wait_for(lambda: "request_id=unread" in node.log)
    wait_for(client.is_idle)
    with refused(Code.CANCELLED, "read nothing"):
        list(unread)


def test_a_frontend_that_is_told_to_leave_finishes_its_calls(connect, node):
    stream = connect("api-key").accepted(request_id="last", **ENDLESS | {"sampling": {}})
    frontends = [pid for pid in node.pids() if "processes.frontend" in command_line(pid)]
    for pid in frontends:
        os.kill(pid, signal.SIGTERM)
    assert len(frontends) == 2 and len(collect(stream).ids()) == 500
    wait_for(lambda: not any(map(alive, frontends)))
    client = connect("api-key")
    wait_for(lambda: status(client, schema.METHODS["GetLoad"].path) == Code.OK)
    assert "Traceback" not in node.log


def test_a_missing_extra_is_named(tiny_model):
    program = "import sys, runpy; sys.modules['grpc'] = None"
    program += "; runpy.run_module('saltern', None, '__main__')"
    command = [sys.executable, "-c", program, "serve", tiny_model, "--port=0", "--grpc-port=0"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert ended.returncode == 1 and 'pip install ".[grpc]"' in ended.stderr


def test_only_health_answers_while_the_model_loads():
    def ask(client):
        assert client("Health").state == schema.HealthState.STARTING and not client.serving()
        with refused(Code.UNAVAILABLE, "loading"):
            client.generate(prompt="Early")

    async def main():
        server = GrpcServer()
        port = await server.start("127.0.0.1", 0)
        try:
            await asyncio.to_thread(ask, Client(f"127.0.0.1:{port}"))
        finally:
            await server.stop(0)

    asyncio.run(main())


def test_an_encoder_is_refused_at_the_start(tmp_path):
    ended = saltern("serve", make_tiny_encoder(tmp_path), "--port", 0, "--grpc-port", 0)
    assert ended.returncode == 1 and "--grpc-port needs a model that generates" in ended.stderr
