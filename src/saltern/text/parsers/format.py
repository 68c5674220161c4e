"""What a file that describes a format provides."""

import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from saltern.text.messages import Message
from saltern.text.parsers.reply import Reply, Start
from saltern.text.parsers.rules import Rules

Reader = Callable[[Reply], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class CallGrammar:
    forced: str  # one or more calls, and nothing else
    free: str  # any text, in which a call that is opened is valid


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True, slots=True, kw_only=True)
class CallFormat:
    markers: Sequence[str]
    openers: Sequence[str]  # the symbols with which a call can begin
    read: Reader
    grammar: Callable[[Rules], CallGrammar]
    spell: Callable[[str, str], str]  # a call's text, from its name and its arguments
    endings: Sequence[str] = ()  # special tokens that end a reply, whatever the model's files say
    new_id: Callable[[], str] = new_call_id
    history: Callable[[Sequence[Message]], list[Message]] = list  # as the family's templates need


@dataclass(frozen=True, slots=True, kw_only=True)
class ThinkingFormat:
    markers: Sequence[str]
    start: Callable[[str, str], Start]  # from the prompt's end, and the text that is continued
    read: Reader  # leaves the rest to the reader of calls
    grammar: Callable[[Rules], str]  # what may come before the answer or the calls
    answer_opening: Callable[[Rules], str] = lambda _: ""
    efforts: Sequence[str] | None = None  # if the family knows only some
