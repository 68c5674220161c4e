"""Tools, calls and results as plain messages, for a template that has no place for them."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from saltern.text.history import count_instructions
from saltern.text.messages import Message
from saltern.text.tools import Tool

Spell = Callable[[str, str], str]
"""A call's text, from its name and its arguments."""

_INSTRUCTION = "Call one of these functions when it helps:\n{tools}"
_RESULT = "Result: {}"  # in tags, it is what a small model would write instead of a call
# A model that was not trained to call, such as SmolLM2-360M, follows an example but not a rule.
_EXAMPLE: Sequence[Message] = (
    {"role": "user", "content": "What time is it in Oslo?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "get_time", "arguments": {"city": "Oslo"}}}],
    },
    {"role": "tool", "content": "noon"},
    {"role": "assistant", "content": "It is noon in Oslo."},
)


def with_tool_prompt(
    messages: Sequence[Message], tools: Sequence[Tool], default_system: Callable[[], str]
) -> list[Message]:
    """`default_system` gives the text that the template would print for want of instructions."""
    count = count_instructions(messages)
    opening = [message["content"] for message in messages[:count]] or [default_system()]
    listed = "\n".join(_json(tool.definition()) for tool in tools)
    system = "\n\n".join(filter(None, [*opening, _INSTRUCTION.format(tools=listed)]))
    return [{"role": "system", "content": system}, *_EXAMPLE, *messages[count:]]


def calls_as_text(messages: Sequence[Message], spell: Spell) -> list[Message]:
    """Results become a user's message, which takes in the next, so that roles still alternate."""
    turns: list[tuple[Message, list[str]]] = []
    after_result = False
    for message in messages:
        role, texts = message["role"], [message["content"]]
        if role == "tool":
            texts = [_RESULT.format(texts[0])]
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            texts.append(spell(name, arguments if isinstance(arguments, str) else _json(arguments)))
        if after_result and role in ("tool", "user"):
            turns[-1][1].extend(texts)
        else:
            fields = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append(({"role": "user"} if role == "tool" else fields, texts))
        after_result = role == "tool"
    return [{**fields, "content": "\n".join(filter(None, texts))} for fields, texts in turns]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
