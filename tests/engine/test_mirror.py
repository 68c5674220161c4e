"""Whatever happens to a cache, its events alone are enough to rebuild it."""

import random
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace

import pytest

from saltern.contracts.kv_events import DISK, MEMORY, Created, Removed, Stored, Updated
from saltern.contracts.operating.cache_commands import Evict, GetUsage, ReadEvents, Reset, Truncate
from saltern.contracts.state.board import Board
from saltern.contracts.tenancy import Tenant
from saltern.engine.kv import event_log
from tests.engine.rig import make_prompt, make_request

SIZE, BLOCKS = 16, 24
TENANTS = [None, Tenant("a"), Tenant("b", max_requests=1, max_cache_share=0.25)]
SALTS = [None, "a", "b"]
PIECES = [make_prompt(length, seed) for seed, length in enumerate((16, 16, 32, 7, 23))]


class Mirror:
    """What an outside reader would keep. It refuses any event that does not fit what it holds."""

    def __init__(self):
        self.cursor = None
        self.prefixes = {}  # by hash: the namespace, and every token up to the block's end
        self.levels = {}
        self.seen = Counter()

    def catch_up(self, rig):
        while (page := call(rig, ReadEvents(self.cursor))).events:
            ids = [event.event_id for event in page.events]
            first = ids[0] if page.snapshot else self.cursor.event_id + 1
            assert first >= 0 and ids == list(range(first, page.cursor.event_id + 1))
            assert not page.snapshot or isinstance(page.events[0].data, Created)
            self.seen["snapshots"] += page.snapshot
            for event in page.events:
                self.apply(event.data)
            self.cursor = page.cursor
        return self

    def apply(self, change):
        self.seen[type(change)] += 1
        match change:
            case Created():
                self.prefixes, self.levels = {}, {}
            case Stored(namespace, parent, hashes):
                owner, tokens = (namespace, ()) if parent is None else self.prefixes[parent]
                assert owner == namespace and len(change.tokens) == SIZE * len(hashes)
                for number, block in enumerate(hashes, 1):
                    assert block not in self.prefixes
                    self.prefixes[block] = namespace, (*tokens, *change.tokens[: SIZE * number])
                    self.levels[block] = change.level
            case Updated(hashes=[block]):
                assert self.levels[block] == change.old_level != change.level
                self.levels[block] = change.level
            case Removed(hashes, level):
                for block in hashes:
                    del self.prefixes[block]
                    assert self.levels.pop(block) == level

    def predict(self, request):
        held = set(self.prefixes.values())
        stops = range(SIZE, len(request.prompt), SIZE)  # the last token is always computed
        hits = [stop for stop in stops if (request.namespace, request.prompt[:stop]) in held]
        assert hits == list(stops[: len(hits)]), "a block has outlived its parent"
        return SIZE * len(hits)

    def count(self, *levels):
        return Counter(self.prefixes[b][0] for b, level in self.levels.items() if level in levels)


def call(rig, command):
    answer = Future()
    rig.engine.governor.obey(command, answer)
    if not answer.done():
        rig.settle()
    return answer.result(0)


def random_request(chance):
    prompt = sum(chance.choices(PIECES, weights=(4, 2, 2, 1, 1), k=chance.randint(1, 5)), ())
    request = make_request(
        prompt,
        n=chance.choice((1, 1, 3)),
        salt=chance.choice(SALTS),
        max_tokens=chance.choice((1, 4, 20)),
        temperature=chance.choice((0.0, 1.0)),
    )
    return replace(request, tenant=chance.choice(TENANTS))


def check(rig, mirror):
    mirror.catch_up(rig)
    usage, snapshot = call(rig, GetUsage()), Mirror().catch_up(rig)
    assert mirror.count(MEMORY, DISK) == {each.namespace: each.blocks for each in usage}
    assert mirror.count(MEMORY) == +Counter({each.namespace: each.memory_blocks for each in usage})
    assert (mirror.prefixes, mirror.levels) == (snapshot.prefixes, snapshot.levels)
    if rig.engine.idle:
        in_memory = mirror.count(MEMORY)
        assert in_memory.total() == rig.engine.load().cached_kv_blocks
        assert sum(n for namespace, n in in_memory.items() if namespace.tenant == "b") <= BLOCKS / 4


@pytest.mark.parametrize("disk", [False, True], ids=["memory", "disk"])
@pytest.mark.parametrize("seed", range(3))
def test_a_mirror_of_the_events_equals_the_cache_and_predicts_hits(
    make_rig, alone, monkeypatch, tmp_path, seed, disk
):
    monkeypatch.setattr(event_log, "BUFFER_BYTES", 20_000)  # so that a reader can fall behind
    chance, board, earlier = random.Random(seed), Board(), []
    options = {"kv_disk": str(tmp_path), "kv_disk_size": 500_000} if disk else {}

    def start():
        return make_rig(blocks=BLOCKS, max_num_seqs=4, speculative="ngram", board=board, **options)

    def some_request():
        earlier.append(
            chance.choice(earlier[-8:]) if chance.random() < 0.4 else random_request(chance)
        )
        return earlier[-1]

    rig, mirror, laggard, hits = start(), Mirror(), Mirror(), 0
    earlier.append(random_request(chance))
    actions = {"probe": 12, "crowd": 8, "evict": 2, "truncate": 3, "reset": 0.5, "restart": 1}
    for turn in range(120):
        request = some_request()
        match chance.choices(*zip(*actions.items(), strict=True))[0]:
            case "probe":
                rig.drain()
                rig.settle()
                expected = mirror.catch_up(rig).predict(request)
                (answer,) = rig.run(request)
                assert answer.prompt.cached_tokens == expected
                assert not expected or answer.exact() == alone(request).exact()
                hits += expected > 0
            case "crowd":  # it stays open, so that the next actions meet blocks that are in use
                groups = [rig.add(some_request()) for _ in range(chance.randint(1, 5))]
                rig.step(chance.randint(1, 12))
                rig.engine.abort(chance.choice(groups))
            case "evict":
                held = mirror.count(MEMORY, DISK)[request.namespace]
                assert call(rig, Evict(request.namespace)) == held
                assert request.namespace not in mirror.catch_up(rig).count(MEMORY, DISK)
            case "truncate":
                keep, before = chance.randint(0, len(request.prompt)), mirror.predict(request)
                call(rig, Truncate(request.namespace, (request.prompt,), (keep,)))
                assert mirror.catch_up(rig).predict(request) == min(before, keep // SIZE * SIZE)
            case "reset":
                announced = mirror.seen[Created]
                call(rig, Reset())
                assert not mirror.catch_up(rig).prefixes and mirror.seen[Created] == announced + 1
            case "restart":
                last = mirror.cursor
                rig.engine.close()
                rig = start()
                cursor = mirror.catch_up(rig).cursor
                assert last is None or (last.epoch != cursor.epoch and last[1] < cursor[1])
        rig.settle()
        check(rig, mirror)
        if turn % 30 == 29:
            check(rig, laggard)

    assert hits and mirror.seen[Removed] and bool(mirror.seen[Updated]) == disk
    assert laggard.seen["snapshots"] > 1
