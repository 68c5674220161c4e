"""Rearranges a conversation for templates that have no place for some part of it."""

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

from saltern.text.messages import Message

_INSTRUCTIONS = ("system", "developer")


def arrangements(messages: list[Message], *, with_tools: bool) -> Iterator[list[Message]]:
    """The conversation as it is, and then in ever less faithful forms."""
    yield messages
    forms = [_merge_instructions(messages)]  # many templates take one system message only
    if forms[0] != messages:
        yield forms[0]
    with_tools |= any("tool_calls" in message for message in messages)
    if with_tools and (folded := _fold_instructions(forms[0])):
        # Gemma has no system role, and Mistral drops that message after a tool's result.
        forms.append(folded)
        yield folded
    if any("tool_calls" in message for message in messages):
        # Llama prints a call without its message's text. So does Mistral, which also wants exactly
        # one text from the assistant between two of the user's.
        yield from map(_text_apart_from_calls, forms)
        yield from (_one_text_a_turn(_text_apart_from_calls(form)) for form in forms)


def one_call_each(messages: Sequence[Message]) -> list[Message]:
    """Turn parallel calls into a run of single ones, each followed by its result."""
    result: list[Message] = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        if len(calls := message.get("tool_calls", ())) < 2:
            result.append(message)
            continue
        answers: dict[str, list[Message]] = {}
        while position < len(messages) and messages[position]["role"] == "tool":
            answer = messages[position]
            answers.setdefault(str(answer.get("tool_call_id")), []).append(answer)
            position += 1
        for call in calls:
            result += [{**message, "tool_calls": [call]}, *answers.pop(str(call.get("id")), ())]
            message = {"role": message["role"], "content": ""}
        result += [answer for unmatched in answers.values() for answer in unmatched]
    return result


def count_instructions(messages: Sequence[Message]) -> int:
    """The system and developer messages that open a conversation."""
    return sum(1 for _ in takewhile(lambda message: message["role"] in _INSTRUCTIONS, messages))


def _merge_instructions(messages: list[Message]) -> list[Message]:
    """One message at the start, for all of them wherever they stand."""
    instructions = [message for message in messages if message["role"] in _INSTRUCTIONS]
    if not instructions:
        return messages
    content = "\n\n".join(message["content"] for message in instructions)
    rest = (message for message in messages if message["role"] not in _INSTRUCTIONS)
    return [{**instructions[0], "content": content}, *rest]


def _fold_instructions(messages: Sequence[Message]) -> list[Message] | None:
    match messages:
        case [{"role": "system" | "developer"} as first, {"role": "user"} as user, *rest]:
            return [{**user, "content": f"{first['content']}\n\n{user['content']}"}, *rest]
    return None


def _text_apart_from_calls(messages: Sequence[Message]) -> list[Message]:
    result = []
    for message in messages:
        if "tool_calls" in message and message["content"]:
            said = {"role": message["role"], "content": message["content"]}
            result += [said, {**message, "content": ""}]
        else:
            result.append(message)
    return result


def _one_text_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Join what the assistant says between two user messages into one text, if need be empty."""
    result: list[Message] = []
    said: list[int] = []
    for by_user, group in groupby(messages, key=lambda message: message["role"] == "user"):
        if by_user and result and result[-1]["role"] == "tool" and not said:
            result.append({"role": "assistant", "content": ""})
        turn = dict(enumerate(group))
        said = [i for i, m in turn.items() if m["role"] == "assistant" and "tool_calls" not in m]
        if said:
            texts = [turn.pop(index)["content"] for index in said[:-1]]
            last = turn[said[-1]]
            turn[said[-1]] = {**last, "content": "\n\n".join([*texts, last["content"]])}
        result += turn.values()
    return result
