"""Runs the jobs of one request and writes their reply, whole or as a stream."""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol, TypeVar

from fastapi import Request, Response

from saltern.contracts.errors import InvalidRequest
from saltern.frontends.batch import Batch
from saltern.frontends.http.access import caller_of
from saltern.frontends.http.connection import Events, EventStream, interleave, while_connected
from saltern.frontends.http.context import ServerContext
from saltern.frontends.http.fields import GenerationFields, StreamOptions, check_model
from saltern.frontends.http.intake import Intake
from saltern.frontends.http.pacing import VALUE_BYTES, Lanes
from saltern.frontends.http.replies import event, json_response
from saltern.frontends.http.request_log import note
from saltern.frontends.http.router import when_answered
from saltern.frontends.outputs import CompletionOutput, Logprob, RequestOutput
from saltern.frontends.served import Job, ServedModel

Fields = TypeVar("Fields", bound=GenerationFields)


@dataclass(slots=True)
class Part:
    """What one element of `choices` carries: a whole choice, or the newest piece of one."""

    index: int  # among the choices of all prompts
    result: RequestOutput
    choice: CompletionOutput
    text: str
    tokens: Sequence[int]
    logprobs: Sequence[dict[int, Logprob]] | None
    first: bool


class Dialect(Protocol):
    """How one route spells its reply. An instance serves one request."""

    @property
    def jobs(self) -> Sequence[Job]: ...

    @property
    def object_name(self) -> str: ...

    def choice(self, part: Part) -> dict[str, Any]: ...

    def openings(self) -> list[dict[str, Any]]:
        """The elements of `choices` that a stream sends before any text, one to a chunk."""

    def prompt_fields(self, result: RequestOutput) -> dict[str, Any]:
        """What stands beside `choices`, in a whole reply or with the first opening."""


async def answer(
    request: Request,
    kind: type[Fields],
    prepare: Callable[[Fields, ServedModel, str], Dialect],
    context: ServerContext,
    intake: Intake,
    *,
    id_prefix: str,
) -> Response:
    """`prepare` takes the reply's id, and tokenizes and checks everything before work starts."""
    model, lanes = context.model, intake.lanes_of(request)
    body, size_bytes = await intake.read(request, kind)
    check_model(body.model, model)
    reply_id = f"{id_prefix}-{uuid.uuid4().hex}"
    try:
        dialect = await lanes.run(size_bytes, partial(prepare, body, model, reply_id))
    except InvalidRequest as error:
        if error.param != "max_tokens" or body.max_completion_tokens is None:
            raise
        spelling = "max_completion_tokens"
        raise InvalidRequest(str(error).replace("max_tokens", spelling), param=spelling) from None
    head = {
        "id": reply_id,
        "object": dialect.object_name,
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": model.info.fingerprint,
    }
    batch, usage = batch_of(request, model, dialect.jobs), _Usage()
    note(request.scope, reply_id=reply_id)
    when_answered(request, partial(_note_usage, request, usage))
    if body.stream:
        stream = _Stream(batch, dialect, head, usage, body.stream_options or StreamOptions(), lanes)
        return EventStream(stream.events(context.keep_alive_s))
    results = await while_connected(request.receive, batch.complete())
    size_bytes = sum(map(_reply_bytes, dialect.jobs, results))
    return await lanes.run(size_bytes, partial(_whole_reply, dialect, head, usage, results))


def batch_of(request: Request, model: ServedModel, jobs: Sequence[Job]) -> Batch:
    """Every route's way to the engine. The tenant is set here, so no dialect has a say in it."""
    tenant = caller_of(request).tenant
    return Batch(model, [replace(job, request=replace(job.request, tenant=tenant)) for job in jobs])


def _reply_bytes(job: Job, result: RequestOutput) -> int:
    """A measure of the work of writing a reply. Text is cheap, and each logprob is an object."""
    sampling = job.request.sampling
    values = len(result.outputs) * 8
    if result.prompt_logprobs is not None:
        values += job.n * len(result.prompt_logprobs) * (1 + (sampling.prompt_logprobs or 0))
    if job.logprobs:
        values += result.completion_tokens * (1 + (sampling.logprobs or 0))
    return values * VALUE_BYTES + job.n * len(result.prompt_token_ids) + result.completion_tokens


