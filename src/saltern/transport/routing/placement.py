"""Chooses an engine for a request. Every cost is in prompt tokens that would take as long."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from saltern.transport.routing.index import CacheView, Prompt

_RUNNING_COST = 16  # of a sequence that shares the steps
_QUEUED_COST = 256  # of one that has no slot, and must end first
# Waiting for another's prompt costs one caller time. Computing a prefix again costs the fleet too.
_WAITING_SHARE = 1 / 4
_COPY_SHARE = 1 / 8  # of an engine's work, that may go to copying its prefixes to idler engines


@dataclass(eq=False, kw_only=True)
class Account:
    """What placement knows of one engine."""

    cache: CacheView = field(default_factory=lambda: CacheView(0))
    slots: int = 0  # 0 is unknown
    requests: int = 0  # open ones of this router
    sequences: int = 0  # their choices
    other_requests: int = 0  # that reached it in another way
    prompt_tokens: int = 0  # that it has yet to compute
    work: float = 0  # tokens that it has computed, less what was spent on copies
    turn: int = 0  # when it was last chosen

    @property
    def busy(self) -> float:
        sequences = self.sequences + self.other_requests
        queued = max(0, sequences + 1 - self.slots) if self.slots else 0
        waiting = self.prompt_tokens * _WAITING_SHARE
        return sequences * _RUNNING_COST + queued * _QUEUED_COST + waiting


class Booking:
    """One request's share of an engine's account, until it is closed."""

    def __init__(
        self, account: Account, prompt: Prompt, sequences: int, cached: int, lock: threading.RLock
    ) -> None:
        self.account = account
        self.missing_tokens = prompt.length - cached
        self._sequences = sequences
        self._lock = lock
        self._cache = account.cache  # a restarted engine gets another
        self._keys = self._cache.expect(prompt)
        self._computed = False
        account.requests += 1
        account.sequences += sequences
        account.prompt_tokens += self.missing_tokens
        account.work += self.missing_tokens

    def note_output(self, tokens: int, *, finished: bool) -> None:
        with self._lock:
            self.account.work += tokens
            if not self._computed:
                self._computed = True
                self.account.prompt_tokens -= self.missing_tokens
            if finished:
                self._sequences -= 1
                self.account.sequences -= 1

    def close(self) -> None:
        with self._lock:
            self.account.requests -= 1
            self.account.sequences -= self._sequences
            if not self._computed:
                self.account.prompt_tokens -= self.missing_tokens
                self.account.work -= self.missing_tokens
            self._cache.settle(self._keys, computed=self._computed)


class Placement:
    """Any thread may call it."""

    def __init__(self, policy: str) -> None:
        self._cache_aware = policy == "cache-aware"
        self._turns = count(1)
        self._lock = threading.RLock()  # the garbage collector may end a request at any moment

    def book(self, accounts: Sequence[Account], prompt: Prompt, sequences: int) -> Booking:
        with self._lock:
            if self._cache_aware:
                cached = {each: each.cache.cached_tokens(prompt) for each in accounts}
                chosen = _cheapest(cached)
            else:
                chosen = min(accounts, key=lambda each: each.turn)
                cached = {chosen: chosen.cache.cached_tokens(prompt)}
            chosen.turn = next(self._turns)
            return Booking(chosen, prompt, sequences, cached[chosen], self._lock)


def _cheapest(cached: dict[Account, int]) -> Account:
    busy = {each: each.busy for each in cached}
    best = min(cached, key=lambda each: (busy[each] - cached[each], each.work, each.turn))
    # Under light load, a shared system prompt would draw every conversation to its first holder,
    # and the other caches would stay empty. So an engine's lead in work pays for copies.
    spare = min((each for each in cached if busy[each] <= busy[best]), key=lambda each: each.work)
    price = max(0, cached[best] - cached[spare]) / _COPY_SHARE
    if best.work - spare.work <= price:
        return best
    best.work -= price
    return spare
