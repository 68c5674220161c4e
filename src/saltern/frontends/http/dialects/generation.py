"""The one loop that runs a request's jobs. A dialect checks the body, and spells the reply."""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from fastapi import Request, Response

from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.call import CallFields
from saltern.frontends.http.dialects.media import prepared
from saltern.frontends.http.dialects.migration import migrated
from saltern.frontends.http.dialects.ticket import Ticket
from saltern.frontends.http.dialects.usage import Usage
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.request_log import note
from saltern.frontends.http.wire.router import when_answered
from saltern.frontends.http.wire.streams import (
    Events,
    EventStream,
    Framing,
    interleave,
    while_connected,
)
from saltern.frontends.job_group import JobGroup
from saltern.frontends.outputs import CompletionOutput, Logprob, RequestOutput
from saltern.frontends.pacing import VALUE_BYTES, TenantWorkers
from saltern.frontends.served import Job, ServedModel

Fields = TypeVar("Fields", bound=CallFields)


@dataclass(frozen=True, slots=True)
class Stamp:
    """What a reply says about itself."""

    id: str
    created: int  # in Unix seconds
    model: str
    fingerprint: str


@dataclass(slots=True)
class Part:
    """A whole choice, or the newest piece of one."""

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
    def framing(self) -> Framing: ...

    def whole(self, parts: Sequence[Part], usage: Usage) -> object:
        """The unstreamed reply, from one part for each choice."""

    def opening(self, result: RequestOutput, usage: Usage) -> bytes:
        """The events before a prompt's first part. Its cached tokens are known by then."""

    def events(self, part: Part, usage: Usage) -> bytes:
        """None or more events. `usage` includes this part."""

    def closing(self, usage: Usage) -> bytes:
        """The events after every choice has finished."""


async def answer(
    request: Request,
    kind: type[Fields],
    prepare: Callable[[Fields, ServedModel, Stamp], Dialect],
    context: ServerContext,
    intake: Intake,
    *,
    id_prefix: str,
) -> Response:
    """`prepare` tokenizes and checks everything before work starts."""
    model, workers = context.model, intake.workers_of(request)
    model.info.require("generator")
    body, size_bytes = await intake.read(request, kind)
    model = await migrated(request, model, body)
    ticket = Ticket(request, model, body.session, chosen=body.model)
    reply_id = id_prefix + (body.request_id or uuid.uuid4().hex)
    stamp = Stamp(reply_id, int(time.time()), ticket.model_name, ticket.system_fingerprint)
    dialect = await prepared(
        request, intake, model, body, size_bytes, lambda model: prepare(body, model, stamp)
    )
    group, usage = group_of(ticket, model, dialect.jobs), Usage()
    note(request.scope, reply_id=reply_id)
    when_answered(request, partial(_note_usage, request, usage))
    if body.stream:
        stream = _Stream(group, ticket, dialect, usage, workers)
        return EventStream(stream.events(context.keep_alive_s), dialect.framing)
    results = await while_connected(request.receive, group.complete())
    ticket.release()
    size_bytes = sum(map(_reply_bytes, dialect.jobs, results))
    return await workers.run(size_bytes, partial(_whole_reply, dialect, usage, results))


def group_of(ticket: Ticket, model: ServedModel, jobs: Sequence[Job]) -> JobGroup:
    """Every route's way to the engine. The tenant is set here, so no dialect has a say in it."""
    return JobGroup(model, [ticket.applied_to(job) for job in jobs])


def _reply_bytes(job: Job, result: RequestOutput) -> int:
    """A measure of the work of writing a reply. Text is cheap, and each logprob is an object."""
    sampling = job.request.sampling
    values = len(result.outputs) * 8
    if result.prompt_logprobs is not None:
        values += job.n * len(result.prompt_logprobs) * (1 + (sampling.prompt_logprobs or 0))
    if job.logprobs:
        values += result.completion_tokens * (1 + (sampling.logprobs or 0))
    return values * VALUE_BYTES + job.n * len(result.prompt_token_ids) + result.completion_tokens


def _note_usage(request: Request, usage: Usage) -> None:
    if usage.prompt_tokens:
        note(
            request.scope,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
        )


def _whole_reply(dialect: Dialect, usage: Usage, results: list[RequestOutput]) -> Response:
    parts: list[Part] = []
    for result in results:
        usage.add_prompt(result)
        usage.add_output(result, Usage())
        for out in result.outputs:
            parts.append(Part(len(parts), result, out, out.text, out.token_ids, out.logprobs, True))
    return json_response(dialect.whole(parts, usage))


@dataclass(frozen=True, slots=True)
class _Stream:
    group: JobGroup
    ticket: Ticket
    dialect: Dialect
    usage: Usage
    workers: TenantWorkers

    async def events(self, keep_alive_s: float) -> Events:
        sources = [self._of_job(number, job) for number, job in enumerate(self.dialect.jobs)]
        ping = self.dialect.framing.keep_alive
        async with aclosing(interleave(sources, keep_alive_s=keep_alive_s, ping=ping)) as merged:
            async for data in merged:
                yield data
        self.ticket.release()
        yield self.dialect.closing(self.usage)

    async def _of_job(self, prompt_number: int, job: Job) -> Events:
        dialect, usage = self.dialect, self.usage
        first_index = prompt_number * job.request.n
        started: set[int] = set()
        counted = Usage()
        async with aclosing(self.group.run(prompt_number)) as updates:
            async for result, out in updates:
                if out is None:
                    yield b""  # accepted, so the status is known
                    continue
                if not started:
                    usage.add_prompt(result)
                    yield dialect.opening(result, usage)
                usage.add_output(result, counted)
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
                    write = partial(dialect.events, part, usage)
                    yield await self.workers.run(_reply_bytes(job, result), write)
                else:
                    yield dialect.events(part, usage)
