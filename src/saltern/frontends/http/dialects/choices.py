"""The dialect of chat and text completions: a list of `choices`, whole or in chunks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from fastapi import Request, Response

from saltern.contracts.errors import InvalidRequest
from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.fields import GenerationFields, StreamOptions
from saltern.frontends.http.dialects.generation import Part, Stamp, answer
from saltern.frontends.http.dialects.migration import held_fields
from saltern.frontends.http.dialects.usage import Usage
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import event
from saltern.frontends.outputs import RequestOutput
from saltern.frontends.served import Job, ServedModel
from saltern.frontends.wording import respelled

Fields = TypeVar("Fields", bound=GenerationFields)


class Choices(Protocol):
    """What the two routes spell differently. An instance serves one request."""

    @property
    def jobs(self) -> Sequence[Job]: ...

    @property
    def object_name(self) -> str: ...

    def choice(self, part: Part) -> dict[str, Any]: ...

    def openings(self) -> list[dict[str, Any]]:
        """The elements of `choices` that a stream sends before any text, one to a chunk."""

    def prompt_fields(self, result: RequestOutput) -> dict[str, Any]:
        """What stands beside `choices`, in a whole reply or with the first opening."""


async def answer_with_choices(
    request: Request,
    kind: type[Fields],
    prepare: Callable[[Fields, ServedModel, str], Choices],
    context: ServerContext,
    intake: Intake,
    *,
    id_prefix: str,
) -> Response:
    """`prepare` takes the reply's id, and tokenizes and checks everything before work starts."""
    dialect = partial(_Completion, prepare)
    return await answer(request, kind, dialect, context, intake, id_prefix=f"{id_prefix}-")


class _Completion:
    def __init__(
        self,
        prepare: Callable[[Fields, ServedModel, str], Choices],
        body: Fields,
        model: ServedModel,
        stamp: Stamp,
    ) -> None:
        try:
            self._choices = prepare(body, model, stamp.id)
        except InvalidRequest as error:
            raise respelled(error, body.spellings) from None
        self.framing = body.framing
        self.jobs = body.for_handoff(self._choices.jobs, model)
        self._options = body.stream_options or StreamOptions()
        self._head: dict[str, Any] = {
            "id": stamp.id,
            "object": self._choices.object_name,
            "created": stamp.created,
            "model": stamp.model,
            "system_fingerprint": stamp.fingerprint,
        }
        if self._options.include_usage:
            self._head["usage"] = None

    def whole(self, parts: Sequence[Part], usage: Usage) -> object:
        return {
            **self._head,
            "choices": [self._choices.choice(part) for part in parts],
            **self._choices.prompt_fields(parts[0].result),
            "usage": _usage_fields(usage),
            **(held_fields(parts[0].result) if self.jobs[0].request.hold_kv else {}),
        }

    def opening(self, result: RequestOutput, usage: Usage) -> bytes:
        beside = self._choices.prompt_fields(result)
        return b"".join(
            self._chunk(opening, usage, **({} if number else beside))
            for number, opening in enumerate(self._choices.openings())
        )

    def events(self, part: Part, usage: Usage) -> bytes:
        return self._chunk(self._choices.choice(part), usage)

    def closing(self, usage: Usage) -> bytes:
        if not self._options.include_usage:
            return b""
        return event({**self._head, "choices": [], "usage": _usage_fields(usage)})

    def _chunk(self, choice: dict[str, Any], usage: Usage, /, **beside: Any) -> bytes:
        if self._options.continuous_usage_stats:
            beside["usage"] = _usage_fields(usage)
        return event({**self._head, "choices": [choice], **beside})


def _usage_fields(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_tokens,
            "rejected_prediction_tokens": usage.rejected_tokens,
        },
    }
