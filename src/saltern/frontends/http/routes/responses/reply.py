"""A reply as the output items of a response, whole or as events."""

import itertools
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from saltern.contracts.errors import SalternError
from saltern.contracts.unicode import well_formed
from saltern.frontends.http.dialects.generation import Part, Stamp
from saltern.frontends.http.dialects.logprobs import LogprobWriter
from saltern.frontends.http.dialects.usage import Usage
from saltern.frontends.http.routes.responses.body import ResponseBody
from saltern.frontends.http.routes.responses.scores import Entry, Scores
from saltern.frontends.http.wire.errors import error_body
from saltern.frontends.http.wire.replies import named_event
from saltern.frontends.http.wire.streams import Framing
from saltern.frontends.outputs import RequestOutput
from saltern.frontends.served import ServedModel
from saltern.text.messages import map_strings
from saltern.text.parsers.events import CallArguments, CallStart, Event, Reasoning, Text

# For each type of item: the start of its id, and the name of what it streams.
_ID_PREFIXES = {"message": "msg_", "reasoning": "rs_", "function_call": "fc_"}
_STREAMS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
}


@dataclass(slots=True)
class _Item:
    kind: str
    place: dict[str, Any]  # how events point to its text
    fixed: dict[str, Any]
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Entry] = field(default_factory=list)

    def part(self) -> dict[str, Any]:
        part = {"type": _STREAMS[self.kind], "text": "".join(self.pieces)}
        if self.kind == "reasoning":
            return part
        return {**part, "annotations": [], "logprobs": self.logprobs}

    def spelled(self, status: str) -> dict[str, Any]:
        item = {"id": self.place["item_id"], "type": self.kind, "status": status, **self.fixed}
        if self.kind == "function_call":
            return {**item, "arguments": "".join(self.pieces)}
        return {**item, "content": [] if status == "in_progress" else [self.part()]}


class ResponseReply:
    """A whole reply is made of the items that its stream would have sent."""

    def __init__(self, body: ResponseBody, model: ServedModel, stamp: Stamp) -> None:
        self.jobs = [body.job(model, stamp.id)]
        self.framing = Framing(failure=self._failure)
        sampling = self.jobs[0].request.sampling
        self._head = {
            "id": stamp.id,
            "object": "response",
            "created_at": stamp.created,
            "model": stamp.model,
            "system_fingerprint": stamp.fingerprint,
            "background": False,
            "previous_response_id": None,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "truncation": "disabled",
            **{name: _encoded(value, name) for name, value in body.echo().items()},
        }
        self._writer = LogprobWriter(model.tokenizer.vocabulary, sampling, body.top_logprobs, False)
        self._scores = Scores() if body.wants_logprobs else None
        self._numbers = itertools.count()
        self._started = False
        self._output: list[dict[str, Any]] = []  # the items that are done
        self._open: _Item | None = None
        self._finish_reason: str | None = None

    def whole(self, parts: Sequence[Part], usage: Usage) -> object:
        (part,) = parts
        self._advance(part, part.choice.events)
        return self._final(usage)

    def opening(self, result: RequestOutput, usage: Usage) -> bytes:
        return self._announce()

    def events(self, part: Part, usage: Usage) -> bytes:
        return self._advance(part, part.choice.events_diff)

    def closing(self, usage: Usage) -> bytes:
        return self._event(self._status(), response=self._final(usage))

    def _announce(self) -> bytes:
        self._started = True
        response = self._response("in_progress")
        return b"".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def _failure(self, error: SalternError) -> bytes:
        data = b"" if self._started else self._announce()
        data += self._close("incomplete")
        nested = error_body(error)["error"]  # OpenAI's client raises only if it finds this
        flat = {"code": "server_error", "message": nested["message"], "param": nested["param"]}
        data += named_event("error", sequence_number=next(self._numbers), **flat, error=nested)
        return data + self._event("failed", response=self._response("failed", error=flat))

    def _advance(self, part: Part, events: Sequence[Event]) -> bytes:
        if self._scores:
            self._scores.add(self._writer.chat(part)["content"])
        data = b"".join(map(self._add, events))
        self._finish_reason = part.choice.finish_reason
        if self._finish_reason is None:
            return data
        if self._open is None:
            data += self._continue("message", role="assistant")
        return data + self._close(self._status())

    def _add(self, event: Event) -> bytes:
        match event:
            case CallStart():
                data = self._close("completed")
                return data + self._begin("function_call", call_id=event.id, name=event.name)
            case CallArguments():
                return self._extend(event.text)
            case Text():
                return self._continue("message", role="assistant") + self._extend(event.text)
            case Reasoning():
                return self._continue("reasoning", summary=[]) + self._extend(event.text)

    def _continue(self, kind: str, **fixed: object) -> bytes:
        if self._open and self._open.kind == kind:
            return b""
        return self._close("completed") + self._begin(kind, **fixed)

    def _begin(self, kind: str, **fixed: object) -> bytes:
        index = len(self._output)
        place = {"item_id": _ID_PREFIXES[kind] + uuid.uuid4().hex, "output_index": index}
        item = self._open = _Item(kind, place, fixed)
        data = self._event(
            "output_item.added", output_index=index, item=item.spelled("in_progress")
        )
        if kind != "function_call":
            place["content_index"] = 0
            data += self._event("content_part.added", **place, part=item.part())
        return data

    def _extend(self, text: str) -> bytes:
        item = self._open
        assert item
        item.pieces.append(text)
        entries = self._scores.claim(text) if self._scores else []
        if item.kind != "message":
            return self._event(f"{_STREAMS[item.kind]}.delta", **item.place, delta=text)
        item.logprobs += entries
        return self._event("output_text.delta", **item.place, delta=text, logprobs=entries)

    def _close(self, status: str) -> bytes:
        item, self._open = self._open, None
        if item is None:
            return b""
        done, name = item.spelled(status), f"{_STREAMS[item.kind]}.done"
        if item.kind == "function_call":
            data = self._event(name, **item.place, name=done["name"], arguments=done["arguments"])
        else:
            (part,) = done["content"]
            written = {key: part[key] for key in ("text", "logprobs") if key in part}
            data = self._event(name, **item.place, **written)
            data += self._event("content_part.done", **item.place, part=part)
        data += self._event("output_item.done", output_index=len(self._output), item=done)
        self._output.append(done)
        return data

    def _event(self, kind: str, /, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)

    def _status(self) -> str:
        return "incomplete" if self._finish_reason in ("length", "abort") else "completed"

    def _final(self, usage: Usage) -> dict[str, Any]:
        parts = (item["content"][0] for item in self._output if item["type"] == "message")
        fields = {"usage": _usage_fields(usage), "output_text": "".join(p["text"] for p in parts)}
        if self._status() == "completed":
            return self._response("completed", completed_at=int(time.time()), **fields)
        reason = "max_output_tokens" if self._finish_reason == "length" else None
        return self._response("incomplete", incomplete_details={"reason": reason}, **fields)

    def _response(self, status: str, **fields: object) -> dict[str, Any]:
        unset = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": self._output, **unset, **fields}


def _encoded(value: object, param: str) -> msgspec.Raw:
    """Encoded once, and away from the event loop if it is large: a stream repeats it."""
    return msgspec.Raw(msgspec.json.encode(map_strings(value, well_formed, param=param)))


def _usage_fields(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
