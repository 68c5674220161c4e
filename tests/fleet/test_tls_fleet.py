"""A fleet with TLS on every hop, whose engines register themselves and have small caches."""

import os
import signal
import ssl
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest

from saltern import Router
from saltern.contracts.options import ProxyOptions, ServerOptions
from saltern.launch.listening.registering import Registration
from saltern.transport.remote import link
from tests.certificates import make_certificate, needs_openssl
from tests.engine.rig import Answer, make_prompt, make_request
from tests.fleet.relay import Relay
from tests.launch.commands import wait_for
from tests.transport.hosting import collect, run

pytestmark = needs_openssl

KEY = "operators-only"


@pytest.fixture(scope="module")
def site(fleet, tmp_path_factory):
    """The router reaches the first engine at its own port, and the second through a relay."""
    folder = tmp_path_factory.mktemp("tls")
    make_certificate(folder)
    cert, key = str(folder / "cert"), str(folder / "key")
    options = {"port": 0, "model": fleet.model, "admin_key": KEY}
    router = fleet.enter_context(
        Router(**options, ssl_certfile=cert, ssl_keyfile=key, engine_ca_file=cert)
    )
    relay = fleet.enter_context(closing(Relay()))
    flags = ("--ssl-certfile", cert, "--ssl-keyfile", key, "--admin-key", KEY)
    flags += ("--proxy-url", router.address, "--kv-cache-size", "512KiB")
    engines = [
        fleet.serve(*flags, *more, env={"SSL_CERT_FILE": cert})
        for more in ((), ("--proxy-advertise", f"grpcs://{relay.address}"))
    ]
    relay.target = int(engines[1].grpc.rpartition(":")[2])
    addresses = [f"grpcs://{engines[0].grpc}", f"grpcs://{relay.address}"]
    for engine in engines:
        wait_for(lambda engine=engine: "Registered with" in engine.ready().log)
    trust = ssl.create_default_context(cafile=cert)
    http = fleet.enter_context(
        httpx.Client(verify=trust, headers={"x-api-key": KEY}, timeout=60, trust_env=False)
    )
    return SimpleNamespace(**locals())


def secure(engine):
    return engine.url.replace("http:", "https:")


def statuses(site):
    """In the order of `site.engines`."""
    found = {node.address: node for node in site.router.nodes()}
    return [found[address] for address in site.addresses]


def cached(site, url, prompt):
    reply = site.http.post(f"{url}/v1/completions", json={"prompt": prompt, "max_tokens": 1})
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_engines_register_and_serve_over_tls(site):
    table = site.http.get(f"{site.router.address}/nodes/status").json()

    assert {name: node["up"] for name, node in table.items()} == dict.fromkeys(site.addresses, True)
    prompt = make_prompt(40, seed=1)
    assert [cached(site, site.router.address, prompt) for _ in range(2)] == [0, 32]


def test_an_engine_that_nobody_vouches_for_is_not_used(site):
    with Router([site.addresses[0], site.engines[1].grpc], **site.options) as router:
        unknown, plain = router.nodes()

    assert not unknown.up and "CERTIFICATE_VERIFY_FAILED" in unknown.detail
    assert not plain.up


def test_an_engine_on_every_interface_registers_its_address_towards_the_router(site):
    """The engine itself stays on loopback, which is also its way to this router."""
    port = int(site.engines[0].grpc.rpartition(":")[2])
    server = ServerOptions(host="0.0.0.0", grpc_port=port, admin_key=KEY, ssl_certfile=site.cert)

    with Router(**site.options, engine_ca_file=site.cert) as router:
        proxy = ProxyOptions(proxy_url=router.address)
        with closing(Registration(proxy, server, "aggregated", "0.0.0.0")) as registration:
            registration.start()
            wait_for(lambda: [node.address for node in router.nodes() if node.up])
            assert [node.address for node in router.nodes()] == site.addresses[:1]
        assert router.nodes() == []


def test_a_prefix_that_was_evicted_no_longer_draws_requests(site):
    """The first engine had more of it, so a router that missed the eviction would go there."""
    first, second = map(secure, site.engines)
    prompt = make_prompt(400, seed=2)
    cached(site, first, prompt)
    cached(site, second, prompt[:330])
    for seed in range(3, 9):  # 186 blocks, and it has 128
        cached(site, first, make_prompt(500, seed=seed))

    def index_is_true():
        held = [site.http.get(f"{url}/load").json()["cached_kv_blocks"] for url in (first, second)]
        return [node.cached_blocks for node in statuses(site)] == held

    wait_for(index_is_true)

    assert cached(site, site.router.address, prompt) == 320
    assert cached(site, first, prompt) == 0


def test_a_frozen_engine_loses_its_stream_and_rejoins_when_it_thaws(site, monkeypatch):
    request = make_request(20, n=4, max_tokens=480, temperature=0.9, seed=5, salt="frozen")
    pids = [engine.pids() for engine in site.engines]  # finding them would let the answer end

    async def freeze_in_mid_stream():
        stream = site.router.engine.generate(request)
        _, first = await anext(stream), await anext(stream)
        busy = [node.unfinished for node in statuses(site)].index(1)
        for pid in pids[busy]:
            os.kill(pid, signal.SIGSTOP)
        return busy, Answer([first, *[delta async for delta in stream]])

    with monkeypatch.context() as patch:
        for name, seconds in {"POLL_S": 0.2, "SILENCE_S": 1}.items():
            patch.setattr(link, name, seconds)
        try:
            busy, answer = run(freeze_in_mid_stream())
            assert (statuses(site)[busy].failures, statuses(site)[busy].up) == (1, False)
        finally:
            for engine in site.engines:
                engine.signal(signal.SIGCONT)

    wait_for(lambda: statuses(site)[busy].up)
    load = f"{secure(site.engines[busy])}/load"
    wait_for(lambda: site.http.get(load).json()["used_kv_blocks"] == 0)
    assert answer.exact() == run(collect(site.router.engine, request)).exact()
