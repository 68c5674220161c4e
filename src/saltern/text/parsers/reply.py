"""One reply as a format's reader sees it: symbols come in, and events go out.

A reader is a coroutine that looks at one symbol at a time, and sleeps when none has arrived. It
cannot tell how the reply was split, and it never goes back, so its time is linear.
"""

import types
from collections import deque
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass
from typing import Literal

from saltern.text.parsers.events import CallArguments, CallStart, Event, Reasoning, Text, merged

END = ""
"""Every other symbol is one character, or the whole name of a marker."""

Start = Literal["fresh", "thinking", "answering"]
"""Where the prompt leaves the model: before any thinking, inside it, or past it."""

SPACES = (" ", "\n", "\r", "\t")


@dataclass(frozen=True, slots=True, kw_only=True)
class Expected:
    """What is known of a reply before it begins."""

    start: Start
    special: Collection[str]  # the markers that are special tokens, which no text can imitate
    hidden: bool  # whether special tokens are left out of the text
    names: Collection[str]  # of the functions that may be called
    required: bool
    parallel: bool
    new_id: Callable[[], str]


@types.coroutine
def _more() -> Generator[None, None, None]:
    yield


class Reply:
    """What a reader takes is held, until it drops that as markup or keeps it as text."""

    def __init__(self, expected: Expected) -> None:
        self.expected = expected
        self.symbols: deque[str] = deque()
        self.ended = False
        self.cut = False  # by a limit or a stop string, and not by the model
        self.thinking = False
        self.calls = 0
        self.call_open = False  # stays true if the last call's arguments never close
        self._held: list[str] = []
        self._events: list[Event] = []
        self._blank: list[str] = []  # whitespace, which is dropped if markup follows
        self._after_markup = False
        self._written: set[type[Text | Reasoning]] = set()

    async def peek(self) -> str:
        while not self.symbols:
            if self.ended:
                return END
            await _more()
        return self.symbols[0]

    def take(self) -> str:
        """Hold the symbol that `peek` gave, and return its text."""
        symbol = self.symbols.popleft()
        text = "" if self.expected.hidden and symbol in self.expected.special else symbol
        self._held.append(text)
        return text

    async def accept(self, *symbols: str) -> bool:
        """Take any whitespace, and then the next symbol if it is one of these."""
        found = await self.after_space() in symbols
        if found:
            self.take()
        return found

    async def after_space(self) -> str:
        while (symbol := await self.peek()) in SPACES:
            self.take()
        return symbol

    def drop(self) -> None:
        self._held.clear()
        self._blank.clear()
        self._after_markup = True

    def keep(self, kind: type[Text | Reasoning] = Text) -> None:
        if self.ended and self.cut_in_markup:
            self.drop()
        for text in filter(None, self._held):
            self._blank.append(text)
            if text not in SPACES:
                first = self._after_markup and kind not in self._written
                self._events.append(kind(text if first else "".join(self._blank)))
                self._blank.clear()
                self._after_markup = False
                self._written.add(kind)
        self._held.clear()

    @property
    def cut_in_markup(self) -> bool:
        """Whether what is still undecided can only be the beginning of a call's markup."""
        among_calls = self.expected.required or (self.calls > 0 and self._after_markup)
        return self.cut and among_calls and not (self.thinking or self.call_open)

    async def copy_until(self, *markers: str, kind: type[Text | Reasoning] = Text) -> bool:
        """Keep what is held and what follows. Return whether a marker, now held, ended that."""
        self.thinking = kind is Reasoning
        self.keep(kind)
        while (symbol := await self.peek()) != END and symbol not in markers:
            self.take()
            self.keep(kind)
        self.thinking = False
        if symbol != END:
            self.take()
            return True
        if self._blank and not self._after_markup:
            self._events.append(kind("".join(self._blank)))
        self._blank.clear()
        return False

    def may_call(self, name: str) -> bool:
        return name in self.expected.names and (self.expected.parallel or not self.calls)

    def open_call(self, name: str) -> None:
        self.drop()
        self._events.append(CallStart(self.calls, self.expected.new_id(), name))
        self.calls += 1
        self.call_open = True

    def add_arguments(self, text: str) -> None:
        self.drop()
        self._events.append(CallArguments(self.calls - 1, text))

    def new_events(self) -> list[Event]:
        events, self._events = merged(self._events), []
        return events
