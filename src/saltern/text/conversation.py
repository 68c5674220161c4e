"""What every chat dialect is translated to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """Messages, tools and tool choice are in the form of OpenAI's chat completions.

    Nothing is checked until it is rendered. A refusal's `param` is the name of a field here.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    enable_thinking: bool | None = None  # None leaves it to the template
    reasoning_effort: str | None = None
    thinking_budget: int | None = None  # in tokens, from 1
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    allow_special_tokens: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    media_io_kwargs: Mapping[str, Any] | None = None
