"""The Live tab, in Chromium, on real servers."""

import json
import logging
import os
import re
import signal
import socket

import pytest
from playwright.sync_api import expect

from tests.console.chatting import PHONE, SET_HIDDEN, button, enter_key
from tests.fleet.nodes import Fleet
from tests.http.serving import COMPLETIONS, JSON, serve, wait_until

TENANT = '<b>"} 7\n\\n\r\u2028\u202e'


def tile(page, label):
    return page.locator(".live-tiles > div").filter(has=page.get_by_text(label, exact=True))


def plot(page, title):
    return page.get_by_role("region", name=title, exact=True).get_by_role("img")


def state(page):
    return page.locator(".live-state")


def after_samples(page, count):
    for _ in range(count):
        page.wait_for_event("response", lambda response: response.url.endswith("/metrics"))


def generate(server, tokens, key=""):
    body = {"prompt": "Hello", "max_tokens": tokens, "ignore_eos": True}
    headers = {**JSON, "x-api-key": key}
    server.http.post(COMPLETIONS, content=json.dumps(body), headers=headers).raise_for_status()


def test_it_charts_what_happened_on_another_tab_and_leaves_no_trace(visit, server, caplog):
    page = visit(server, "#chat", hurry=True, viewport=PHONE)
    after_samples(page, 1)
    generate(server, 30)
    caplog.set_level(logging.INFO, "saltern.requests")
    before = server.http.get("/metrics").text
    after_samples(page, 2)
    assert server.http.get("/metrics").text == before
    assert not re.search("/health|/metrics", caplog.text)

    page.get_by_role("tab", name="Live").click()
    expect(state(page)).to_have_text("Healthy")
    for title in ("Generation", "Prompts", "Time to first token", "Time per token"):
        expect(plot(page, title)).to_have_accessible_name(re.compile(r"highest [\d.]*[1-9]"))

    page.evaluate(SET_HIDDEN, True)
    plot(page, "Queue").press("Home")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    expect(page.locator("#announcer")).to_contain_text("Running 0, Waiting 0")
    expect(page.locator(".live-cursor path")).to_have_count(6)
    assert page.get_by_role("tabpanel").evaluate("it => it.scrollWidth <= it.clientWidth")
    page.evaluate("new Promise(done => setTimeout(done, 300))")  # after any pause of the page's
    assert asked == []

    server.post("/sleep").raise_for_status()
    try:
        page.evaluate(SET_HIDDEN, False)
        expect(state(page)).to_have_text("Asleep")
    finally:
        server.post("/wakeup").raise_for_status()


def test_a_tenant_sees_its_own_requests_and_the_admin_all(visit, served, tmp_path):
    tenants = tmp_path / "tenants.toml"
    tenants.write_text(f'[tenants]\nother.key = "b"\n{json.dumps(TENANT)}.key = "a"\n')
    with serve(served, tenants=tenants, admin_key="admin") as server:
        generate(server, 7, "a")
        generate(server, 20, "b")
        page = visit(server, "#live", hurry=True)
        enter_key(page, "API key", "a")
        expect(tile(page, "Tokens/s").get_by_text("7 generated in all", exact=True)).to_be_visible()
        expect(page.locator(".live .literal")).to_have_text(r'"<b>\"} 7\n\\n\r\u{2028}\u{202e}"')
        expect(tile(page, "Restarts")).to_have_count(0)

        page.get_by_role("button", name="See the whole server").click()
        enter_key(page, "Admin key", "admin")
        expect(tile(page, "Restarts")).to_be_visible()
        # The totals are higher than the tenant's, and that step is no traffic.
        expect(plot(page, "Generation")).to_have_accessible_name(re.compile(r"highest 0\."))
    expect(state(page)).to_have_text("Unreachable")
    expect(tile(page, "Running")).to_contain_text("\N{EN DASH}")


def test_a_restart_a_routers_engines_and_stopping_under_an_open_page(visit, tiny_model):
    pytest.importorskip("grpc")
    with Fleet(tiny_model) as fleet, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        absent = f"127.0.0.1:{deaf.getsockname()[1]}"
        flags = ("--admin-key", "admin", "--shutdown-timeout", 600)  # longer than `stop` waits
        engine = fleet.serve(*flags, "--hang-timeout", 600)
        router = fleet.route("--engine", absent, *flags)
        for node in (engine, router):
            node.ready().http.headers["x-api-key"] = "admin"

        page = visit(engine, "#live", hurry=True)
        expect(tile(page, "Restarts")).to_contain_text("0")
        pid = engine.http.get("/server_info").json()["engine_pid"]
        os.kill(pid, signal.SIGSTOP)
        expect(state(page)).to_have_text("Stuck")
        os.kill(pid, signal.SIGKILL)
        expect(tile(page, "Restarts")).to_contain_text("1")
        expect(plot(page, "Queue").locator(".live-restart")).to_have_count(1)
        expect(plot(page, "Queue").locator(".live-outage")).not_to_have_count(0)
        page.get_by_role("tab", name="Cache").click()
        button(page, "Enter the admin key").click()
        enter_key(page, "Admin key", "admin")
        expect(page.locator(".cache .badge")).to_have_text("Live")
        wait_until(lambda: engine.http.get("/health").is_success)

        routed = visit(router, "#live", hurry=True)
        expect(routed.get_by_text("The router is waiting for an engine.")).to_be_visible()
        router.http.post("/nodes/add", json={"url": engine.grpc}).raise_for_status()
        button(routed, "Enter the admin key").click()
        enter_key(routed, "Admin key", "admin")
        engines = routed.get_by_role("region", name="Engines")
        expect(engines).to_contain_text("1 of 2 up")
        generate(router, 5)
        up, down = (
            engines.get_by_role("row", name=address).get_by_role("cell")
            for address in (engine.grpc, absent)
        )
        expect(up).to_have_text(["Aggregated", "Up", "0", "0", "0%", "0", "1", "0"])
        expect(down.nth(1)).to_contain_text("Down")
        assert "GET /nodes/status" not in router.log

        assert engine.stop() == 0
        expect(page.locator(".cache .badge")).to_have_text("Reconnecting")
        expect(engines).to_contain_text("0 of 2 up")
        routed.get_by_role("tab", name="Cache").click()
        expect(routed.get_by_text("A router has no cache of its own")).to_be_visible()
        assert router.stop() == 0
