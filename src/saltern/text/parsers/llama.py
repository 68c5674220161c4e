"""Llama 3: `{"name": ..., "parameters": {...}}`, as the whole reply or after `<|python_tag|>`."""

from saltern.contracts.grammar.lark import text_fragment
from saltern.text.history import one_call_each
from saltern.text.parsers.format import CallFormat, CallGrammar
from saltern.text.parsers.json_call import call_object, read_call_object
from saltern.text.parsers.reply import Reply
from saltern.text.parsers.rules import Rules

_TAG = "<|python_tag|>"
_PROSE = r"/[ \n\r\t]*[^{ \n\r\t](?s:.*)/"  # a brace at the start opens a call


def found_in(template: str) -> bool:
    return "ipython" in template and '"parameters"' in template.replace("\\", "")


async def _read(reply: Reply) -> None:
    more = True
    while more:
        while await read_call_object(reply):
            if await reply.accept(";"):
                reply.drop()
        more = await reply.copy_until(_TAG)


def _call(name: str, arguments: str) -> str:
    # Cut where JSON's tokens are. The lexer never backs up, and a JSON answer begins the same way.
    pieces = ("{", '"name"', ":", " ", f'"{name}"', ",", " ", '"parameters"', ":", " ")
    return f'{" ".join(map(text_fragment, pieces))} {arguments} "}}"'


def _grammar(rules: Rules) -> CallGrammar:
    calls = rules.calls(rules.any_call(_call), "; ")
    forced = f"{rules.marker(_TAG)}? {calls}"
    return CallGrammar(forced, f"{forced} | {rules.marker(_TAG, after=_PROSE)} {calls} | {_PROSE}")


LLAMA = CallFormat(
    markers=(_TAG,),
    openers=(_TAG, "{"),
    read=_read,
    grammar=_grammar,
    spell=lambda name, arguments: call_object(name, arguments, "parameters"),
    endings=("<|eom_id|>",),
    history=one_call_each,
)
