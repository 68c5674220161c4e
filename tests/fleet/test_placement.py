"""The router's index and its choice of engine."""

import random
import time
from array import array

import pytest

from benchmarks.routing_index import SimulatedEngine, simulate
from saltern.contracts.kv_events import MEMORY, Created, Removed, Stored
from saltern.contracts.tenancy import Namespace
from saltern.transport.routing import index
from saltern.transport.routing.index import CacheView, Prompt
from saltern.transport.routing.placement import Account, Placement
from tests.engine.rig import make_prompt

PLAIN = Namespace()
TOKENS = make_prompt(160)


def stored(tokens, hashes, *, parent=None, namespace=PLAIN):
    return Stored(namespace, parent, tuple(hashes), array("i", tokens).tobytes(), MEMORY)


def accounts(count, **fields):
    return [Account(cache=CacheView(16), **fields) for _ in range(count)]


def test_a_view_follows_stores_removals_and_resets():
    view = CacheView(16)

    def cached(tokens):
        return view.cached_tokens(Prompt(tokens, PLAIN))

    view.apply(stored(TOKENS[:32], [0, 1]))
    view.apply(stored(TOKENS[32:80], [2, 3, 4], parent=1))
    view.apply(stored(TOKENS[96:112], [5], parent=0))  # a branch, from the hash 0
    view.apply(stored(TOKENS[80:96], [6], parent=99))  # of a parent that was never told
    assert [cached(TOKENS[:n]) for n in (0, 15, 16, 47, 80, 160)] == [0, 0, 16, 32, 80, 80]
    assert cached(TOKENS[:16] + TOKENS[96:]) == 32
    assert cached(TOKENS[16:]) == cached((2**40,) * 16) == 0

    view.apply(Removed((4, 3, 77), MEMORY))
    assert (cached(TOKENS), len(view)) == (48, 4)
    view.apply(Created((100,)))
    assert (cached(TOKENS), len(view)) == (0, 0)


def test_blocks_count_only_within_their_tenant_and_salt():
    names = [(None, None), ("a", None), (None, "a"), ("a", "a"), ("a", "b"), ("b", "a")]
    spaces = [Namespace(tenant=tenant, cache_salt=salt) for tenant, salt in names]
    view = CacheView(16)
    for blocks, space in enumerate(spaces, 1):
        hashes = range(10 * blocks, 11 * blocks)
        view.apply(stored(TOKENS[: 16 * blocks], hashes, namespace=space))

    assert [view.cached_tokens(Prompt(TOKENS, each)) // 16 for each in spaces] == [1, 2, 3, 4, 5, 6]


def test_engines_may_differ_in_block_size_or_not_state_it():
    small, large = Account(cache=CacheView(16)), Account(cache=CacheView(0))
    small.cache.apply(stored(TOKENS[:48], [1, 2, 3]))
    large.cache.apply(stored(TOKENS[:64], [1]))

    booking = Placement("cache-aware").book([small, large], Prompt(TOKENS, PLAIN), 1)

    assert (booking.account, booking.missing_tokens) == (large, 96)


def test_a_burst_stays_together_until_the_slots_are_full_and_leaves_nothing(monkeypatch):
    fleet, placement = accounts(2, slots=4), Placement("cache-aware")

    bookings = [placement.book(fleet, Prompt(TOKENS, PLAIN), 1) for _ in range(6)]

    assert [fleet.index(each.account) for each in bookings] == [0, 0, 0, 0, 1, 1]
    bookings[0].note_output(1, finished=True)
    for each in bookings:
        each.close()
    assert [each.busy for each in fleet] == [0, 0]
    assert [each.cache.cached_tokens(Prompt(TOKENS, PLAIN)) for each in fleet] == [160, 0]
    later_s = time.monotonic() + index.EVENT_DELAY_S
    monkeypatch.setattr(index.time, "monotonic", lambda: later_s)
    assert fleet[0].cache.cached_tokens(Prompt(TOKENS, PLAIN)) == 0  # no event has borne it out


def test_load_from_elsewhere_outweighs_a_short_prefix_but_not_a_long_one():
    fleet, placement = accounts(2), Placement("cache-aware")
    fleet[0].cache.apply(stored(TOKENS, range(10)))
    fleet[0].other_requests = 4

    assert placement.book(fleet, Prompt(TOKENS[:32], PLAIN), 1).account is fleet[1]
    assert placement.book(fleet, Prompt(TOKENS, PLAIN), 1).account is fleet[0]


def test_a_shared_system_prompt_does_not_leave_an_idle_engine_empty():
    engines, placement = [SimulatedEngine(10_000) for _ in range(2)], Placement("cache-aware")
    by_account = {each.account: each for each in engines}
    for number in range(60):
        tokens = TOKENS + make_prompt(96, seed=number + 1)
        booking = placement.book(list(by_account), Prompt(tokens, PLAIN), 1)
        for change in by_account[booking.account].compute(tokens, PLAIN)[1]:
            booking.account.cache.apply(change)
        booking.note_output(1, finished=True)
        booking.close()

    assert min(len(each.account.cache) for each in engines) > 100  # of 380


@pytest.mark.parametrize("engines", [2, 8])
def test_conversations_reuse_nearly_what_one_shared_cache_would(engines):
    def share(policy):
        found = simulate(policy, engines, 4 * engines, turns=6, blocks=2000, rng=random.Random(1))
        return found.reused_tokens / found.ideal_tokens

    assert share("round-robin") < 0.85 and share("cache-aware") > 0.93
