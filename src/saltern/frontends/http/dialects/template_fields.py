"""The request fields that say how messages become a prompt."""

from typing import Annotated, Any, ClassVar

from pydantic import WithJsonSchema

from saltern.frontends.http.dialects.media import MediaFields
from saltern.frontends.http.wire.body import Items, Unsupported, described
from saltern.frontends.served import ServedModel
from saltern.text.conversation import Conversation

_MESSAGE_SCHEMA = {
    "type": "object",
    "required": ["role"],
    "properties": {
        "role": {
            "type": "string",
            "examples": ["system", "developer", "user", "assistant", "tool"],
        },
        "content": {"type": ["string", "array", "null"], "items": {"type": "object"}},
    },
}

Messages = Items[Annotated[dict[str, Any], WithJsonSchema(_MESSAGE_SCHEMA)]]


class TemplateFields(MediaFields):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    allow_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Items[dict[str, Any]] | None = None
    tool_choice: Annotated[str | dict[str, Any], described("a string or an object")] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None

    unsupported: ClassVar[Unsupported] = {
        "chat_template": (),
        "documents": ([],),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "do_preprocess": (True,),
    }

    def conversation(self, messages: list[dict[str, Any]]) -> Conversation:
        return Conversation(
            messages=messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            enable_thinking=self.enable_thinking,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=bool(self.add_special_tokens),
            allow_special_tokens=self.allow_special_tokens,
            chat_template_kwargs=self.chat_template_kwargs,
            mm_processor_kwargs=self.mm_processor_kwargs,
            media_io_kwargs=self.media_io_kwargs,
        )

    def encode_messages(
        self, messages: list[dict[str, Any]], model: ServedModel, *, max_tokens: int | None = None
    ) -> list[int]:
        return model.encode_chat(self.conversation(messages), max_tokens=max_tokens)