def _note_usage(request: Request, usage: "_Usage") -> None:
    if usage.prompt_tokens:
        note(
            request.scope,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
        )


@dataclass(slots=True)
class _Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    accepted_tokens: int = 0
    rejected_tokens: int = 0

    def add_prompt(self, result: RequestOutput) -> None:
        self.prompt_tokens += len(result.prompt_token_ids)
        self.cached_tokens += result.cached_tokens

    def add_output(self, result: RequestOutput, counted: "_Usage") -> None:
        """Add what a result has gained since `counted`, and bring that up to date."""
        self.completion_tokens += result.completion_tokens - counted.completion_tokens
        self.accepted_tokens += result.accepted_prediction_tokens - counted.accepted_tokens
        self.rejected_tokens += result.rejected_prediction_tokens - counted.rejected_tokens
        counted.completion_tokens = result.completion_tokens
        counted.accepted_tokens = result.accepted_prediction_tokens
        counted.rejected_tokens = result.rejected_prediction_tokens

    def fields(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": self.accepted_tokens,
                "rejected_prediction_tokens": self.rejected_tokens,
            },
        }


def _whole_reply(
    dialect: Dialect, head: dict[str, Any], usage: _Usage, results: list[RequestOutput]
) -> Response:
    choices: list[dict[str, Any]] = []
    reply = {**head, "choices": choices}
    for result in results:
        usage.add_prompt(result)
        usage.add_output(result, _Usage())
        reply |= dialect.prompt_fields(result)
        for out in result.outputs:
            part = Part(len(choices), result, out, out.text, out.token_ids, out.logprobs, True)
            choices.append(dialect.choice(part))
    return json_response({**reply, "usage": usage.fields()})


class _Stream:
    def __init__(
        self,
        batch: Batch,
        dialect: Dialect,
        head: dict[str, Any],
        usage: _Usage,
        options: StreamOptions,
        lanes: Lanes,
    ) -> None:
        self._batch = batch
        self._dialect = dialect
        self._head = {**head, "usage": None} if options.include_usage else head
        self._options = options
        self._usage = usage
        self._lanes = lanes

    async def events(self, keep_alive_s: float) -> Events:
        sources = [self._chunks(number, job) for number, job in enumerate(self._dialect.jobs)]
        async with aclosing(interleave(sources, keep_alive_s=keep_alive_s)) as merged:
            async for data in merged:
                yield data
        if self._options.include_usage:
            yield event({**self._head, "choices": [], "usage": self._usage.fields()})

    async def _chunks(self, prompt_number: int, job: Job) -> Events:
        first_index = prompt_number * job.request.n
        started: set[int] = set()
        counted = _Usage()
        async with aclosing(self._batch.run(prompt_number)) as updates:
            async for result, out in updates:
                if out is None:
                    yield b""  # accepted, so the status is known
                    continue
                if not started:
                    self._usage.add_prompt(result)
                    beside = self._dialect.prompt_fields(result)
                    for opening in self._dialect.openings():
                        yield self._chunk(opening, **beside)
                        beside = {}
                self._usage.add_output(result, counted)
                part = Part(
                    first_index + out.index,
                    result,
                    out,
                    out.text_diff,
                    out.token_ids_diff,
                    out.logprobs_diff,
                    out.index not in started,
                )
                started.add(out.index)
                if part.first and result.prompt_logprobs:  # every choice may repeat all of them
                    write = partial(self._dialect.choice, part)
                    yield self._chunk(await self._lanes.run(_reply_bytes(job, result), write))
                else:
                    yield self._chunk(self._dialect.choice(part))

    def _chunk(self, choice: dict[str, Any], **beside: Any) -> bytes:
        if self._options.continuous_usage_stats:
            beside["usage"] = self._usage.fields()
        return event({**self._head, "choices": [choice], **beside})
