"""One Chromium for each test file, and pages on which any error fails the test."""

import shutil
from contextlib import contextmanager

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

# The page polls and retries once a second. It gets there sooner, and never gives up on a reply.
HURRY = """
const later = setTimeout;
window.setTimeout = (callback, ms) => later(callback, ms === 1000 ? 100 : ms);
AbortSignal.timeout = () => new AbortController().signal;
"""


# Not for the session: Playwright keeps an event loop running, beside which asyncio.run fails.
@pytest.fixture(scope="module")
def browser():
    # The shell builds no window for a page, which is most of what a page costs.
    names = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("the console's tests need Chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@contextmanager
def visiting(browser):
    contexts, faults = [], []

    def on_console(message):
        # Chromium logs each refused or failed call as an error. Only our files must load.
        refused = message.text.startswith("Failed to load resource")
        if message.type == "error" and (not refused or "/console/" in message.location["url"]):
            faults.append(f"{message.text} ({message.location['url']})")

    def visit(server, path="", *, host="127.0.0.1", hurry=False, **options):
        contexts.append(browser.new_context(reduced_motion="reduce", **options))
        page = contexts[-1].new_page()
        if hurry:
            page.add_init_script(HURRY)
        page.set_default_timeout(PATIENCE_MS)
        page.on("console", on_console)  # which is also told of each violation of the policy
        page.on("pageerror", lambda error: faults.append(error.stack or error.message))
        page.goto(f"http://{host}:{server.port}/{path}")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def visit(browser):
    """`visit(server, "#live", **options)` opens a page in a new Playwright context."""
    with visiting(browser) as visit:
        yield visit


@pytest.fixture(scope="module")
def page(browser, server):
    """One for all the tests of a file that only call the console's modules."""
    with visiting(browser) as visit:
        yield visit(server)


@pytest.fixture(scope="session")
def served(tiny_model):
    with LLM(tiny_model, served_model_name=NAME, max_num_seqs=SLOTS, threads=1) as llm:
        yield llm.served


@pytest.fixture(scope="module")
def server(served):
    with serve(served) as server:
        yield server
