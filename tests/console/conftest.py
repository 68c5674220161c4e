"""One Chromium for each test file, and pages on which any error fails the test."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from saltern import LLM
from tests.http.serving import NAME, SLOTS, serve

PATIENCE_MS = 60_000
# Chromium calls no host of its own accord, and this name is ours without being loopback's.
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP saltern.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


# Not for the session: Playwright keeps an event loop running, beside which asyncio.run fails.
@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("the console's tests need Chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def visit(browser):
    """`visit(server, "#live", **options)` opens a page in a new Playwright context."""
    contexts, faults = [], []

    def on_console(message):
        # Chromium logs each refused or failed call as an error. Only our files must load.
        refused = message.text.startswith("Failed to load resource")
        if message.type == "error" and (not refused or "/console/" in message.location["url"]):
            faults.append(f"{message.text} ({message.location['url']})")

    def visit(server, path="", *, host="127.0.0.1", **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("console", on_console)  # which is also told of each violation of the policy
        page.on("pageerror", lambda error: faults.append(error.stack or error.message))
        page.goto(f"http://{host}:{server.port}/{path}")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture(scope="session")
def served(tiny_model):
    with LLM(tiny_model, served_model_name=NAME, max_num_seqs=SLOTS, threads=1) as llm:
        yield llm.served


@pytest.fixture(scope="module")
def server(served):
    with serve(served) as server:
        yield server
