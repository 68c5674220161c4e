"""The console as a user works it, and an engine whose answers a test dictates."""

import asyncio
from dataclasses import replace

from saltern.contracts.errors import EngineError
from saltern.contracts.request import ACCEPTED
from tests.tools.scripted import deltas_of

CLIPBOARD = ["clipboard-read", "clipboard-write"]
PHONE = {"width": 360, "height": 640}
SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def enter_key(page, label, key):
    page.get_by_label(label, exact=True).fill(key)
    page.keyboard.press("Enter")


def message_box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def set_up(page, **settings):
    for label, value in settings.items():
        page.get_by_label(label.replace("_", " ").capitalize(), exact=True).fill(str(value))


def send(page, text):
    """Returns the body of the request."""
    message_box(page).fill(text)
    with page.expect_request("**/v1/chat/completions") as sent:
        button(page, "Send").click()
    return sent.value.post_data_json


def ask(page, text):
    """As `send`, once the answer has ended."""
    body = send(page, text)
    button(page, "Send").wait_for()
    return body


def whole_reply(server, body):
    """What the API gives for a body that the page has sent."""
    fields = {name: value for name, value in body.items() if not name.startswith("stream")}
    return server.reply("/v1/chat/completions", **fields)


class Dictated:
    """Gives every request one text, and then does as `ending` says: "stop", "hang" or "fail"."""

    def __init__(self, served, text, ending="stop"):
        self.text, self.ending, self.open_requests = text, ending, 0
        self.health, self.load = served.engine.health, served.engine.load
        self.model = replace(served, engine=self)

    async def generate(self, request):
        tokens = self.model.tokenizer.encode(self.text)
        self.open_requests += 1
        try:
            yield ACCEPTED
            for delta in deltas_of(
                self.model, tokens, reason="stop" if self.ending == "stop" else None
            ):
                yield delta
            if self.ending == "fail":
                raise EngineError("The <b>engine</b> is gone.")
            if self.ending == "hang":
                await asyncio.Event().wait()
        finally:
            self.open_requests -= 1
