"""The Chat tab, in Chromium, against real servers."""

import base64
import io
import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from PIL import Image
from playwright.sync_api import expect

from saltern import LLM
from saltern.text.chat_files import load_chat_template
from tests.console.chatting import (
    CLIPBOARD,
    PHONE,
    Dictated,
    ask,
    button,
    enter_key,
    message_box,
    send,
    set_up,
    whole_reply,
)
from tests.http.serving import NAME, serve, wait_until
from tests.tiny import make_tiny_encoder
from tests.tiny_lora import make_adapter
from tests.tiny_vision import make_tiny_vlm

MARKUP = "<img src=x onerror=alert(1)>"
AWKWARD = "It's \"$HOME\" `id` \\n\nJSON\n\t🦩 !! '''"
GIVE_FILE = """(element, [kind, name, type, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(bytes)], name, { type }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  element.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_choices_and_their_probabilities_are_the_servers(visit, server):
    page = visit(server, has_touch=True)
    set_up(page, choices=2, max_tokens=6, seed=5, temperature=1, system_prompt="Be brief. " * 9)
    page.get_by_label("Token probabilities").check()
    body = ask(page, "Hi")
    reply = whole_reply(server, body)
    texts = [choice["message"]["content"] for choice in reply["choices"]]
    assert page.locator(".tokens").all_text_contents() == texts
    assert len(set(texts)) == 2
    left, right = (each.bounding_box() for each in page.locator(".choice").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] <= right["x"]

    def explains(token):
        expect(page.get_by_role("tooltip").locator(".chosen code")).to_have_text(
            token["token"].replace(" ", "·")
        )
        others = [each["token"].replace(" ", "·") for each in token["top_logprobs"]]
        assert page.get_by_role("tooltip").locator("code").all_text_contents()[:5] == others

    tokens, marks = reply["choices"][0]["logprobs"]["content"], page.locator(".tokens .token")
    marks.nth(2).hover()
    explains(tokens[2])
    marks.first.focus()
    page.keyboard.press("ArrowRight")
    explains(tokens[1])
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()
    page.mouse.move(0, 0)
    for index in (3, 0):
        marks.nth(index).tap()
        explains(tokens[index])
        expect(page.get_by_role("tooltip")).to_be_visible()
    page.locator(".bubble").tap()
    expect(page.get_by_role("tooltip")).to_be_hidden()

    page.get_by_role("radio", name="Choice 2").check()
    body = ask(page, "More")
    assert [each["content"] for each in body["messages"][1:]] == ["Hi", texts[1], "More"]
    expect(page.get_by_role("radio").first).to_be_disabled()
    figures = page.locator(".figures").last.locator("span").all_text_contents()
    pattern = r"[\d.]+ tokens/s,first token in [\d.]+ m?s,12 tokens,[1-9]\d* of (\d+) prompt .*"
    found = re.fullmatch(pattern, ",".join(figures))
    assert int(found[1]) == whole_reply(server, body)["usage"]["prompt_tokens"]


def test_stop_retry_edit_and_failure(visit, served):
    engine = Dictated(replace(served, name=MARKUP), f"**So far** {MARKUP}", "hang")
    with serve(engine.model) as server:
        page = visit(server)
        expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
        first = send(page, MARKUP)
        assert first.keys() == {"model", "messages", "stream", "stream_options"}
        expect(page.locator(".answer strong")).to_have_text("So far")
        page.keyboard.press("Escape")
        wait_until(lambda: engine.open_requests == 0)
        expect(page.locator(".choice")).to_contain_text(f"So far {MARKUP}Stopped.")

        engine.text, engine.ending = "Again", "fail"
        with page.expect_request("**/v1/chat/completions") as sent:
            button(page, "Retry").click()
        assert sent.value.post_data_json == first
        expect(page.get_by_role("alert")).to_have_text("The <b>engine</b> is gone.")
        expect(page.locator(".choice")).to_contain_text("Again")

        button(page, "Edit message").click()
        expect(message_box(page)).to_have_value(MARKUP)
        engine.ending = "hang"
        assert len(send(page, "Other")["messages"]) == 1
        expect(page.locator(".choice")).to_contain_text("Again")
        button(page, "Stop").click()
        wait_until(lambda: engine.open_requests == 0)
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(page.locator(".choice")).to_contain_text("Again")


def test_a_refused_message_is_kept_and_an_adapter_can_be_picked(
    visit, server, tiny_model, tmp_path
):
    page = visit(server)
    set_up(page, max_tokens=9999)
    message_box(page).fill("One")
    message_box(page).dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 512")
    expect(message_box(page)).to_have_value("One\ntwo")
    expect(page.get_by_label("Max tokens")).to_have_attribute("aria-invalid", "true")

    expect(button(page, "Attach images")).to_have_count(0)
    message_box(page).evaluate(GIVE_FILE, ["drop", "a.png", "image/png", []])
    expect(page.get_by_role("alert")).to_have_text(f"{NAME} takes only text.")

    adapter = str(make_adapter(tmp_path, tiny_model))
    server.post("/v1/load_lora_adapter", lora_name="poet", lora_path=adapter).raise_for_status()
    page.get_by_label("Model", exact=True).focus()
    page.get_by_label("Model", exact=True).select_option("poet")
    set_up(page, max_tokens=1, temperature=0)
    body = ask(page, "Hi")
    assert (body["model"], body["temperature"]) == ("poet", 0)
    expect(page.locator(".choice-note")).to_have_text("Cut off at the token limit.")
    server.post("/v1/unload_lora_adapter", lora_name="poet").raise_for_status()


def test_thinking_is_asked_for_and_folded_on_a_phone(visit, served, tiny_model):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    found = load_chat_template(tiny_model, served.tokenizer, template, reasoning_parser="qwen3")
    code = "x = 1  # " + "wide " * 40
    wide = f"```py\n{code}\n```\n\n{'long' * 40}\n\n{'|column' * 20}\n{'|-' * 20}"
    engine = Dictated(replace(served, chat_template=found), f"<think>Hmm.</think>{wide}")
    with serve(engine.model) as server:
        phone = {"viewport": PHONE, "has_touch": True, "is_mobile": True}
        page = visit(server, permissions=CLIPBOARD, **phone)
        button(page, "Settings").tap()
        thinking = page.get_by_label("Thinking")
        thinking.select_option("off")  # for which this template has no switch
        button(page, "Close settings").tap()
        ask(page, "word" * 30)
        expect(page.get_by_role("alert")).to_contain_text("enable_thinking cannot be false")
        button(page, "Settings").tap()
        expect(thinking).to_have_attribute("aria-invalid", "true")
        thinking.select_option("on")
        button(page, "Close settings").tap()
        assert ask(page, "word" * 30)["enable_thinking"] is True
        expect(page.get_by_text("Hmm.")).to_be_hidden()
        page.get_by_text("Reasoning").tap()
        expect(page.get_by_text("Hmm.")).to_be_visible()
        button(page, "Copy code").tap()
        assert clipboard(page) == code
        for frame in ("html", ".thread"):
            assert page.locator(frame).evaluate("frame => frame.scrollWidth") == 360
        assert ask(page, "More")["messages"][1] == {"role": "assistant", "content": wide}


def test_snippets_run_and_are_copied_over_plain_http(visit, served):
    with serve(served, api_key="hush") as server:
        page = visit(server, host="saltern.test")
        enter_key(page, "API key", "hush")
        set_up(page, max_tokens=8, seed=2, repetition_penalty=1.5)
        page.get_by_label("Token probabilities").check()
        ask(page, AWKWARD)
        shown = page.locator(".tokens").text_content()
        assert page.evaluate("navigator.clipboard") is None

        def run(language, *command):
            button(page, "Copy as curl or Python").click()
            button(page, language).click()
            button(page, "Copy").click()
            expect(page.locator("#announcer")).to_have_text("Copied.")
            button(page, "Close").click()
            message_box(page).fill("")
            page.keyboard.press("ControlOrMeta+v")
            snippet = message_box(page).input_value().replace("saltern.test", "127.0.0.1")
            assert "hush" not in snippet
            env = os.environ | {"SALTERN_API_KEY": "hush", "no_proxy": "*"}
            return subprocess.check_output([*command, snippet], env=env, encoding="utf-8")

        reply = json.loads(run("curl", "sh", "-c"))
        assert reply["choices"][0]["message"]["content"] == shown
        assert run("Python", sys.executable, "-c") == f"{shown}\n"


def test_images_by_button_paste_and_drop(visit, tmp_path):
    Image.new("RGB", (20, 20), "pink").save(file := io.BytesIO(), "PNG")
    png = file.getvalue()
    with LLM(make_tiny_vlm(tmp_path), threads=1) as llm, serve(llm.served) as server:
        page = visit(server)
        with page.expect_file_chooser() as chooser:
            button(page, "Attach images").click()
        chooser.value.set_files({"name": "picked.png", "mimeType": "image/png", "buffer": png})
        for kind in ("paste", "drop"):
            message_box(page).evaluate(GIVE_FILE, [kind, f"{kind}.png", "image/png", list(png)])
        expect(page.locator(".attachments img")).to_have_count(3)
        message_box(page).evaluate(GIVE_FILE, ["drop", "notes.txt", "text/plain", [65]])
        expect(page.get_by_role("alert")).to_have_text("notes.txt is not an image.")
        button(page, "Remove paste.png").click()
        set_up(page, max_tokens=2)
        *images, text = ask(page, "What?")["messages"][0]["content"]
        url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        assert ([each["image_url"]["url"] for each in images], text["text"]) == ([url] * 2, "What?")
        expect(page.locator(".figures")).to_contain_text("2 tokens")
        expect(page.locator(".bubble img").first).to_have_js_property("naturalWidth", 20)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("generator", "has no chat template"), ("transcriber", "is a speech recognition model")],
)
def test_a_model_that_cannot_chat_says_why(visit, served, kind, reason):
    model = replace(served, chat_template=None, info=replace(served.info, kind=kind))
    with serve(model) as server:
        page = visit(server)
        expect(page.get_by_role("tabpanel")).to_contain_text(f"{NAME} {reason}")
        expect(message_box(page)).to_have_count(0)


def test_each_tab_suits_an_encoder(visit, tmp_path):
    with LLM(make_tiny_encoder(tmp_path), threads=1) as llm, serve(llm.served) as server:
        page = visit(server)
        panel, route = page.get_by_role("tabpanel"), f"127.0.0.1:{server.port}/v1/embeddings"
        expect(panel).to_contain_text(f"is an embedding model.It answers at http://{route}")
        page.get_by_role("tab", name="Live").click()
        expect(panel.locator("h3")).to_have_text(["Inputs", "Time per request", "Queue"])
        page.get_by_role("tab", name="Cache").click()
        expect(panel).to_contain_text("An encoder has no cache")
