"""The body of a Responses request, and the job that it asks for."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, WithJsonSchema

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.grammar.structured import StructuredOutputs
from saltern.contracts.sampling import SamplingParams
from saltern.frontends.http.dialects.fields import TopCount
from saltern.frontends.http.dialects.single import SingleReplyFields
from saltern.frontends.http.routes.responses.history import read_history
from saltern.frontends.http.wire.body import Body, Items, Unsupported, described
from saltern.frontends.served import Job, ServedModel
from saltern.frontends.wording import quote, respelled
from saltern.text.conversation import Conversation

_ITEM_SCHEMA = {
    "type": "object",
    "properties": {
        "type": {"enum": ["message", "function_call", "function_call_output", "reasoning"]},
        "role": {"enum": ["user", "assistant", "system", "developer"]},
        "content": {"type": ["string", "array"], "items": {"type": "object"}},
    },
}
_SPELLINGS = {"messages": "input", "reasoning_effort": "reasoning.effort"}
_WITH_LOGPROBS = "message.output_text.logprobs"


class Tool(Body):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def as_function(self, where: str) -> dict[str, Any]:
        if self.type != "function":
            rule = "but this server has only tools of type function"
            raise InvalidRequest(f"{where} has type {quote(self.type)}, {rule}", param="tools")
        if self.name is None:
            raise InvalidRequest(f"{where} must have a name beside its type", param="tools")
        function = {name: value for name, value in self if value is not None and name != "type"}
        return {"type": "function", "function": function}


class Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    json_schema: Annotated[dict[str, Any] | None, Field(alias="schema")] = None
    strict: bool | None = None

    def constraint(self) -> StructuredOutputs | None:
        param = "text.format"
        if self.type != "json_schema":
            return None if self.type == "text" else StructuredOutputs(json_object=True, param=param)
        if self.json_schema is None:
            raise InvalidRequest(f"{param}.schema is required", param=param)
        return StructuredOutputs(json=self.json_schema, param=param)

    def echo(self) -> dict[str, Any]:
        if self.type != "json_schema":
            return {"type": self.type}
        named = {"type": self.type, "name": self.name or "response", "schema": self.json_schema}
        return {**named, "description": self.description, "strict": self.strict}


class TextConfig(Body):
    format: Format | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningConfig(Body):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["auto"] | None = None  # the reasoning comes whole, so there is none
    generate_summary: Literal["auto"] | None = None
    context: Literal["auto"] | None = None
    mode: Literal["standard"] | None = None


class CacheOptions(Body):
    prewarm: bool | None = None


class ResponseBody(SingleReplyFields):
    input: Annotated[
        str | Items[Annotated[dict[str, Any], WithJsonSchema(_ITEM_SCHEMA)]],
        described("a string or a list of items"),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[Tool] | None = None
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | dict[str, Any],
        described("auto, none, required or an object"),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    include: Items[str] | None = None
    top_logprobs: TopCount = 0
    metadata: Annotated[dict[str, str], Field(fail_fast=True)] | None = None
    prompt_cache_options: CacheOptions | None = None
    truncation_mode: Annotated[Literal["auto", "disabled"], Field(alias="truncation")] = "disabled"

    unsupported: ClassVar[Unsupported] = {
        **SingleReplyFields.unsupported,
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "input_ids": ([],),
        "moderation": (),
        "previous_response_id": (),
        "prompt": (),
        "return_logprob": (False,),
        "return_token_ids": (False,),
    }

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or _WITH_LOGPROBS in (self.include or ())

    def job(self, model: ServedModel, request_id: str) -> Job:
        try:
            return model.prepare_chat(
                self._conversation(),
                self._params(),
                request_id=request_id,
                cache_salt=self.cache_salt,
                priority=self.priority,
            )
        except InvalidRequest as error:
            limit = {} if self.max_output_tokens is None else {"max_tokens": "max_output_tokens"}
            raise respelled(error, _SPELLINGS | self.spellings | limit) from None

    def echo(self) -> dict[str, Any]:
        """The fields that a response repeats. Call it once `job` has checked them."""
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning and self.reasoning.effort, "summary": None},
            "text": {"format": self._format().echo()},
            "tool_choice": self.tool_choice,
            "tools": [dict(tool) for tool in self.tools or ()],
            "top_logprobs": self.top_logprobs,
        }

    def _format(self) -> Format:
        return (self.text and self.text.format) or Format(type="text")

    def _params(self) -> SamplingParams:
        logprobs = self.top_logprobs if self.wants_logprobs else None
        params = self.params_with(self._format().constraint(), logprobs=logprobs)
        prewarm = self.prompt_cache_options and self.prompt_cache_options.prewarm
        limit = 0 if prewarm else self.max_output_tokens
        return params if limit is None else replace(params, max_tokens=limit)

    def _conversation(self) -> Conversation:
        if self.input == []:
            raise InvalidRequest("input must not be empty", param="input")
        tools = [tool.as_function(f"tools[{index}]") for index, tool in enumerate(self.tools or ())]
        return Conversation(
            messages=[turn.message() for turn in read_history(self.instructions, self.input)],
            tools=tools or None,
            tool_choice=_chat_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            allow_special_tokens=self.allow_special_tokens,
            chat_template_kwargs=self.chat_template_kwargs,
            mm_processor_kwargs=self.mm_processor_kwargs,
            media_io_kwargs=self.media_io_kwargs,
        )


def _chat_choice(choice: str | dict[str, Any]) -> str | dict[str, Any]:
    match choice:
        case str():
            return choice
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": list(map(_named_function, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return _named_function(choice)


def _named_function(choice: object) -> dict[str, Any]:
    match choice:
        case {"type": "function", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
        case {"type": "allowed_tools"}:
            rule = "of type allowed_tools must have a mode of auto or required, and tools"
        case {"type": kind} if kind != "function":
            rule = f"has type {quote(kind)}, but this server has only tools of type function"
        case _:
            rule = "must have a type and a name"
    raise InvalidRequest(f"tool_choice {rule}", param="tool_choice")
