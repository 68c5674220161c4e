"""The frame around the tabs: starting, keys, themes and the keyboard."""

import gc

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from saltern.frontends.http import ServerContext, create_app
from saltern.frontends.http.gate import Gate
from tests.console.chatting import ask, button, enter_key, message_box, set_up
from tests.http.serving import run_app

CONTRASTS = """async (pairs) => {
  const { resolveColor } = await import("./console/shell/theme.js");
  const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
  const luminance = (name) => {
    const [r, g, b] = resolveColor(`--${name}`).match(/\\d+/g).map((c) => linear(c / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  return pairs.map((pair) => pair.map(luminance)).map(([a, b]) => Math.max(a / b, b / a));
}"""


@pytest.fixture
def gate():
    thresholds = gc.get_threshold()
    yield Gate()
    gc.set_threshold(*thresholds)


def test_it_waits_for_the_model(visit, served, gate):
    with run_app(gate) as server:
        page = visit(server, hurry=True)
        expect(page.get_by_role("heading", name="The model is loading.")).to_be_visible()
        gate.open(ServerContext(model=served))
        expect(message_box(page)).to_be_focused()


def test_keys_are_asked_for_kept_by_the_tab_and_forgotten(visit, served):
    """Under a path prefix, and by a host name that is not loopback's."""
    app = FastAPI()
    app.mount("/llm", create_app(ServerContext(model=served, api_key="clé🔑", admin_key="boss")))
    with run_app(app) as server:
        page = visit(server, "llm/", host="saltern.test")
        enter_key(page, "API key", "guess")
        expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
        enter_key(page, "API key", "clé🔑")
        set_up(page, max_tokens=2)
        page.reload()
        assert ask(page, "Hi")["max_tokens"] == 2
        expect(page.locator(".figures")).to_contain_text("2 tokens")

        page.get_by_role("tab", name="Cache").click()
        button(page, "Enter the admin key").click()
        enter_key(page, "Admin key", "clé🔑")
        expect(page.get_by_role("dialog")).to_contain_text("not an API key")
        with page.expect_response(lambda reply: "/llm/kv_cache" in reply.url and reply.ok):
            enter_key(page, "Admin key", "boss")
        assert page.context.storage_state() == {"cookies": [], "origins": []}

        button(page, "Forget keys").click()
        button(page, "Forget").click()
        expect(page.get_by_label("API key")).to_be_focused()
        assert "boss" not in page.evaluate("JSON.stringify(sessionStorage)")


def test_a_key_that_is_withdrawn_loses_no_message(visit, served, tmp_path):
    tenants = tmp_path / "tenants.toml"
    tenants.write_text('[tenants]\nacme.key = "old"')
    context = ServerContext(model=served, tenants=tenants)
    with run_app(create_app(context)) as server:
        page = visit(server)
        with page.expect_response("**/v1/models"):
            enter_key(page, "API key", "old")
        set_up(page, max_tokens=2)
        message_box(page).fill("Hi")
        tenants.write_text('[tenants]\nacme.key = "new"')
        context.reload_tenants()
        page.keyboard.press("Enter")
        expect(page.get_by_text("no longer takes your key")).to_be_visible()
        enter_key(page, "API key", "new")
        expect(page.locator(".figures")).to_contain_text("2 tokens")


def test_tabs_and_themes(visit, server):
    page = visit(server, color_scheme="dark")
    message_box(page).fill("A draft")
    page.get_by_role("tab", name="Chat").focus()
    for key, name in (("ArrowLeft", "Cache"), ("ArrowLeft", "Live"), ("Home", "Chat")):
        page.keyboard.press(key)
        expect(page.get_by_role("tab", name=name, selected=True)).to_be_focused()
        expect(page.get_by_role("tabpanel")).to_have_accessible_name(name)
    expect(message_box(page)).to_have_value("A draft")

    inks = ("text", "muted", "accent", "good", "warning", "danger")
    pairs = [(ink, ground) for ink in inks for ground in ("page", "surface", "sunken")]
    pairs += [(ink, f"{ink}-soft") for ink in ("accent", "warning", "danger")]
    pairs += [("on-accent", "accent")]
    for theme, other in (("dark", "light"), ("light", "dark")):
        expect(page.locator("html")).to_have_css("color-scheme", theme)
        ratios = page.evaluate(CONTRASTS, pairs)
        assert [pair for pair, ratio in zip(pairs, ratios, strict=True) if ratio < 4.5] == []
        button(page, f"Use the {other} theme").click()
        if other == "light":
            page.reload()
    page.emulate_media(color_scheme="light")  # back on the system's theme, it follows the system
    expect(page.locator("html")).to_have_css("color-scheme", "light")
