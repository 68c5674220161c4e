"""What needs a server inside the test's own process: another host name, or a late engine."""

import asyncio
import threading
from contextlib import aclosing
from dataclasses import replace

import pytest

from saltern import LLM
from saltern.contracts.limits import MAX_BODY_BYTES
from saltern.contracts.openengine import schema
from saltern.frontends.allowance import MAX_HELD_BYTES
from saltern.frontends.grpc import GrpcServer
from saltern.frontends.http import ServerContext
from tests.grpc_api.client import PROMPT, Client, Code, refused
from tests.launch.commands import wait_for


@pytest.fixture(scope="module")
def model(tiny_model):
    parsers = {"tool_call_parser": "qwen3", "reasoning_parser": "deepseek-r1"}
    with LLM(tiny_model, threads=1, role="prefill", kv_session_timeout=600, **parsers) as llm:
        yield llm.served


def serve(ask, **context):
    async def main():
        server = GrpcServer()
        client = Client(f"127.0.0.1:{await server.start('127.0.0.1', 0)}")
        try:
            server.open(ServerContext(**context))
            await asyncio.to_thread(ask, client)
        finally:
            await server.stop(0)

    asyncio.run(main())


def test_the_parsers_are_named_as_the_formats_that_they_read(model):
    def ask(client):
        info = client("GetModelInfo", model=model.name)
        assert (info.tool_call_parser, info.reasoning_parser) == ("hermes", "think")

    serve(ask, model=model)


def test_a_server_that_others_can_reach_has_no_operator_without_a_key(model):
    def ask(client):
        assert client.generate(prompt=PROMPT).last.HasField("prefill_ready")
        for name, fields in (("GetKvEventSources", {}), ("Abort", {"all_requests": {}})):
            with refused(Code.PERMISSION_DENIED, "--admin-key"):
                client(name, **fields)
        with refused(Code.PERMISSION_DENIED, "--admin-key"):
            next(client("SubscribeKvEvents"))

    serve(ask, model=model, host="0.0.0.0")  # the socket is on loopback all the same


def test_a_session_is_freed_if_its_caller_leaves_as_it_is_sent(model):
    """The engine has delivered the session by then, so only the frontend can free it."""
    made, left = threading.Event(), threading.Event()

    class Late:
        load = staticmethod(model.engine.load)

        async def generate(self, request):
            async with aclosing(model.engine.generate(request)) as deltas:
                accepted, last = [delta async for delta in deltas]
            yield accepted
            made.set()
            left.wait(60)  # it holds up the loop, which so learns nothing before it writes
            yield last

    def ask(client):
        before = client("GetLoad").active_kv_sessions
        stream = client("Generate", prompt=PROMPT)
        assert made.wait(60)
        assert model.monitor.statistics().load.kv_sessions == before + 1
        stream.cancel()
        threading.Timer(0.3, left.set).start()
        wait_for(lambda: client("GetLoad").active_kv_sessions == before)

    serve(ask, model=replace(model, engine=Late()))


@pytest.mark.parametrize("name", ["Generate", "Health"])
def test_slow_uploads_share_a_bound_and_hold_up_no_small_request(model, name):
    def ask(client):
        upload = client.channel.stream_stream(schema.METHODS[name].path)
        for _ in range(2):  # the second time shows that the room was given back
            never, most = threading.Event(), MAX_HELD_BYTES // MAX_BODY_BYTES
            slow = [upload(iter(never.wait, True)) for _ in range(most + 2)]
            try:
                wait_for(lambda slow=slow: sum(each.done() for each in slow) == 2)
                assert client.generate(prompt=PROMPT).last.HasField("prefill_ready")
                assert client.serving()
                assert [each.code() for each in slow if each.done()] == [
                    Code.RESOURCE_EXHAUSTED
                ] * 2
            finally:
                never.set()
            assert sum(each.code() == Code.INVALID_ARGUMENT for each in slow) == most

    serve(ask, model=model)
