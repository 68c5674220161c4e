"""The router's real index and placement over simulated engines: time, memory and reuse."""

import argparse
import gc
import hashlib
import random
import statistics
import time
import tracemalloc
from array import array
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from saltern.contracts.kv_events import MEMORY, Change, Removed, Stored
from saltern.contracts.tenancy import Namespace
from saltern.transport.routing import index
from saltern.transport.routing.index import CacheView, Prompt
from saltern.transport.routing.placement import Account, Booking, Placement

BLOCK = 16
SYSTEM_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 512, 192, 128
OPEN_PER_ENGINE = 2
_NAMESPACES = [Namespace(), *(Namespace(tenant="acme", cache_salt=str(n)) for n in range(3))]


class SimulatedEngine:
    """A prefix cache that drops the blocks used longest ago, children first."""

    def __init__(self, blocks: int) -> None:
        self.account = Account(cache=CacheView(BLOCK), slots=64)
        self._capacity = blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def compute(self, tokens: Sequence[int], namespace: Namespace) -> tuple[int, list[Change]]:
        """The tokens that it had, and its events."""
        packed, size = array("i", tokens).tobytes(), 4 * BLOCK
        chain, hashes = hashlib.sha256(repr((namespace, namespace.cache_salt)).encode()), []
        for at in range(0, len(packed) - size + 1, size):
            chain.update(packed[at : at + size])
            hashes.append(int.from_bytes(chain.digest()[:8]))
        held = sum(each in self._blocks for each in hashes)
        changes: list[Change] = [  # one event for each block, which is the worst case
            Stored(
                namespace,
                hashes[at - 1] if at else None,
                (hashes[at],),
                packed[at * size : (at + 1) * size],
                MEMORY,
            )
            for at in range(held, len(hashes))
        ]
        for each in reversed(hashes):
            self._blocks[each] = None
            self._blocks.move_to_end(each)
        while len(self._blocks) > self._capacity:
            changes.append(Removed((self._blocks.popitem(last=False)[0],), MEMORY))
        return held * BLOCK, changes


@dataclass
class Outcome:
    engines: list[SimulatedEngine]
    reused_tokens: int = 0
    ideal_tokens: int = 0  # with one cache that never drops a block
    prompt_lengths: list[int] = field(default_factory=list)
    placing_s: list[float] = field(default_factory=list)  # before the request is sent
    upkeep_s: list[float] = field(default_factory=list)  # its events, and its end


def simulate(
    policy: str, engines: int, conversations: int, *, turns: int, blocks: int, rng: random.Random
) -> Outcome:
    """Each round, every conversation takes a turn, in a new order."""
    outcome = Outcome([SimulatedEngine(blocks) for _ in range(engines)])
    by_account = {each.account: each for each in outcome.engines}
    ideal, placement, running = SimulatedEngine(2**62), Placement(policy), deque[Booking]()

    def text(length: int) -> list[int]:
        return rng.choices(range(49152), k=length)

    system = text(SYSTEM_TOKENS)
    spaces = _NAMESPACES if engines > 8 else _NAMESPACES[:1]
    talks = [(rng.choice(spaces), system.copy()) for _ in range(conversations)]
    for _ in range(turns):
        rng.shuffle(talks)
        for namespace, tokens in talks:
            tokens += text(QUESTION_TOKENS)
            outcome.prompt_lengths.append(len(tokens))
            began_s = time.perf_counter()
            booking = placement.book(list(by_account), Prompt(tokens, namespace), 1)
            outcome.placing_s.append(time.perf_counter() - began_s)

            tokens += text(ANSWER_TOKENS)
            reused, changes = by_account[booking.account].compute(tokens, namespace)
            outcome.reused_tokens += reused
            outcome.ideal_tokens += ideal.compute(tokens, namespace)[0]

            began_s = time.perf_counter()
            for change in changes:
                booking.account.cache.apply(change)
            booking.note_output(ANSWER_TOKENS, finished=False)
            running.append(booking)
            if len(running) > OPEN_PER_ENGINE * engines:
                running.popleft().close()
            outcome.upkeep_s.append(time.perf_counter() - began_s)
    for booking in running:
        booking.close()
    return outcome


def bytes_per_block(blocks: int, rng: random.Random) -> float:
    """Of a view that has been full for a while. Its events are made inside the measurement."""
    tracemalloc.start()
    engine = SimulatedEngine(blocks)
    view = engine.account.cache
    for _ in range(3 * blocks // 128):
        for change in engine.compute(rng.choices(range(49152), k=128 * BLOCK), Namespace())[1]:
            view.apply(change)
    del engine
    size_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size_bytes / len(view)


def long_request(accounts: list[Account], length: int, rng: random.Random) -> tuple[float, float]:
    """The seconds to place a prompt whose first half every engine has, and the bytes it holds."""
    placement, tokens, times_s = Placement("cache-aware"), rng.choices(range(49152), k=length), []
    half = SimulatedEngine(length).compute(tokens[: length // 2], Namespace())[1]
    for account in accounts:
        for change in half:
            account.cache.apply(change)
    for _ in range(20):
        began_s = time.perf_counter()
        booking = placement.book(accounts, Prompt(tokens, Namespace()), 1)
        times_s.append(time.perf_counter() - began_s)
        booking.close()
    empty = [Account(cache=CacheView(BLOCK))]  # so that it pays for all the room that it takes
    tracemalloc.start()
    prompt = Prompt(tokens, Namespace())
    booking = placement.book(empty, prompt, 1)
    size_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return statistics.median(times_s), size_bytes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.routing_index", description=__doc__)
    parser.add_argument("--engines", type=int, default=64)
    parser.add_argument("--blocks", type=int, default=4096, help="in each engine's cache")
    parser.add_argument("--conversations", type=int, default=16, help="for each engine")
    parser.add_argument("--turns", type=int, default=12)
    options = parser.parse_args()
    index.EVENT_DELAY_S = 0.0  # here a second would be thousands of requests
    gc.disable()  # it would walk the simulated engines, which a router does not have

    for policy in ("round-robin", "cache-aware"):
        found = simulate(
            policy,
            options.engines,
            options.engines * options.conversations,
            turns=options.turns,
            blocks=options.blocks,
            rng=random.Random(0),
        )
        placing_s = statistics.quantiles(found.placing_s, n=100)
        print(
            f"{policy}: {len(found.placing_s)} requests of "
            f"{statistics.mean(found.prompt_lengths):.0f} tokens, "
            f"reuse {found.reused_tokens / found.ideal_tokens:.1%} of the ideal, "
            f"placing {placing_s[49] * 1e3:.3f} ms (p99 {placing_s[98] * 1e3:.3f}), "
            f"upkeep {statistics.mean(found.upkeep_s) * 1e3:.3f} ms"
        )
    accounts, rng = [each.account for each in found.engines], random.Random(1)
    held, each_bytes = sum(len(a.cache) for a in accounts), bytes_per_block(options.blocks, rng)
    print(f"index: {held} blocks of {each_bytes:.0f} B, {held * each_bytes / 2**20:.0f} MiB")
    for length in (512, 4096, 32768):
        seconds, size_bytes = long_request(accounts, length, rng)
        print(f"{length} tokens: placing {seconds * 1e3:.3f} ms, holds {size_bytes / 1024:.1f} KiB")


if __name__ == "__main__":
    main()
