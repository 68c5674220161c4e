"""Mistral: `[TOOL_CALLS]` and a JSON list of calls, or `[TOOL_CALLS]NAME[ARGS]{...}` for each."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from saltern.contracts.grammar.lark import text_fragment
from saltern.contracts.limits import MAX_TOOL_NAME_CHARACTERS
from saltern.text.messages import Message
from saltern.text.parsers.format import CallFormat, CallGrammar
from saltern.text.parsers.json_call import call_object, call_opening, read_arguments, read_call_list
from saltern.text.parsers.reply import SPACES, Reply
from saltern.text.parsers.rules import ANY_TEXT, Rules

_CALLS, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ID_PATTERN = "[A-Za-z0-9]{9}"  # the templates refuse any other id


def found_in(template: str) -> bool:
    return _CALLS in template


def for_template(template: str) -> CallFormat:
    """Both forms are read. The template says which one a grammar should ask for."""
    return NAMED if _ARGS in template else LISTED


async def _read(reply: Reply) -> None:
    while await reply.copy_until(_CALLS):
        if await reply.after_space() == "[":
            await read_call_list(reply)
            continue
        name = await _read_word(reply)
        if await reply.accept(_ID):
            await _read_word(reply)
        await reply.accept(_ARGS)
        await read_arguments(reply, name)


async def _read_word(reply: Reply) -> str:
    word = ""
    while len(word) <= MAX_TOOL_NAME_CHARACTERS:
        if len(symbol := await reply.peek()) != 1 or symbol == "{" or symbol in SPACES:
            break
        word += reply.take()
    return word


def _listed_grammar(rules: Rules) -> CallGrammar:
    call = rules.any_call(lambda name, arguments: f"{call_opening(name)} {arguments}")
    items = rules.calls(f'{call} /, "id": "{_ID_PATTERN}"/? "}}"', ", ")
    return _opened(rules, f'/ ?\\[/ {items} "]"')


def _named_grammar(rules: Rules) -> CallGrammar:
    between = f"({rules.marker(_ID)} /{_ID_PATTERN}/)? {rules.marker(_ARGS)}"
    call = rules.any_call(lambda name, arguments: f"{text_fragment(name)} {between} {arguments}")
    return _opened(rules, f"{call} ({rules.marker(_CALLS)} {call})*" if rules.parallel else call)


def _opened(rules: Rules, rest: str) -> CallGrammar:
    free = f"{rules.marker(_CALLS, after=ANY_TEXT)} {rest} | {ANY_TEXT}"
    return CallGrammar(f"{rules.marker(_CALLS)} {rest}", free)


def _with_short_ids(messages: Sequence[Message]) -> list[Message]:
    result = [dict(message) for message in messages]
    for message in result:
        if message["role"] == "tool":
            message["tool_call_id"] = _short(message.get("tool_call_id"))
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [{**call, "id": _short(call.get("id"))} for call in calls]
    return result


def _short(call_id: object) -> str:
    if isinstance(call_id, str) and re.fullmatch(_ID_PATTERN, call_id):
        return call_id
    return hashlib.sha256(str(call_id).encode()).hexdigest()[:9]


LISTED = CallFormat(
    markers=(_CALLS, _ID, _ARGS),
    openers=(_CALLS,),
    read=_read,
    grammar=_listed_grammar,
    spell=lambda name, arguments: f"{_CALLS}[{call_object(name, arguments)}]",
    new_id=lambda: secrets.token_hex(5)[:9],
    history=_with_short_ids,
)
NAMED = replace(
    LISTED,
    grammar=_named_grammar,
    spell=lambda name, arguments: f"{_CALLS}{name}{_ARGS}{arguments}",
)
