"""OpenAI's chat completions."""

from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response

from saltern.contracts.errors import InvalidRequest
from saltern.frontends.http.access import require_service
from saltern.frontends.http.body import Unsupported, documented
from saltern.frontends.http.choices import answer_with_choices
from saltern.frontends.http.context import ServerContext
from saltern.frontends.http.fields import GenerationFields, TopCount
from saltern.frontends.http.generation import Part
from saltern.frontends.http.intake import Intake
from saltern.frontends.http.logprobs import LogprobWriter
from saltern.frontends.http.router import group_router
from saltern.frontends.http.template_fields import Messages, TemplateFields
from saltern.frontends.outputs import RequestOutput
from saltern.frontends.served import ServedModel


class ChatBody(GenerationFields, TemplateFields):
    messages: Messages
    logprobs: bool = False
    top_logprobs: TopCount = 0

    unsupported: ClassVar[Unsupported] = {
        **GenerationFields.unsupported,
        **TemplateFields.unsupported,
        "audio": (),
        "echo": (False,),
        "modalities": (["text"], []),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }


def chat_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("chat", require_service(context))

    @router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
    async def create_chat_completion(request: Request) -> Response:
        """Continue a conversation."""
        return await answer_with_choices(
            request, ChatBody, _Chat, context, intake, id_prefix="chatcmpl"
        )

    return router


class _Chat:
    def __init__(self, body: ChatBody, model: ServedModel, reply_id: str) -> None:
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", param="top_logprobs")
        params = body.sampling_params(
            logprobs=body.top_logprobs if body.logprobs else None,
            prompt_logprobs=body.prompt_logprobs,
        )
        job = model.prepare(
            body.encode_messages(body.messages, model),
            params,
            request_id=reply_id,
            cache_salt=body.cache_salt,
            priority=body.priority,
            stream=body.stream,
            prompt_param="messages",
        )
        self.jobs = [job]
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        self._body = body
        self._logprobs = LogprobWriter(
            model.tokenizer.vocabulary,
            job.request.sampling,
            body.top_logprobs,
            body.return_tokens_as_token_ids,
        )

    def choice(self, part: Part) -> dict[str, Any]:
        body = self._body
        role = {} if body.stream else {"role": "assistant"}
        choice: dict[str, Any] = {
            "index": part.index,
            "delta" if body.stream else "message": {**role, "content": part.text},
            "logprobs": self._logprobs.chat(part) if body.logprobs else None,
            "finish_reason": part.choice.finish_reason,
            "stop_reason": part.choice.stop_reason,
        }
        if body.return_token_ids:
            choice["token_ids"] = part.tokens
        return choice

    def openings(self) -> list[dict[str, Any]]:
        # OpenAI's client gathers a stream correctly only if choices appear in order, and empty.
        delta = {"role": "assistant", "content": ""}
        return [
            {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            for index in range(self.jobs[0].n)
        ]

    def prompt_fields(self, result: RequestOutput) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self._body.return_token_ids:
            fields["prompt_token_ids"] = result.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = result.prompt_logprobs
        return fields
