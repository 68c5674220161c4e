"""A reply as Anthropic's content blocks, whole or as events."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from pydantic_core import from_json

from saltern.frontends.http.dialects.generation import Part, Stamp
from saltern.frontends.http.dialects.logprobs import chosen_pairs
from saltern.frontends.http.dialects.usage import Usage
from saltern.frontends.http.routes.anthropic.body import MessagesBody
from saltern.frontends.http.wire.errors import anthropic_error_body
from saltern.frontends.http.wire.replies import KEEP_ALIVE, named_event
from saltern.frontends.http.wire.streams import Framing
from saltern.frontends.outputs import CompletionOutput, RequestOutput
from saltern.frontends.served import ServedModel
from saltern.text.parsers.events import CallArguments, CallStart, Event, Reasoning, Text

_SIGNATURE = "saltern"  # clients drop a thinking block that has none; it is never checked
# Anthropic has no reason for an abort, so that one is LMDeploy's.
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "abort": "stop_sequence"}


@dataclass(slots=True)
class _Block:
    start: dict[str, Any]  # as content_block_start gives it
    live: bool  # whether its pieces are sent as they come
    pieces: list[str] = field(default_factory=list)

    def input(self, *, cut: bool) -> dict[str, Any]:
        """A cut call keeps its finished values, as Anthropic's client makes of a stream."""
        text = "".join(self.pieces)
        try:
            value = from_json(text.strip() or "{}", allow_partial=cut, allow_inf_nan=False)
        except ValueError:
            value = None
        return value if isinstance(value, dict) else {"INVALID_JSON": text}


class MessageReply:
    """A whole reply is made of the blocks that its stream would have sent."""

    def __init__(self, body: MessagesBody, model: ServedModel, stamp: Stamp) -> None:
        self.jobs = [body.job(model, stamp.id)]
        self.framing = Framing(
            failure=lambda error: named_event("error", error=anthropic_error_body(error)["error"]),
            keep_alive=lambda: named_event("ping") if self._started else KEEP_ALIVE,
        )
        self._body = body
        self._head = {"id": stamp.id, "type": "message", "role": "assistant", "model": stamp.model}
        self._show_thinking = not (body.thinking and body.thinking.display == "omitted")
        # A client fails on a stream of broken JSON, so only a grammar or its own wish lets it flow.
        forced = body.choice.type in ("any", "tool")
        self._live_tools = {
            tool.name
            for tool in body.tools or ()
            if forced or tool.strict or tool.eager_input_streaming
        }
        self._started = False
        self._content: list[dict[str, Any]] = []  # the blocks that have stopped
        self._open: _Block | None = None
        self._unsent: dict[str, list[Any]] = {}  # LMDeploy's extras, until an event can carry them

    def whole(self, parts: Sequence[Part], usage: Usage) -> object:
        (part,) = parts
        for event in part.choice.events:
            self._add(event)
        self._finish(part.choice)
        ending = _ending(part.choice) | self._extras(part)
        return {**self._head, "content": self._content, **ending, "usage": _usage_fields(usage)}

    def opening(self, result: RequestOutput, usage: Usage) -> bytes:
        self._started = True
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = {**self._head, **empty, "usage": _usage_fields(usage)}
        return named_event("message_start", message=message)

    def events(self, part: Part, usage: Usage) -> bytes:
        for name, values in self._extras(part).items():
            self._unsent.setdefault(name, []).extend(values)
        data = b"".join(map(self._add, part.choice.events_diff))
        if part.choice.finish_reason is None:
            return data
        data += self._finish(part.choice)
        ending = {"delta": _ending(part.choice), "usage": _usage_fields(usage), **self._unsent}
        return data + named_event("message_delta", **ending)

    def closing(self, usage: Usage) -> bytes:
        return named_event("message_stop")

    def _extras(self, part: Part) -> dict[str, Sequence[Any]]:
        extras: dict[str, Sequence[Any]] = {}
        if self._body.return_token_ids:
            extras["output_ids"] = part.tokens
        if self._body.return_logprob:
            extras["output_token_logprobs"] = chosen_pairs(part)
        return extras

    def _add(self, event: Event) -> bytes:
        match event:
            case CallStart():
                start = {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
                return self._stop() + self._start(start, live=event.name in self._live_tools)
            case CallArguments():
                return self._extend(event.text, "input_json_delta", "partial_json")
            case Text():
                data = self._continue("text", text="")
                return data + self._extend(event.text, "text_delta", "text")
            case Reasoning():
                data = self._continue("thinking", thinking="", signature="")
                if self._show_thinking:
                    data += self._extend(event.text, "thinking_delta", "thinking")
                return data

    def _finish(self, choice: CompletionOutput) -> bytes:
        data = b"" if self._open else self._add(Text(""))  # clients read content[0]
        return data + self._stop(cut=choice.finish_reason != "tool_calls")

    def _continue(self, kind: str, **empty: str) -> bytes:
        if self._open and self._open.start["type"] == kind:
            return b""
        return self._stop() + self._start({"type": kind, **empty}, live=True)

    def _start(self, start: dict[str, Any], *, live: bool) -> bytes:
        self._open = _Block(start, live)
        return named_event("content_block_start", index=len(self._content), content_block=start)

    def _extend(self, text: str, kind: str, name: str) -> bytes:
        assert self._open
        self._open.pieces.append(text)
        return self._delta({"type": kind, name: text}) if self._open.live else b""

    def _stop(self, *, cut: bool = False) -> bytes:
        block, data, index = self._open, b"", len(self._content)
        if block is None:
            return data
        kind = block.start["type"]
        if kind == "tool_use":
            final: dict[str, Any] = {"input": block.input(cut=cut)}
            if not (block.live and block.pieces):
                text = msgspec.json.encode(final["input"]).decode()
                data = self._delta({"type": "input_json_delta", "partial_json": text})
        else:
            final = {kind: "".join(block.pieces)}
        if kind == "thinking":
            final["signature"] = _SIGNATURE
            data = self._delta({"type": "signature_delta", "signature": _SIGNATURE})
        self._content.append(block.start | final)
        self._open = None
        return data + named_event("content_block_stop", index=index)

    def _delta(self, delta: dict[str, str]) -> bytes:
        extras, self._unsent = self._unsent, {}
        return named_event("content_block_delta", index=len(self._content), delta=delta, **extras)


def _ending(choice: CompletionOutput) -> dict[str, Any]:
    if choice.finish_reason == "stop" and isinstance(choice.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": choice.stop_reason}
    reason = _STOP_REASONS.get(str(choice.finish_reason), "end_turn")
    return {"stop_reason": reason, "stop_sequence": None}


def _usage_fields(usage: Usage) -> dict[str, Any]:
    """The three input counts add up to the prompt. Caching is automatic, so no write is counted."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
