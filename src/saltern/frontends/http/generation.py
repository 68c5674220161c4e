"""Runs the jobs of one request and writes their reply, whole or as a stream."""

import asyncio
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Protocol

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool

from saltern.contracts.errors import InvalidRequest
from saltern.frontends.http.connection import (
    Events,
    EventStream,
    all_of,
    interleave,
    while_connected,
)
from saltern.frontends.http.fields import GenerationFields, StreamOptions, check_model
from saltern.frontends.http.replies import event, json_response
from saltern.frontends.outputs import CompletionOutput, Logprob, RequestOutput
from saltern.frontends.served import Job, ServedModel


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
    body: GenerationFields,
    model: ServedModel,
    *,
    id_prefix: str,
    prepare: Callable[[str], Dialect],
) -> Response:
    """`prepare` takes the reply's id, and tokenizes and checks everything before work starts."""
    check_model(body.model, model)
    reply_id = f"{id_prefix}-{uuid.uuid4().hex}"
    try:
        dialect = await run_in_threadpool(prepare, reply_id)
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
    if body.stream:
        stream = _Stream(model, dialect, head, body.stream_options or StreamOptions())
        return EventStream(stream.events())
    results = await while_connected(request.receive, _complete_all(model, dialect.jobs))
    return await run_in_threadpool(_whole_reply, dialect, head, results)


def _window(model: ServedModel, jobs: Sequence[Job]) -> asyncio.Semaphore:
    """Lets into the engine enough of a request's prompts to fill its slots twice.

    The engine's queue is first come, first served, so thousands at once would hold up everyone.
    """
    return asyncio.Semaphore(2 * model.info.max_num_seqs // jobs[0].request.n + 1)


async def _complete_all(model: ServedModel, jobs: Sequence[Job]) -> list[RequestOutput]:
    window = _window(model, jobs)

    async def complete(job: Job) -> RequestOutput:
        async with window:
            return await model.complete(job)

    return await all_of(map(complete, jobs))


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


def _whole_reply(dialect: Dialect, head: dict[str, Any], results: list[RequestOutput]) -> Response:
    usage = _Usage()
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
        self, model: ServedModel, dialect: Dialect, head: dict[str, Any], options: StreamOptions
    ) -> None:
        self._model = model
        self._dialect = dialect
        self._head = {**head, "usage": None} if options.include_usage else head
        self._options = options
        self._usage = _Usage()
        self._window = _window(model, dialect.jobs)

    async def events(self) -> Events:
        sources = [self._chunks(number, job) for number, job in enumerate(self._dialect.jobs)]
        async with aclosing(interleave(sources)) as merged:
            async for data in merged:
                yield data
        if self._options.include_usage:
            yield event({**self._head, "choices": [], "usage": self._usage.fields()})

    async def _chunks(self, prompt_number: int, job: Job) -> Events:
        first_index = prompt_number * job.request.n
        started: set[int] = set()
        counted = _Usage()
        async with self._window, aclosing(self._model.stream(job)) as updates:
            async for result, out in updates:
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
                    yield self._chunk(await run_in_threadpool(self._dialect.choice, part))
                else:
                    yield self._chunk(self._dialect.choice(part))

    def _chunk(self, choice: dict[str, Any], **beside: Any) -> bytes:
        if self._options.continuous_usage_stats:
            beside["usage"] = self._usage.fields()
        return event({**self._head, "choices": [choice], **beside})
