"""OpenAI's text completions."""

from typing import Annotated, Any, ClassVar, cast

from fastapi import APIRouter, Request, Response

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_PROMPTS
from saltern.contracts.sampling import PLAIN_PROMPT_MAX_TOKENS
from saltern.contracts.unicode import well_formed
from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.choices import answer_with_choices
from saltern.frontends.http.dialects.fields import GenerationFields, TopCount
from saltern.frontends.http.dialects.generation import Part
from saltern.frontends.http.dialects.logprobs import (
    LogprobWriter,
    TextCursor,
    prompt_logprobs,
    token_fields,
)
from saltern.frontends.http.wire.access import require_service
from saltern.frontends.http.wire.body import Items, Unsupported, described, documented
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.outputs import RequestOutput
from saltern.frontends.served import Job, ServedModel


class CompletionBody(GenerationFields):
    prompt: Annotated[
        str | Items[int] | Items[str] | Items[Items[int]],
        described("a string, a list of token ids, or a list of either"),
    ]
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True

    unsupported: ClassVar[Unsupported] = {**GenerationFields.unsupported, "suffix": ("",)}

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [cast(str | list[int], self.prompt)]
        if len(self.prompt) > MAX_PROMPTS:
            message = f"prompt may list at most {MAX_PROMPTS} prompts, got {len(self.prompt)}"
            raise InvalidRequest(message, param="prompt")
        return cast(list[str | list[int]], self.prompt)

    def scored_alternatives(self) -> int | None:
        """How many the engine reports for each prompt token: two fields can ask for them."""
        asked = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return max((count for count in asked if count is not None), default=None)


def completions_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("completions", require_service(context))

    @router.post("/v1/completions", openapi_extra=documented(CompletionBody))
    async def create_completion(request: Request) -> Response:
        """Continue one prompt, or each of several."""
        return await answer_with_choices(
            request, CompletionBody, _Completions, context, intake, id_prefix="cmpl"
        )

    return router


class _Completions:
    object_name = "text_completion"

    def __init__(self, body: CompletionBody, model: ServedModel, reply_id: str) -> None:
        prompts = body.prompts()
        params = body.sampling_params(
            logprobs=body.logprobs, prompt_logprobs=body.scored_alternatives()
        )
        self.jobs = [
            model.prepare(
                body.prompt_tokens(prompt, model, add_special_tokens=body.add_special_tokens),
                params,
                request_id=f"{reply_id}-{number}",
                cache_salt=body.cache_salt,
                priority=body.priority,
                stream=body.stream,
                default_max_tokens=PLAIN_PROMPT_MAX_TOKENS,
            )
            for number, prompt in enumerate(prompts)
        ]
        self._body = body
        self._echoes = [
            _echo(prompt, job, body, model) for prompt, job in zip(prompts, self.jobs, strict=True)
        ]
        self._cursors: dict[int, TextCursor] = {}
        self._logprobs = LogprobWriter(
            model.tokenizer.vocabulary,
            self.jobs[0].request.sampling,
            body.logprobs or 0,
            body.return_tokens_as_token_ids,
        )

    def choice(self, part: Part) -> dict[str, Any]:
        body = self._body
        echo = self._echoes[part.index // (body.n or 1)] if part.first else ""
        choice = {
            "index": part.index,
            "text": echo + part.text,
            "logprobs": None if body.logprobs is None else self._scored(part, echo),
            "finish_reason": part.choice.finish_reason,
            "stop_reason": part.choice.stop_reason,
            **token_fields(body, part),
        }
        if body.return_token_ids and part.first:
            choice["prompt_token_ids"] = part.result.prompt_token_ids
        if body.prompt_logprobs is not None and part.first:
            scores = part.result.prompt_logprobs
            choice["prompt_logprobs"] = prompt_logprobs(scores, body.prompt_logprobs)
        return choice

    def openings(self) -> list[dict[str, Any]]:
        return []

    def prompt_fields(self, result: RequestOutput) -> dict[str, Any]:
        return {}  # there may be several prompts, so each choice carries its own

    def _scored(self, part: Part, echo: str) -> dict[str, list[Any]]:
        writer = self._logprobs
        if part.first:
            self._cursors[part.index] = TextCursor(len(echo))
        offsets = self._cursors[part.index].advance(writer.shown_bytes(part))
        if not (part.first and self._body.echo):
            return writer.legacy(part.tokens, part.logprobs or (), offsets)
        prompt = part.result.prompt_token_ids
        pieces = [writer.vocabulary.pieces[token] for token in prompt]
        scores = part.result.prompt_logprobs or [None] * len(prompt)  # if it was aborted first
        return writer.legacy(
            [*prompt, *part.tokens],
            [*scores, *(part.logprobs or ())],
            _offsets_in(echo, pieces) + offsets,
        )


def _echo(prompt: str | list[int], job: Job, body: CompletionBody, model: ServedModel) -> str:
    if not body.echo:
        return ""
    truncation = body.truncation(model)
    maybe_cut = truncation is not None and len(job.request.prompt) == truncation.tokens
    if isinstance(prompt, str) and not maybe_cut:
        return well_formed(prompt)
    return model.tokenizer.decode(job.request.prompt)


def _offsets_in(prompt: str, pieces: list[bytes]) -> list[int]:
    # The tokenizer may have put a start token or a space ahead of the caller's text.
    added = max(0, b"".join(pieces).find(prompt.encode()))
    return [min(max(0, offset), len(prompt)) for offset in TextCursor(-added).advance(pieces)]
