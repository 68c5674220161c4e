"""OpenAI's chat completions."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response

from saltern.contracts.errors import InvalidRequest
from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.choices import answer_with_choices
from saltern.frontends.http.dialects.fields import GenerationFields, TopCount
from saltern.frontends.http.dialects.generation import Part
from saltern.frontends.http.dialects.logprobs import LogprobWriter, token_fields
from saltern.frontends.http.dialects.media import ImageDataFields
from saltern.frontends.http.dialects.template_fields import Messages, TemplateFields
from saltern.frontends.http.wire.access import require_service
from saltern.frontends.http.wire.body import Items, Unsupported, described, documented
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.outputs import CompletionOutput, RequestOutput
from saltern.frontends.prompts.prompt import Prompt
from saltern.frontends.served import ServedModel
from saltern.frontends.wording import respelled
from saltern.text.messages import read_messages
from saltern.text.parsers.events import CallArguments, CallStart, Event, Reasoning, Text

# The fields that act only through the template.
_TEMPLATE_INPUTS = ("tools", "chat_template_kwargs", "continue_final_message")
_THINKING_INPUTS = ("enable_thinking", "reasoning_effort")


class ChatBody(GenerationFields, TemplateFields, ImageDataFields):
    messages: Annotated[Messages | str, described("a list of objects, or a string")]
    input_ids: Items[int] | None = None
    do_preprocess: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0

    unsupported: ClassVar[Unsupported] = {
        **{
            name: neutral
            for base in (GenerationFields, TemplateFields)
            for name, neutral in base.unsupported.items()
            if name not in ("input_ids", "do_preprocess", "image_data")
        },
        "audio": (),
        "echo": (False,),
        "modalities": (["text"], []),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    def plain_prompt(self, model: ServedModel) -> Prompt | list[int] | None:
        """The tokens, if the body takes one of LMDeploy's three ways around the template."""
        prompt: str | list[int]
        if not self.input_ids:
            self.refuse_image_data()
        if self.input_ids:
            if self.messages:
                raise InvalidRequest("input_ids needs messages to be empty", param="input_ids")
            prompt, param = self.input_ids, "input_ids"
        elif isinstance(self.messages, str):
            prompt, param = self.messages, "messages"
        elif not self.do_preprocess:
            messages = read_messages(self.messages, developer_role=True)
            if any("tool_calls" in message for message in messages):
                raise InvalidRequest("tool calls need the chat template", param="do_preprocess")
            prompt, param = "".join(message["content"] for message in messages), "messages"
        else:
            return None
        given = vars(self)
        unusable = [name for name in _TEMPLATE_INPUTS if given[name]]
        unusable += [name for name in _THINKING_INPUTS if given[name] is not None]
        if unusable:
            message = f"{unusable[0]} needs the chat template, which this prompt goes around"
            raise InvalidRequest(message, param=unusable[0])
        if self.image_data:
            return self.with_images(prompt, model, param, self.truncation(model))
        try:
            framed = self.add_special_tokens is not False
            return self.prompt_tokens(prompt, model, add_special_tokens=framed)
        except InvalidRequest as error:
            raise respelled(error, {"prompt": param}) from None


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
        job = model.prepare_chat(
            body.conversation([] if isinstance(body.messages, str) else body.messages),
            params,
            prompt=body.plain_prompt(model),
            truncation=body.truncation(model),
            request_id=reply_id,
            cache_salt=body.cache_salt,
            priority=body.priority,
            stream=body.stream,
        )
        self.jobs = [job]
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        self._body = body
        # A message of calls alone has null content, and so must the sum of its chunks.
        self._no_text = None if body.tools and body.tool_choice != "none" else ""
        self._logprobs = LogprobWriter(
            model.tokenizer.vocabulary,
            job.request.sampling,
            body.top_logprobs,
            body.return_tokens_as_token_ids,
        )

    def choice(self, part: Part) -> dict[str, Any]:
        body = self._body
        return {
            "index": part.index,
            "delta" if body.stream else "message": self._message(part.choice),
            "logprobs": self._logprobs.chat(part) if body.logprobs else None,
            "finish_reason": part.choice.finish_reason,
            "stop_reason": part.choice.stop_reason,
            **token_fields(body, part),
        }

    def openings(self) -> list[dict[str, Any]]:
        # OpenAI's client gathers a stream correctly only if choices appear in order, and empty.
        delta = {"role": "assistant", "content": self._no_text}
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

    def _message(self, choice: CompletionOutput) -> dict[str, Any]:
        if self._body.stream:
            fields = _spelled(choice.events_diff, numbered=True)
        else:
            fields = {"role": "assistant", **_spelled(choice.events, numbered=False)}
        if "content" not in fields:
            without_calls = choice.finish_reason is not None and not choice.tool_calls
            fields["content"] = "" if without_calls else self._no_text
        return fields


def _spelled(events: Sequence[Event], *, numbered: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    calls: dict[int, dict[str, Any]] = {}  # OpenAI's client needs one entry a call in each chunk
    for event in events:
        match event:
            case Text(text):
                fields["content"] = fields.get("content", "") + text
            case Reasoning(text):
                fields["reasoning"] = fields.get("reasoning", "") + text
                fields["reasoning_content"] = fields["reasoning"]
            case CallStart(index, call_id, name):
                function = {"name": name, "arguments": ""}
                calls[index] = {"id": call_id, "type": "function", "function": function}
            case CallArguments(index, text):
                calls.setdefault(index, {"function": {}})["function"]["arguments"] = text
    if calls:
        fields["tool_calls"] = [
            {"index": index, **call} if numbered else call for index, call in calls.items()
        ]
    return fields
