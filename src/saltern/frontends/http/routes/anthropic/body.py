"""The body of a Messages request, and the job that it asks for."""

import json
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, WithJsonSchema

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.grammar.structured import StructuredOutputs
from saltern.contracts.limits import MAX_TOKENIZED
from saltern.contracts.sampling import SamplingParams
from saltern.frontends.http.dialects.media import ImageDataFields
from saltern.frontends.http.dialects.single import SingleReplyFields
from saltern.frontends.http.routes.anthropic.history import read_history
from saltern.frontends.http.wire.body import Body, Items, Unsupported, described
from saltern.frontends.prompts.prompt import Prompt
from saltern.frontends.served import Job, ServedModel
from saltern.frontends.wording import quote, respelled
from saltern.text.conversation import Conversation

_MESSAGE_SCHEMA = {
    "type": "object",
    "required": ["role", "content"],
    "properties": {
        "role": {"enum": ["user", "assistant", "system"]},
        "content": {"type": ["string", "array"], "items": {"type": "object"}},
    },
}
_SPELLINGS = {
    "continue_final_message": "a final assistant message",
    "enable_thinking": "thinking",
    "prompt": "input_ids",
    "reasoning_effort": "output_config.effort",
    "thinking_budget": "thinking.budget_tokens",
}


class Tool(Body):
    name: str | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool | None = None
    eager_input_streaming: bool | None = None

    def as_function(self, where: str) -> dict[str, Any]:
        if self.type not in (None, "custom"):
            rule = "which this server does not have: give a tool of your own"
            raise InvalidRequest(f"{where} has type {quote(self.type)}, {rule}", param="tools")
        if self.name is None or self.input_schema is None:
            raise InvalidRequest(f"{where} must have a name and an input_schema", param="tools")
        examples = [
            f"Example input: {json.dumps(example, ensure_ascii=False)}"
            for example in self.input_examples or ()
        ]
        function = {
            "name": self.name,
            "description": "\n".join(filter(None, [self.description, *examples])) or None,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        given = {name: value for name, value in function.items() if value is not None}
        return {"type": "function", "function": given}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_openai(self) -> str | dict[str, Any]:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("tool_choice of type tool must have a name", param="tool_choice")
        return {"type": "function", "function": {"name": self.name}}


class Thinking(Body):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Annotated[int, Field(ge=1)] | None = None
    display: Literal["summarized", "omitted"] | None = None


class Format(Body):
    type: Literal["json_schema"]
    json_schema: Annotated[dict[str, Any], Field(alias="schema")]


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None
    task_budget: Annotated[None, described("left out: this server does not support it")] = None


class ContextManagement(Body):
    edits: Items[dict[str, Any]] | None = None

    def check(self) -> None:
        """Claude Code always sends the one edit that changes nothing."""
        for index, edit in enumerate(self.edits or ()):
            match edit:
                case {"type": "clear_thinking_20251015", "keep": "all" | {"type": "all"}}:
                    continue
            message = f"context_management.edits[{index}] is not supported by this server"
            raise InvalidRequest(f"{message}, which edits no history", param="context_management")


class CountBody(SingleReplyFields, ImageDataFields):
    messages: Items[Annotated[dict[str, Any], WithJsonSchema(_MESSAGE_SCHEMA)]] | None = None
    system: Annotated[
        str | Items[dict[str, Any]] | None, described("a string or a list of blocks")
    ] = None
    tools: Items[Tool] | None = None
    tool_choice: Annotated[
        ToolChoice | Literal["auto", "any"],  # LMDeploy takes the bare words
        described("an object whose type is auto, any, tool or none"),
    ] = "auto"
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: Format | None = None  # the beta's name for output_config.format
    context_management: ContextManagement | None = None
    input_ids: Items[int] | None = None

    unsupported: ClassVar[Unsupported] = {
        **{
            name: each
            for name, each in SingleReplyFields.unsupported.items()
            if name != "image_data"
        },
        "compaction": (),
        "container": (),
        "mcp_servers": ([],),
        "resumption": (),
        "thread": (),
    }

    @property
    def choice(self) -> ToolChoice:
        given = self.tool_choice
        return ToolChoice(type=given) if isinstance(given, str) else given

    def count(self, model: ServedModel) -> int:
        try:
            conversation = self.conversation(model)
            if self.input_ids and self.image_data:
                return len(self.with_images(self.input_ids, model, "input_ids").tokens)
            if self.input_ids:
                return len(model.encode_prompt(self.input_ids, max_tokens=MAX_TOKENIZED))
            return len(model.encode_chat(conversation, max_tokens=MAX_TOKENIZED))
        except InvalidRequest as error:
            raise respelled(error, _SPELLINGS) from None

    def conversation(self, model: ServedModel) -> Conversation:
        self._check_source()
        if self.context_management:
            self.context_management.check()
        turns = read_history(self.system, self.messages or ())
        prefill = bool(turns) and turns[-1].role == "assistant"
        if prefill and turns[-1].calls:
            message = "messages ends with a tool_use, which a user's tool_result must follow"
            raise InvalidRequest(message, param="messages")
        if prefill and not any([*turns[-1].pieces, *turns[-1].reasoning]):
            prefill, turns = False, turns[:-1]
        thinking, effort = self._thinking() if model.thinks else (None, None)
        tools = [tool.as_function(f"tools[{index}]") for index, tool in enumerate(self.tools or ())]
        return Conversation(
            messages=[turn.message() for turn in turns],
            tools=tools or None,
            tool_choice=self.choice.as_openai(),
            parallel_tool_calls=not self.choice.disable_parallel_tool_use,
            enable_thinking=thinking,
            reasoning_effort=effort,
            add_generation_prompt=not prefill,
            continue_final_message=prefill,
            allow_special_tokens=self.allow_special_tokens,
            chat_template_kwargs=self.chat_template_kwargs,
            mm_processor_kwargs=self.mm_processor_kwargs,
            media_io_kwargs=self.media_io_kwargs,
        )

    def _thinking(self) -> tuple[bool | None, str | None]:
        """The switch and the effort. They allow thinking, so a model with none needs neither."""
        if self.thinking and self.thinking.type == "disabled":
            return False, None
        effort = self.output_config.effort if self.output_config else None
        return True if self.thinking else None, effort

    def _check_source(self) -> None:
        if not self.input_ids:
            self.refuse_image_data()
        if not self.input_ids and not self.messages:
            raise InvalidRequest("messages must hold at least one message", param="messages")
        if self.input_ids and (self.messages or self.system):
            message = "input_ids is a whole prompt, so messages and system must be empty"
            raise InvalidRequest(message, param="input_ids")


class MessagesBody(CountBody):
    max_tokens: int
    stop_sequences: Items[str] | None = None
    return_token_ids: bool = False

    def job(self, model: ServedModel, request_id: str) -> Job:
        try:
            params = self._params()
            return model.prepare_chat(
                replace(self.conversation(model), thinking_budget=self._budget(model)),
                params,
                prompt=self._plain_prompt(model),
                request_id=request_id,
                cache_salt=self.cache_salt,
                priority=self.priority,
            )
        except InvalidRequest as error:
            raise self._as_anthropic_says_it(error, model) from None

    def _plain_prompt(self, model: ServedModel) -> Prompt | list[int] | None:
        if self.input_ids and self.image_data:
            return self.with_images(self.input_ids, model, "input_ids")
        return model.encode_prompt(self.input_ids) if self.input_ids else None

    def _params(self) -> SamplingParams:
        answer_format = None
        if given := (self.output_config and self.output_config.format) or self.output_format:
            param = "output_format" if given is self.output_format else "output_config.format"
            answer_format = StructuredOutputs(json=given.json_schema, param=param)
        params = self.params_with(answer_format)
        if self.stop_sequences and self.stop:
            raise InvalidRequest("give only one of stop and stop_sequences", param="stop_sequences")
        return replace(params, stop=self.stop_sequences) if self.stop_sequences else params

    def _budget(self, model: ServedModel) -> int | None:
        """None unless it can bind, since it takes a grammar."""
        thinking = self.thinking if model.thinks else None
        if thinking is None or thinking.type == "disabled" or thinking.budget_tokens is None:
            return None
        binds = thinking.budget_tokens < min(self.max_tokens - 1, model.info.max_model_len)
        return thinking.budget_tokens if binds else None

    def _as_anthropic_says_it(self, error: InvalidRequest, model: ServedModel) -> InvalidRequest:
        """Claude Code looks for these words, and then asks for less or compacts its history."""
        words = None
        if error.param == "messages" and "is too long" in str(error):
            words = "prompt is too long"
        elif error.param == "max_tokens" and "maximum context length" in str(error):
            excess = f"{self.count(model)} + {self.max_tokens} > {model.info.max_model_len}"
            words = f"input length and `max_tokens` exceed context limit: {excess}"
        stop = {} if self.stop else {"stop": "stop_sequences"}
        error = respelled(error, _SPELLINGS | self.spellings | stop)
        return error if words is None else InvalidRequest(f"{words}; {error}", param=error.param)
