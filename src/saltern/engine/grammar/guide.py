"""Gets each constrained choice its masks, in time for a step or else for a later one."""

from __future__ import annotations

import select
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from saltern.contracts.errors import EngineError, InvalidRequest
from saltern.contracts.tenancy import Namespace
from saltern.engine.grammar.channel import Channel, Forker
from saltern.engine.grammar.program import NOT_STARTED, PATIENCE_S, Program
from saltern.engine.grammar.wire import Words
from saltern.engine.sequence import Group, Sequence
from saltern.formats.vocabulary import Vocabulary

_MAX_COMPILING = 16
_MAX_COMPILING_PER_TENANT = 8
_MAX_SPARE = 16  # processes that no choice is using
_MAX_SPARE_BYTES = 128 * 2**20  # of each, once no request needs it

_Key = tuple[Namespace, str]
Verdict = tuple[Group, InvalidRequest | EngineError | None]


@dataclass(slots=True, eq=False)
class _Entry:
    key: _Key
    program: Program
    users: int = 0  # open requests
    unchecked: dict[Group, None] = field(default_factory=dict)  # those that await a verdict


class Guide:
    """Requests share a compiled grammar as they share blocks: within a tenant and a salt."""

    def __init__(self, vocabulary: Vocabulary, eos_token_ids: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._eos_token_ids = eos_token_ids
        self._forker: Forker | None = None
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()  # the longest unused first
        self._of: dict[Group, _Entry] = {}
        self._checking: dict[_Entry, None] = {}
        self._busy: set[Program] = set()  # they may have something to send or to receive

    @property
    def active(self) -> bool:
        return bool(self._of)

    @property
    def busy(self) -> bool:
        return bool(self._busy)

    def add(self, group: Group, lark: str) -> None:
        """Take a request, which may not run until `verdicts` has passed it."""
        key = group.namespace, lark
        if key not in self._entries:
            self._entries[key] = _Entry(key, Program(lark, self._fork))
        self._of[group] = entry = self._entries[key]
        entry.users += 1
        entry.unchecked[group] = self._checking[entry] = None

    def withdraw(self, group: Group) -> bool:
        """Forget a request if it has had no verdict, and tell whether that was so."""
        if (entry := self._of.get(group)) is None or group not in entry.unchecked:
            return False
        del entry.unchecked[group]
        self._leave(group)
        return True

    def verdicts(self) -> list[Verdict]:
        """Return the requests whose grammar has compiled, or has failed to."""
        if not self._checking:
            return []
        self._exchange()
        self._start_compiling()
        verdicts: list[Verdict] = []
        for entry in tuple(self._checking):
            if (opening := entry.program.opening) is None:
                continue
            groups, entry.unchecked = entry.unchecked, {}
            del self._checking[entry]
            for group in groups:
                group.first_mask = opening.masks[0] if opening.masks else None
                verdicts.append((group, _refusal(group, opening.error)))
                if opening.error is not None:
                    self._leave(group)
        if verdicts:
            self._trim()
        return verdicts

    def follow(self, sequences: list[Sequence]) -> None:
        """Ask for the masks that these need next, as far as that has not been done."""
        for sequence in sequences:
            if (entry := self._of.get(sequence.group)) is None or not sequence.output.length:
                continue
            program, length = entry.program, len(sequence.tokens) - sequence.drafted
            if (cursor := sequence.cursor) is None:
                prompt_length = len(sequence.group.request.prompt)
                cursor = sequence.cursor = program.open(sequence.tokens, prompt_length)
            if cursor.length < length:
                program.advance(cursor, length)
            cursor.ahead = None
            if sequence.drafted:
                program.look_ahead(cursor)
            self._busy.add(program)
        for program in self._busy:
            if program.channel is not None:
                program.channel.flush()

    def gather(self, sequences: list[Sequence]) -> None:
        """Give a step's masks a last moment to arrive."""
        cursors = [sequence.cursor for sequence in sequences if sequence.cursor is not None]
        self._exchange()
        if all(cursor.answered for cursor in cursors):
            return
        deadline_s = time.monotonic() + PATIENCE_S
        while (left_s := deadline_s - time.monotonic()) > 0:
            self.wait(left_s)
            if all(cursor.answered for cursor in cursors):
                return
        for cursor in cursors:
            cursor.wary |= cursor.next.reply is None

    def wait(self, timeout_s: float) -> None:
        """Sleep until a process has something to say, and take that in."""
        poller = select.poll()
        for program in self._busy:
            if program.channel is not None:
                program.channel.watch(poller)
        poller.poll(1000 * timeout_s)
        self._exchange()

    def release(self, sequence: Sequence) -> None:
        """Call it once the scheduler has let go of a sequence."""
        if (entry := self._of.get(sequence.group)) is None:
            return
        if sequence.cursor is not None:
            entry.program.close(sequence.cursor)
            sequence.cursor = None
        if sequence.group.finished:
            self._leave(sequence.group)

    def close(self) -> None:
        """End every process. Call it with no request open. The next one starts them again."""
        for entry in tuple(self._entries.values()):
            self._drop(entry)
        if self._forker is not None:
            self._forker.close()
            self._forker = None

    def _fork(self) -> Channel:
        if self._forker is not None and not self._forker.alive:
            self._forker.close()
            self._forker = None
        if self._forker is None:
            special = sorted(self._vocabulary.special | self._eos_token_ids)
            self._forker = Forker(Words(list(self._vocabulary.pieces), special))
        return self._forker.fork()

    def _start_compiling(self) -> None:
        unknown = [entry for entry in self._checking if entry.program.opening is None]
        counts = Counter(entry.key[0].tenant for entry in unknown if entry.program.busy)
        room = _MAX_COMPILING - counts.total()
        for entry in unknown:
            tenant, program = entry.key[0].tenant, entry.program
            if room and not program.busy and counts[tenant] < _MAX_COMPILING_PER_TENANT:
                room, counts[tenant] = room - 1, counts[tenant] + 1
                program.start(self._inherit(entry.key[0]))
                program.exchange()
                self._busy.add(program)

    def _inherit(self, namespace: Namespace) -> Channel | None:
        """Take an unused grammar's process, since a fork costs more than most compiling does."""
        for entry in self._entries.values():
            if not entry.users and entry.key[0] == namespace and entry.program.replaceable:
                channel = entry.program.bequeath()
                self._drop(entry)
                return channel
        return None

    def _exchange(self) -> None:
        for program in tuple(self._busy):
            if program.busy:
                program.exchange()
            if not program.busy:
                self._busy.remove(program)

    def _leave(self, group: Group) -> None:
        entry = self._of.pop(group)
        entry.users -= 1
        if entry.users:
            return
        program = entry.program
        program.exchange()
        usable = program.opening is not None and program.opening.error is None
        if not usable or program.channel is None or program.peak_bytes > _MAX_SPARE_BYTES:
            self._drop(entry)
        else:
            self._entries.move_to_end(entry.key)
            self._trim()

    def _trim(self) -> None:
        """Stop spare processes, first those that no request is waiting to use."""
        spare = [
            entry
            for entry in self._entries.values()
            if entry.program.channel and entry.program.opening and not entry.program.cursors
        ]
        for entry in sorted(spare, key=lambda entry: entry.users > 0)[:-_MAX_SPARE]:
            entry.program.stop()
            if not entry.users:
                self._drop(entry)

    def _drop(self, entry: _Entry) -> None:
        entry.program.stop()
        self._busy.discard(entry.program)
        self._checking.pop(entry, None)
        del self._entries[entry.key]


def _refusal(group: Group, reason: str | None) -> InvalidRequest | EngineError | None:
    grammar = group.request.sampling.grammar
    if reason is None or grammar is None:
        return None
    message = f"{grammar.param} cannot be enforced: {reason}"
    if reason == NOT_STARTED:
        return EngineError(message)
    return InvalidRequest(message, param=grammar.param)
