"""The Live tab, in Chromium, on real servers."""

import json
import logging
import os
import re
import signal

import pytest
from playwright.sync_api import expect

from saltern.contracts.state.board import Board
from tests.fleet.nodes import Fleet
from tests.http.serving import COMPLETIONS, JSON, serve

PHONE = {"width": 360, "height": 700}
TENANT = '<b>"} 7\n\\n\r\u2028\u202e'
SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""
# Each step is [seconds, tokens generated in all, cumulative counts of first tokens], or null.
HISTORY = """async steps => {
    const {History} = await import("/console/live/history.js");
    const {readMetrics} = await import("/console/live/reading.js");
    const history = new History();
    for (const step of steps) {
        if (step === null) { history.interrupt(); continue; }
        const [seconds, tokens, counts = [0, 0, 0]] = step;
        const text = [
            'saltern_engine_up{model_name="m"} 1.0',
            `saltern_generation_tokens_total{model_name="m"} ${tokens}`,
            ...["1.0", "2.0", "+Inf"].map((le, at) =>
                `saltern_time_to_first_token_seconds_bucket{le="${le}"} ${counts[at]}`),
        ].join("\\n");
        history.add(1000 * seconds, "healthy", tokens === null ? null : readMetrics(text));
    }
    return history.points;
}"""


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


def test_what_is_worked_out_from_readings(visit, server):
    page = visit(server, "#live")

    def values(name, *steps):
        return [point.get(name) for point in page.evaluate(HISTORY, steps)]

    assert values("generated", [0, 500], [2, 520], [3, 520]) == [None, 10, 0]
    # A new server, an unreachable one, a hidden page and a clock set back: none gives a spike.
    assert values("generated", [0, 500], [1, 7], [2, 9]) == [None, None, 2]
    assert values("generated", [0, 0], [1, None], [2, 900], [3, 901]) == [None, None, None, 1]
    assert values("generated", [0, 0], None, [1, 900], [2, 901]) == [None, None, 1]
    assert values("generated", [9, 0], [1, 900], [2, 901]) == [None, 1]
    # Earlier requests do not count, and the latest only for ten seconds.
    waits = [[0, 0, [50, 50, 50]], [1, 0, [51, 53, 54]], [11, 0, [51, 53, 54]]]
    assert values("firstToken50", *waits) == [None, 1.5, None]
    assert values("firstToken99", *waits) == [None, 2, None]
    assert len(values("time", *([10 * index, 0] for index in range(200)))) == 91  # 15 minutes

    board = Board()
    messages = [board.health().detail]
    board.record_death("crash", "it failed while loading.")
    messages.append(board.health().detail)
    board.update(phase="ready", draining=True)
    messages += [board.health().detail, "The model is loading.", "Something else."]
    read = """async messages => {
        const {readFailure} = await import("/console/live/reading.js");
        return messages.map(message => readFailure({status: 503, message}).state);
    }"""
    states = ["loading", "restarting", "stopping", "loading", "unhealthy"]
    assert page.evaluate(read, messages) == states


def test_it_charts_what_happened_on_another_tab_and_leaves_no_trace(visit, server, caplog):
    page = visit(server, "#chat", viewport=PHONE)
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
    page.wait_for_timeout(1200)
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
        page = visit(server, "#live")
        page.get_by_label("API key").fill("a")
        page.keyboard.press("Enter")
        expect(tile(page, "Tokens/s").get_by_text("7 generated in all", exact=True)).to_be_visible()
        expect(page.locator(".live .literal")).to_have_text(r'"<b>\"} 7\n\\n\r\u{2028}\u{202e}"')
        expect(tile(page, "Restarts")).to_have_count(0)

        page.get_by_role("button", name="See the whole server").click()
        page.get_by_label("Admin key", exact=True).fill("admin")
        page.keyboard.press("Enter")
        expect(tile(page, "Restarts")).to_be_visible()
        # The totals are higher than the tenant's, and that step is no traffic.
        expect(plot(page, "Generation")).to_have_accessible_name(re.compile(r"highest 0\."))
    expect(state(page)).to_have_text("Unreachable")
    expect(tile(page, "Running")).to_contain_text("\N{EN DASH}")


def test_an_engines_restart_and_a_routers_engines(visit, tiny_model):
    pytest.importorskip("grpc")
    with Fleet(tiny_model) as fleet:
        keyed = ("--admin-key", "admin")
        first, second = fleet.serve(*keyed), fleet.serve(*keyed)
        router = fleet.route("--engine", first.ready().grpc, second.ready().grpc, *keyed)

        page = visit(first, "#live")
        expect(tile(page, "Restarts")).to_contain_text("0")
        pid = first.http.get("/server_info", headers={"x-api-key": "admin"}).json()["engine_pid"]
        os.kill(pid, signal.SIGSTOP)
        expect(state(page)).to_have_text("Stuck")
        os.kill(pid, signal.SIGKILL)
        expect(tile(page, "Restarts")).to_contain_text("1")
        expect(plot(page, "Queue").locator(".live-restart")).to_have_count(1)
        expect(plot(page, "Queue").locator(".live-outage")).not_to_have_count(0)

        page.goto(f"{router.ready().url}/#live")
        page.get_by_role("button", name="Enter the admin key").click()
        page.get_by_label("Admin key", exact=True).fill("admin")
        page.keyboard.press("Enter")
        engines = page.get_by_role("region", name="Engines")
        expect(engines).to_contain_text("2 of 2 up")
        second.kill()
        generate(router, 5)
        cells = [
            engines.get_by_role("row", name=each.grpc).get_by_role("cell")
            for each in (first, second)
        ]
        expect(cells[0]).to_have_text(["Aggregated", "Up", "0", "0", "0%", "0", "1", "0"])
        expect(cells[1].nth(1)).to_contain_text("Down")
        assert "GET /nodes/status" not in router.log

        page.get_by_role("tab", name="Cache").click()
        expect(page.get_by_text("A router has no cache of its own")).to_be_visible()
