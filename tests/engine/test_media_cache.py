"""Media and adapters are part of a block's key, in events, on disk and in a hand-off."""

import random
from contextlib import ExitStack
from dataclasses import replace

import pytest

from saltern.contracts.adapters import Adapter
from saltern.contracts.block_extras import mark_of
from saltern.contracts.errors import SessionRefused
from saltern.contracts.kv_events import Stored
from saltern.contracts.operating.cache_commands import Evict, GetUsage, ReadEvents, Truncate
from saltern.contracts.state.board import Board
from saltern.contracts.tenancy import Tenant
from tests.engine import spellings
from tests.engine.onlooker import SHAPE, SeeingRig, first_logprob, showing
from tests.engine.test_handoff import prefilled
from tests.engine.test_mirror import call

FIRST = Adapter(name="sql", id=1, digest="1" * 64)
SECOND = Adapter(name="sql", id=2, digest="2" * 64)  # loaded under the same name
ALIAS = Adapter(name="other", id=3, digest=FIRST.digest)
REQUEST = replace(showing(20, "ab", 3, "c", 30, uuid="mine"), adapter=FIRST, cache_salt="s")


@pytest.fixture
def start(tmp_path):
    """Stop the last engine, and start another on its folder."""
    with ExitStack() as last:

        def restart(**options):
            last.close()
            rig = SeeingRig(kv_disk=tmp_path, **options)
            last.callback(rig.engine.close)
            return rig

        yield restart


def cached(rig, request):
    (answer,) = rig.run(request)
    rig.settle()
    assert answer.deltas[0].scores[0].logprob == first_logprob(request)
    return answer.prompt.cached_tokens


def stored(rig):
    """The extras of each block, by its hash."""
    chains = [e.data for e in call(rig, ReadEvents()).events if isinstance(e.data, Stored)]
    return dict(pair for c in chains for pair in zip(c.hashes, c.extras_by_block, strict=True))


def random_request(chance):
    parts = chance.choices((16, 5, "a", "b", "ab"), (4, 1, 2, 2, 1), k=chance.randint(1, 4))
    return replace(
        showing(*parts, 20, gap=0, uuid=chance.choice((None, "x", "y:1")), max_tokens=2),
        adapter=chance.choice((None, None, FIRST, SECOND, ALIAS)),
        cache_salt=chance.choice((None, None, "lora:" + FIRST.digest)),
        tenant=chance.choice((None, None, None, Tenant("t"))),
    )


@pytest.mark.parametrize("seed", range(2))
def test_a_mirror_of_each_encoding_predicts_hits(start, seed):
    chance, options = random.Random(seed), {"board": Board(), "blocks": 32, "kv_disk_size": 2**20}
    named = spellings.Json(), spellings.ZeroMq(), spellings.OpenEngine()
    readers = (*named, spellings.Dynamo(), spellings.Router())
    rig, cursor, earlier, hits = start(**options), None, [random_request(chance)], 0

    def predict(request):
        nonlocal cursor
        while (page := call(rig, ReadEvents(cursor))).events:
            cursor = page.cursor
            for reader in readers:
                reader.read(page)
        (expected,) = {reader.predict(request) for reader in readers}
        return expected

    for _ in range(130):
        request = random_request(chance)
        if chance.random() < 0.5:  # an earlier one, or nearly
            field = chance.choice(("id", "id", "adapter", "cache_salt"))
            request = replace(chance.choice(earlier[-12:]), **{field: getattr(request, field)})
        earlier.append(request)
        before = predict(request)
        match chance.choices(("probe", "truncate", "evict", "restart"), (40, 4, 1, 2))[0]:
            case "probe":
                assert cached(rig, request) == before
                hits += before > 0
            case "truncate":
                keep = chance.randint(0, len(request.prompt))
                marks = tuple(mark_of(each, SHAPE.tile_tokens) for each in request.media)
                cut = Truncate(
                    request.namespace, (request.prompt,), (keep,), request.adapter, marks
                )
                call(rig, cut)
                assert predict(request) == min(before, keep // 16 * 16)
            case "evict":
                call(rig, Evict(request.namespace))
                assert predict(request) == 0
            case "restart":
                rig = start(**options)
                assert predict(request) == before
    assert 20 < hits < 100
    assert all(reader.uuids == {None, "x", "y:1"} for reader in named)


@pytest.mark.parametrize("window", [None, 24])
def test_the_disk_keeps_names_and_uuids_and_tells_adapters_apart(start, window):
    rig = start(window=window)
    renamed = replace(
        showing(20, "ab", 3, "c", 30, 40, uuid="yours"), adapter=ALIAS, cache_salt="s"
    )
    assert [cached(rig, each) for each in (REQUEST, renamed, showing(40))] == [0, 112, 0]
    before, usage = stored(rig), call(rig, GetUsage())
    assert {each and each.adapter for each in before.values()} == {None, FIRST, ALIAS}

    rig = start(window=window)

    assert stored(rig) == before
    assert [each.blocks for each in call(rig, GetUsage())] == [each.blocks for each in usage]
    assert (cached(rig, renamed), rig.encoded) == (144, "")
    assert [cached(rig, replace(REQUEST, adapter=each)) for each in (SECOND, None)] == [0, 0]


def test_a_damaged_note_costs_its_block_and_those_after_it(start, tmp_path):
    cached(start(), REQUEST)
    noted = [path for path in tmp_path.rglob("*.kv") if path.read_bytes()[8] == 3]
    assert len(noted) == 3  # where the adapter and each image begin
    digest = mark_of(REQUEST.media[1], SHAPE.tile_tokens).hash
    (path,) = (each for each in noted if digest in each.read_bytes())
    path.write_bytes(path.read_bytes().replace(b"mine", b"Mine"))
    assert cached(start(), REQUEST) == 64
    assert cached(start(), REQUEST) == 112


@pytest.mark.parametrize(("images", "kept"), [("ab", 128), ("abcd", 0)])
def test_a_first_block_has_room_on_disk_for_the_longest_uuids_of_a_few(start, images, kept):
    request = showing(*images, 100, uuid="\N{FLAMINGO}" * 256)
    rig = start(block_size=128)
    assert [cached(rig, request), cached(rig, request)] == [0, 128]
    assert cached(start(block_size=128), request) == kept


def test_a_session_is_bound_to_its_media_and_adapter_and_its_puller_encodes_nothing():
    with ExitStack() as stack:
        prefill, decode = (SeeingRig(role=role, fleet_key="key") for role in ("prefill", "decode"))
        stack.callback(prefill.engine.close)
        stack.callback(decode.engine.close)
        request = prefilled(prefill, REQUEST)
        other = showing(20, "ab", 3, "d", 30, uuid="mine").media
        for change in ({"adapter": SECOND}, {"adapter": None}, {"media": other}, {"media": ()}):
            with pytest.raises(SessionRefused, match="other media or another adapter"):
                decode.add(replace(request, **change))
        (answer,) = decode.run(request)
        assert answer.deltas[0].scores[0].logprob == first_logprob(request)
        assert (prefill.encoded, decode.encoded) == ("abc", "")
        assert stored(decode) == stored(prefill)
