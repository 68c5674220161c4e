"""Puts the gRPC server, and a router, in front of a `Site`."""

import asyncio
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from saltern.contracts.options import RouteOptions
from saltern.contracts.sampling import SamplingParams
from saltern.frontends.grpc import GrpcServer
from saltern.frontends.http import ServerContext
from saltern.frontends.served import ServedModel
from saltern.transport.remote.client import RemoteEngine
from saltern.transport.resuming import ResumingEngine
from saltern.transport.routing.client import RoutingEngine
from tests.transport.hosting import DEADLINE_S


@contextmanager
def remote_client(site, kind):
    """A RemoteEngine, or a RoutingEngine with one engine."""
    with ExitStack() as stack:
        on_loop = stack.enter_context(_loop_on_a_thread())
        engine, server = ResumingEngine(site.path, site.board), GrpcServer()
        stack.callback(engine.close)
        address = f"127.0.0.1:{on_loop(server.start('127.0.0.1', 0))}"
        stack.callback(lambda: on_loop(server.stop(0)))
        model = ServedModel(
            name="m",
            engine=engine,
            control=engine,
            monitor=site.board,
            info=replace(site.info, block_size=16, max_model_len=512),
            tokenizer=None,  # between two salterns, only tokens travel
            chat_template=None,
            defaults=SamplingParams(),
        )
        server.open(ServerContext(model=model))
        if kind is RemoteEngine:
            yield RemoteEngine(address)
        else:
            client = RoutingEngine(RouteOptions(engine=[address], failover_timeout=0.1))
            stack.callback(lambda: on_loop(client.aclose()))
            on_loop(client.start())
            yield client


@contextmanager
def _loop_on_a_thread():
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield lambda call: asyncio.run_coroutine_threadsafe(call, loop).result(DEADLINE_S)
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
