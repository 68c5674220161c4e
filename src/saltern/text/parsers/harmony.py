"""gpt-oss's Harmony: a reply is a run of messages, each with a header that names its channel.

    <|channel|>analysis<|message|>...<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}

`analysis` is reasoning, `final` and `commentary` are text, and a message to a function is a call.
The recipient may also stand before the channel. A call ends the reply, with `<|call|>`.
"""

import re

from saltern.contracts.grammar.lark import text_fragment
from saltern.text.history import one_call_each
from saltern.text.parsers.events import Reasoning, Text
from saltern.text.parsers.format import CallFormat, CallGrammar, ThinkingFormat
from saltern.text.parsers.json_call import add_call, read_arguments
from saltern.text.parsers.reply import END, Reply, Start
from saltern.text.parsers.rules import ANY_TEXT, Rules

_START, _CHANNEL, _TYPE, _BODY = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_CLOSERS = _END, _CALL, _RETURN = "<|end|>", "<|call|>", "<|return|>"
_MARKERS = (_START, _CHANNEL, _TYPE, _BODY, *_CLOSERS)
_CHANNELS = ("analysis", "commentary", "final")
_LONGEST_HEADER = 256
_RECIPIENT = re.compile(r"\bto=(\S*)")


def found_in(template: str) -> bool:
    return _CHANNEL in template and _BODY in template


def _start(prompt_end: str, continued: str) -> Start:
    if prompt_end.endswith(f"analysis{_BODY}"):
        return "thinking"
    return "answering" if continued or prompt_end.endswith(_BODY) else "fresh"


async def _read(reply: Reply) -> None:
    start = reply.expected.start
    if start != "fresh":
        await _read_body(reply, Reasoning if start == "thinking" else Text)
    while await reply.after_space() != END:
        header = await _read_header(reply)
        channel = next((word for word in header.split() if word in _CHANNELS), None)
        recipient = _RECIPIENT.search(header)
        if await reply.peek() == END and _only_begun(header):
            reply.drop()
        elif header and await reply.accept(_BODY):
            if recipient:
                await _read_call(reply, recipient[1].removeprefix("functions."))
            elif channel:
                reply.drop()
                await _read_body(reply, Reasoning if channel == "analysis" else Text)
                continue
        await _read_body(reply, Text)


async def _read_header(reply: Reply) -> str:
    """The header's words, with a space for each marker. Empty if no header begins here."""
    header = ""
    if await reply.peek() not in (_START, _CHANNEL):
        for letter in "to=":
            if await reply.peek() != letter:
                return ""
            header += reply.take()
    while len(header) < _LONGEST_HEADER:
        symbol = await reply.peek()
        if symbol in (END, _BODY, *_CLOSERS):
            break
        reply.take()
        header += symbol if len(symbol) == 1 else " "
    return header


def _only_begun(header: str) -> bool:
    known = ("assistant", *_CHANNELS)
    words = header.split()
    return bool(header) and all(any(name.startswith(word) for name in known) for word in words)


async def _read_call(reply: Reply, name: str) -> None:
    if reply.may_call(name) and await reply.after_space() in _CLOSERS:
        add_call(reply, name, "{}")
    else:
        await read_arguments(reply, name)


async def _read_body(reply: Reply, kind: type[Text | Reasoning]) -> None:
    if await reply.copy_until(*_CLOSERS, kind=kind):
        reply.drop()


def _to_next_message(rules: Rules, text: str = ANY_TEXT) -> str:
    return f'{rules.marker(_END, after=text)} {rules.marker(_START)} "assistant"'


def _header(rules: Rules, channel: str) -> str:
    return f'{rules.marker(_CHANNEL)} "{channel}" {rules.marker(_BODY)}'


def _thinking_grammar(rules: Rules) -> str:
    rest = f'{rules.thought(_END)} {rules.marker(_START)} "assistant"'
    if rules.start == "fresh":
        return f"({_header(rules, 'analysis')} {rest})?"
    return rest if rules.start == "thinking" else ""


def _answer_opening(rules: Rules) -> str:
    return "" if rules.start == "answering" else _header(rules, "final")


def _call_grammar(rules: Rules) -> CallGrammar:
    channel = f'{rules.marker(_CHANNEL)} "commentary"'
    rest = f'(" "? {rules.marker(_TYPE)} "json" | " json")? {rules.marker(_BODY)}'

    def spell(name: str, arguments: str) -> str:
        recipient = text_fragment(f" to=functions.{name}")
        return f"({recipient} {channel} | {channel} {recipient}) {rest} {arguments}"

    call = rules.any_call(spell)
    if rules.start == "answering":
        return CallGrammar(f"{_to_next_message(rules, '')} {call}", ANY_TEXT)
    preamble = f"{_header(rules, 'commentary')} {_to_next_message(rules)}"
    return CallGrammar(call, f"({preamble})? {call} | {_answer_opening(rules)} {ANY_TEXT}")


CHANNELS = ThinkingFormat(
    markers=_MARKERS,
    start=_start,
    read=_read,
    grammar=_thinking_grammar,
    answer_opening=_answer_opening,
    efforts=("low", "medium", "high"),
)
HARMONY = CallFormat(
    markers=_MARKERS,
    openers=(_START, _CHANNEL),
    read=_read,
    grammar=_call_grammar,
    spell=lambda name, arguments: f"{_CHANNEL}commentary to=functions.{name}{_BODY}{arguments}",
    endings=(_CALL, _RETURN),
    history=one_call_each,
)
