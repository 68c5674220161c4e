"""Hermes and Qwen: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, once for each call.

SmolLM2 puts a list of such objects between one pair of tags.
"""

from saltern.text.parsers.format import CallFormat, CallGrammar
from saltern.text.parsers.json_call import (
    call_object,
    call_opening,
    read_call_list,
    read_call_object,
)
from saltern.text.parsers.reply import Reply
from saltern.text.parsers.rules import ANY_TEXT, Rules

OPEN, CLOSE = "<tool_call>", "</tool_call>"


def found_in(template: str) -> bool:
    """Qwen3-Coder and GLM have the same tags, with XML between them."""
    return OPEN in template and "<function=" not in template and "<arg_key>" not in template


async def _read(reply: Reply) -> None:
    while await reply.copy_until(OPEN):
        read = read_call_list if await reply.after_space() == "[" else read_call_object
        if await read(reply) and await reply.accept(CLOSE):
            reply.drop()


def _grammar(rules: Rules) -> CallGrammar:
    call = rules.any_call(lambda name, arguments: f"{call_opening(name)} {arguments}")
    rest = rf'/[ \n]/? {call} "}}" /[ \n]/? {rules.marker(CLOSE)}'
    after_text = f"{rules.marker(OPEN, after=ANY_TEXT)} {rest}"
    return CallGrammar(
        forced=rules.calls(f"{rules.marker(OPEN)} {rest}", "\n"),
        free=f"({after_text})* {ANY_TEXT}" if rules.parallel else f"{after_text} | {ANY_TEXT}",
    )


HERMES = CallFormat(
    markers=(OPEN, CLOSE),
    openers=(OPEN,),
    read=_read,
    grammar=_grammar,
    spell=lambda name, arguments: f"{OPEN}\n{call_object(name, arguments)}\n{CLOSE}",
)
