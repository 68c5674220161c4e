"""The engine's view of one compiled grammar, and of each choice's place in it."""

from __future__ import annotations

import itertools
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from saltern.contracts.unicode import well_formed
from saltern.engine.grammar.channel import Channel
from saltern.engine.grammar.wire import (
    MAX_CPU_S,
    MAX_MEMORY_BYTES,
    SLOW_S,
    Ask,
    Forget,
    Mask,
    Reply,
)

PATIENCE_S = 0.003
"""How long a step waits for masks once its forward pass is over."""

NOT_STARTED = "its process could not be started"
_TOO_HARD = (
    f"it is nested too deeply, or needs more than {MAX_CPU_S} s of CPU time or "
    f"{MAX_MEMORY_BYTES // 2**30} GiB of memory"
)


@dataclass(slots=True, eq=False)
class _Question:
    cursor: Cursor | None = None  # None for the start of an answer
    reply: Reply | None = None


class Cursor:
    """One choice. It asks for the mask that follows `tokens[:length]`."""

    def __init__(self, number: int, tokens: array[int], prompt_length: int) -> None:
        self.number = number
        self.tokens = tokens  # the sequence's own
        self.prompt_length = self.length = prompt_length
        self.next = _Question()
        self.ahead: _Question | None = None  # about this step's draft
        self.wary = False  # it has been late, so it joins a step only with its mask in hand
        self.strikes = 0  # processes that died on its question

    @property
    def sits_out(self) -> bool:
        return self.wary and self.next.reply is None

    @property
    def error(self) -> str | None:
        return None if self.next.reply is None else self.next.reply.error

    @property
    def answered(self) -> bool:
        return self.next.reply is not None and (self.ahead is None or self.ahead.reply is not None)

    def mask(self, length: int) -> Mask | None:
        """The mask that follows `tokens[:length]`, if it has one."""
        question, index = self.next, length - self.length
        if index and self.ahead is not None:
            question, index = self.ahead, index - 1
        masks = question.reply.masks if question.reply else ()
        return masks[index] if index < len(masks) else None


class Program:
    """Masks are pure, so its process is only a cache: another can take over at any point."""

    def __init__(self, lark: str, fork: Callable[[], Channel]) -> None:
        self.opening: Reply | None = None  # for an answer's first token, or why there is none
        self.channel: Channel | None = None
        self.cursors: set[Cursor] = set()
        self.peak_bytes = 0
        self._lark = lark
        self._fork = fork
        self._greeted = False
        self._inherited = False  # whether its process has served another grammar
        self._slow = False
        self._questions: deque[_Question] = deque()  # those that are unanswered, in order
        self._numbers = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self._questions)

    @property
    def replaceable(self) -> bool:
        """Whether its process is idle and as good as new, and compiling again would cost little."""
        return self.channel is not None and not (self._slow or self._questions or self.cursors)

    def start(self, inherited: Channel | None = None) -> None:
        self._questions.append(_Question())
        self._greeted, self._inherited = False, inherited is not None
        try:
            self.channel = inherited or self._fork()
        except OSError:
            self._give_up(NOT_STARTED)
        else:
            self.channel.send(well_formed(self._lark))

    def bequeath(self) -> Channel | None:
        channel, self.channel = self.channel, None
        return channel

    def stop(self) -> None:
        if self.channel is not None:
            self.channel.close()
        self.channel = None
        self._questions.clear()

    def open(self, tokens: array[int], prompt_length: int) -> Cursor:
        cursor = Cursor(next(self._numbers), tokens, prompt_length)
        self.cursors.add(cursor)
        return cursor

    def close(self, cursor: Cursor) -> None:
        self.cursors.remove(cursor)
        if self.channel is not None:
            self.channel.send(Forget(cursor.number))

    def advance(self, cursor: Cursor, length: int) -> None:
        """Ask for the mask that follows the first `length` of a cursor's tokens."""
        if self.channel is None:
            self._restart(cursor, length)
            return
        self.channel.send(Ask(cursor.number, cursor.tokens[cursor.length : length].tolist(), []))
        cursor.length, cursor.next, cursor.ahead = length, _Question(cursor), None
        self._questions.append(cursor.next)

    def look_ahead(self, cursor: Cursor) -> None:
        """Ask for the mask after each token past the cursor."""
        if self.channel is not None:
            self.channel.send(Ask(cursor.number, [], cursor.tokens[cursor.length :].tolist()))
            cursor.ahead = _Question(cursor)
            self._questions.append(cursor.ahead)

    def exchange(self) -> None:
        """Send what waits, and take in what has come."""
        if (channel := self.channel) is None:
            return
        channel.flush()
        for reply in channel.receive():
            if self._greeted:
                self._take(reply)
            self._greeted = True
        if channel.lost:
            self._recover()

    def _take(self, reply: Reply) -> None:
        question = self._questions.popleft()
        question.reply, self.peak_bytes = reply, reply.peak_bytes
        self._slow |= reply.cpu_s > SLOW_S
        if (cursor := question.cursor) is None:
            self.opening = self.opening or reply
        elif question is cursor.next:
            cursor.wary &= reply.cpu_s > PATIENCE_S
            cursor.strikes = 0

    def _recover(self) -> None:
        """Blame the first unanswered question. It gets a second try, as the death may be chance."""
        if self._inherited and not self._greeted:  # it had died while it was idle
            self.stop()
            self._restart()
            return
        first = self._questions[0] if self._questions else None
        if first is not None and first.cursor is None:
            self._give_up(_TOO_HARD if self._greeted else NOT_STARTED)
            return
        self.stop()
        if first is not None and (cursor := first.cursor) is not None and first is cursor.next:
            cursor.strikes += 1
            if cursor.strikes > 1:
                first.reply = Reply([], _TOO_HARD)
        if any(cursor.next.reply is None for cursor in self.cursors):
            self._restart()

    def _restart(self, moved: Cursor | None = None, length: int = 0) -> None:
        """Start a process, and replay each choice to it."""
        if moved is not None:
            moved.length, moved.next = length, _Question(moved)
        self.start()
        for cursor in self.cursors if self.channel is not None else ():
            if cursor.next.reply is None or cursor.next.reply.masks:  # else it is about to end
                length, cursor.length = cursor.length, cursor.prompt_length
                self.advance(cursor, length)

    def _give_up(self, reason: str) -> None:
        self.stop()
        failure = Reply([], reason)
        self.opening = self.opening or failure
        for cursor in self.cursors:
            cursor.next.reply = cursor.next.reply or failure
