"""Feeds one choice's tokens to the readers of its formats."""

import codecs
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from saltern.contracts.request import Delta
from saltern.formats.vocabulary import Vocabulary
from saltern.text.parsers.events import Event
from saltern.text.parsers.format import Reader
from saltern.text.parsers.reply import Expected, Reply


class ReplyParser:
    def __init__(
        self,
        read: Reader,
        expected: Expected,
        vocabulary: Vocabulary,
        *,
        special: Mapping[int, str],
        spelled: Sequence[str],
    ) -> None:
        """Markers are `special` tokens, found by id, or else are `spelled` in ordinary text."""
        self.reasoning_tokens = 0
        self._pieces = vocabulary.pieces
        self._hidden = vocabulary.special if expected.hidden else frozenset()
        self._special = special
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._begun = {name[:size] for name in spelled for size in range(1, len(name))}
        at_end = (rf"{re.escape(text)}\Z" for text in sorted(self._begun))
        self._symbol = re.compile("|".join([*map(re.escape, spelled), *at_end, "."]), re.DOTALL)
        self._undecided = ""  # the end of the text, as far as it begins a spelled marker
        self._reply = Reply(expected)
        self._reader = read(self._reply).__await__()
        self._advance()

    @property
    def made_calls(self) -> bool:
        """Whether there is a call, and the last one is whole."""
        return self._reply.calls > 0 and not self._reply.call_open

    def feed(self, delta: Delta) -> list[Event]:
        reply, end = self._reply, 0
        for token in delta.tokens:
            begin = end
            end += 0 if token in self._hidden else len(self._pieces[token])
            was_thinking = reply.thinking
            if token in self._special and end <= len(delta.text):  # else a stop has cut it off
                reply.symbols += [*self._undecided, self._special[token]]
                self._undecided = ""
            else:
                self._add_text(self._decoder.decode(delta.text[begin:end]))
            self._advance()
            self.reasoning_tokens += was_thinking or reply.thinking
        if delta.finish_reason is not None:
            self._finish(cut=delta.finish_reason != "stop" or isinstance(delta.stop_reason, str))
        return reply.new_events()

    def _add_text(self, text: str) -> None:
        symbols = self._symbol.findall(self._undecided + text)
        self._undecided = symbols.pop() if symbols and symbols[-1] in self._begun else ""
        self._reply.symbols += symbols

    def _finish(self, *, cut: bool) -> None:
        reply = self._reply
        self._add_text(self._decoder.decode(b"", final=True))
        self._advance()
        reply.cut = cut
        if not reply.cut_in_markup:
            reply.symbols += self._undecided
            self._advance()
        reply.ended = True
        self._advance()

    def _advance(self) -> None:
        with suppress(StopIteration):
            next(self._reader)
