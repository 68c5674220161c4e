"""Reads raw replies, and holds them to the vendors' own types and their order of events."""

import json
import re
from contextlib import contextmanager
from functools import cache
from typing import get_args

import anthropic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from tests.http.serving import MESSAGES, PLAIN_HTTP, RESPONSES, strict_json

_MESSAGE_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )+content_block_stop )+"
    r"message_delta message_stop "
)
_DELTAS = {
    "text": {"text_delta"},
    "thinking": {"thinking_delta", "signature_delta"},
    "tool_use": {"input_json_delta"},
}
_RESPONSE_ORDER = re.compile(
    r"created in_progress (output_item.added ("
    r"content_part.added (output_text.delta )*output_text.done content_part.done |"
    r"content_part.added (reasoning_text.delta )+reasoning_text.done content_part.done |"
    r"(function_call_arguments.delta )*function_call_arguments.done "
    r")output_item.done )*(completed|incomplete|error failed) "
)


@contextmanager
def anthropic_client(server):
    with anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}",
        api_key="none",
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(**PLAIN_HTTP),
    ) as client:
        yield client


def named_events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, rest = response.content.split(b"\n\n")
    assert rest == b""
    events = []
    for frame in frames:
        if frame != b": keep-alive":
            name, data = re.fullmatch(rb"event: (\S+)\ndata: (.+)", frame).groups()
            events.append(strict_json(data))
            assert events[-1]["type"] == name.decode()
    return events


@cache
def _types(union):
    """Each event's class by its type: validating against the whole union costs seconds."""
    kinds = get_args(get_args(union)[0])
    return {get_args(kind.model_fields["type"].annotation)[0]: kind for kind in kinds}


def _check(kind, value):
    return kind.model_validate_json(json.dumps(value), strict=True)


def anthropic_error(response):
    return _check(ErrorResponse, strict_json(response.content)).error


def message(server, **body):
    reply = server.reply(MESSAGES, **body)
    _check(Message, reply)
    return reply


def message_events(server, **body):
    events = named_events(server.post(MESSAGES, stream=True, **body))
    assert events[0]["type"] == "message_start"
    events = [event for event in events if event["type"] != "ping"]
    assert _MESSAGE_ORDER.fullmatch("".join(event["type"] + " " for event in events))
    blocks = []
    for event in events:
        _check(_types(RawMessageStreamEvent)[event["type"]], event)
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
            assert blocks[-1].get("input", {}) == {}
        if event["type"] == "content_block_delta":
            assert event["delta"]["type"] in _DELTAS[blocks[-1]["type"]]
        assert event.get("index", len(blocks) - 1) == len(blocks) - 1
    return events


def response(server, **body):
    reply = server.reply(RESPONSES, **body)
    _check(Response, reply)
    return reply


def response_events(server, **body):
    """The deltas of each item must add up to it, and the items to the last event's output."""
    events = named_events(server.post(RESPONSES, stream=True, **body))
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert _RESPONSE_ORDER.fullmatch(" ".join(kinds) + " "), kinds
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done, item, text = [], {}, ""
    for kind, event in zip(kinds, events, strict=True):
        _check(_types(ResponseStreamEvent)[event["type"]], event)
        if kind == "output_item.added":
            item, text = event["item"], ""
        assert event.get("output_index", len(done)) == len(done)
        assert event.get("item_id", item.get("id")) == item.get("id")
        text += event.get("delta", "")
        assert event.get("text", event.get("arguments", text)) == text
        if kind == "output_item.done":
            done.append(event["item"])
            assert (
                text
                == (done[-1].get("content") or [{"text": done[-1].get("arguments")}])[0]["text"]
            )
    assert events[-1]["response"]["output"] == done
    return events


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]
