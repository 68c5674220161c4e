"""Layers that slide hold only their window, and all that the engine does still gives the same bits.

The proofreader is quick, so it takes most seeds. Real models take a few.
"""

import random
from dataclasses import replace
from functools import partial

import pytest

from saltern.contracts.errors import InvalidOption
from saltern.contracts.operating.cache_commands import Evict, Reset, Truncate
from saltern.contracts.options import EngineOptions
from saltern.contracts.request import Delivered, Resume
from saltern.contracts.tenancy import Tenant
from saltern.engine.memory import plan_memory
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_model
from tests.engine import test_handoff as handoff
from tests.engine import test_resume as resume
from tests.engine.proofreader import Proofreader
from tests.engine.rig import Rig, make_prompt, make_request
from tests.engine.targets import USUAL, compare_as_promised, make_backend
from tests.engine.test_exactness import run_in_a_crowd
from tests.engine.test_mirror import Mirror, call, check
from tests.engine.variety import TENANTS, random_request, repetitive_request
from tests.tiny import make_tiny

LAYERS = {"sliding": ["sliding_attention"] * 2, "hybrid": ["sliding_attention", "full_attention"]}
LONG = make_prompt(400)


@pytest.fixture(params=LAYERS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    config = {"use_sliding_window": True, "sliding_window": 21}
    folders = {
        kind: make_tiny(tmp_path_factory.mktemp(kind), "qwen2", layer_types=layers, **config)
        for kind, layers in LAYERS.items()
    }
    return {kind: build_model(open_checkpoint(folder)) for kind, folder in folders.items()}


@pytest.fixture
def make_rig(kind, target, vocabulary, request, monkeypatch):
    rigs = []

    def make(threads=1, *, real=False, window=33, **options):
        backend = Proofreader(window, hybrid=kind == "hybrid")
        if real:
            model = request.getfixturevalue("models")[kind]
            backend = compare_as_promised(make_backend(target.backend, model, threads), monkeypatch)
        elif target != USUAL:
            pytest.skip("the proofreader takes the place of every backend")
        rigs.append(Rig(backend, vocabulary, **{"max_num_batched_tokens": 32} | options))
        assert rigs[-1].runner.capacity.window_blocks
        return rigs[-1]

    yield make
    for rig in rigs:
        if not rig.runner.closed:
            rig.engine.close()


def seeds(scripted, real):
    cases = [(seed, False) for seed in range(scripted)] + [(seed, True) for seed in range(real)]
    return lambda test: pytest.mark.parity(pytest.mark.parametrize(("seed", "real"), cases)(test))


def at_random(make_rig, pick, real):
    """Return a maker of rigs with few window blocks, and an oracle that never frees one."""
    make = partial(make_rig, real=real, window=pick.choice([1, 2, 16, 17, 18, 40, 200]))
    roomy = make(blocks=512, max_num_batched_tokens=512, enable_prefix_caching=False)

    def tight(**options):
        return make(spare_window_blocks=pick.choice([0, 0, 1, 3, 10, None]), **options)

    return tight, lambda request: roomy.run(request)[0]


def some_request(pick):
    request = pick.choice([random_request, repetitive_request])(pick)
    return replace(request, tenant=pick.choice(TENANTS))


def cached(rig, prompt, **options):
    (answer,) = rig.run(replace(make_request(prompt, max_tokens=1), **options))
    rig.settle()
    return answer.prompt.cached_tokens


@seeds(10, 1)
def test_nothing_around_a_request_changes_its_bits(make_rig, seed, real):
    pick = random.Random(seed)
    tight, alone = at_random(make_rig, pick, real)
    requests = [some_request(pick) for _ in range(8)]
    run_in_a_crowd(tight, alone, pick, requests, budgets=[1, 7, 16, 33], speculative="ngram")


@seeds(2, 1)
def test_a_run_that_is_cut_at_random_gives_the_same_bits(make_rig, vocabulary, seed, real):
    tight, alone = at_random(make_rig, random.Random(seed), real)
    resume.test_a_run_that_is_cut_at_random_gives_the_same_bits(tight, alone, vocabulary, seed)


@seeds(2, 1)
def test_a_hand_off_gives_the_same_bits(make_rig, seed, real):
    pick = random.Random(seed)
    tight, alone = at_random(make_rig, pick, real)
    size = pick.choice([16, 32])
    make = partial(tight, fleet_key=handoff.KEY, block_size=size, max_model_len=128)
    prefill = make(role="prefill", enable_prefix_caching=pick.random() < 0.7)
    decode = make(role="decode", enable_prefix_caching=pick.random() < 0.7)
    for _ in range(5):
        request = some_request(pick)
        sent = handoff.prefilled(prefill, request)
        answer, _ = decode.run(sent, some_request(pick))
        assert answer.exact() == alone(request).exact()
        handoff.wait_until_free(prefill)


@seeds(3, 1)
def test_events_bound_the_hits_from_memory_and_disk(make_rig, tmp_path, seed, real):
    pick = random.Random(seed)
    tight, alone = at_random(make_rig, pick, real)
    options = {"kv_disk": tmp_path, "kv_disk_size": 500_000} if seed != 2 else {}
    start = partial(tight, blocks=24, max_model_len=128, max_num_seqs=4, **options)
    rig, mirror, hits = start(), Mirror(), 0
    for _ in range(24):
        request = replace(some_request(pick), tenant=None)
        match pick.choices(["probe", "crowd", "command", "sleep", "restart"], [8, 4, 2, 1, 1])[0]:
            case "probe":
                rig.drain()
                most = mirror.catch_up(rig).predict(request)
                (answer,) = rig.run(request)
                assert answer.prompt.cached_tokens <= most
                assert answer.exact() == alone(request).exact()
                hits += answer.prompt.cached_tokens
            case "crowd":
                groups = [rig.add(replace(some_request(pick), tenant=None)) for _ in range(3)]
                rig.step(pick.randint(1, 12))
                rig.engine.abort(pick.choice(groups))
            case "command":
                cut = Truncate(request.namespace, (request.prompt,), (len(request.prompt) // 2,))
                call(rig, pick.choice([cut, cut, Evict(request.namespace), Reset()]))
            case "sleep":
                rig.drain()
                rig.engine.vacate()
            case "restart":
                rig.engine.close()
                rig, mirror = start(), Mirror()
        rig.settle()
        check(rig, mirror)
    assert hits


@pytest.mark.parity
def test_a_long_context_fits_a_cache_that_could_not_hold_every_key(make_rig, kind):
    blocks = {"sliding": 5, "hybrid": 19}[kind]  # of both layers, where 512 tokens took 32
    rig = make_rig(real=True, blocks=blocks, max_model_len=512)
    request = make_request(LONG, max_tokens=112)

    (answer,) = rig.run(request)

    assert rig.runner.capacity.window_blocks <= 6 and rig.runner.rows == 511
    roomy = make_rig(real=True, max_num_batched_tokens=512)
    assert answer.exact() == roomy.run(request)[0].exact()


def test_long_sequences_run_side_by_side_in_their_windows(make_rig):
    rig = make_rig(blocks=128, spare_window_blocks=15)  # 20 in all, for 100 blocks of tokens

    rig.run(*(make_request(make_prompt(300, seed), max_tokens=100) for seed in range(4)))

    assert max(map(len, rig.runner.steps)) == 4
    assert rig.engine.board.statistics().preemptions == 0


def test_the_load_is_that_of_the_fuller_pool(make_rig):
    rig = make_rig(blocks=100, spare_window_blocks=5)
    rig.add(make_request(40))
    rig.step()

    assert rig.engine.load().used_kv_blocks == 30  # three window blocks of ten


def test_a_hit_ends_where_the_window_before_it_is_still_cached(make_rig):
    roomy, tight = make_rig(), make_rig(spare_window_blocks=0)
    prompts = LONG, LONG, LONG + (5,) * 20, LONG[:200]

    assert [cached(roomy, prompt) for prompt in prompts] == [0, 384, 400, 192]
    assert [cached(tight, prompt) for prompt in prompts] == [0, 384, 400, 0]


def test_a_prefix_that_has_lost_all_its_window_blocks_is_removed(make_rig):
    rig = make_rig(spare_window_blocks=0)
    cached(rig, LONG)
    cached(rig, make_prompt(160, seed=1))

    assert Mirror().catch_up(rig).predict(make_request(LONG)) == 0


def test_requests_that_arrive_together_compute_their_prefix_once(make_rig):
    rig = make_rig(spare_window_blocks=12)

    rig.run(*(make_request((*LONG, last), max_tokens=1) for last in range(3)))

    assert rig.runner.rows == 403


def test_a_tenant_keeps_only_its_share_of_the_window_blocks(make_rig):
    rig, other = make_rig(blocks=256, spare_window_blocks=15), make_prompt(100, seed=1)
    cached(rig, other)

    tenant = Tenant("a", max_cache_share=0.25)
    assert [cached(rig, LONG, tenant=tenant) for _ in range(2)] == [0, 384]
    assert cached(rig, other) == 96


def test_a_tenant_that_fills_the_window_pool_gives_way(make_rig):
    rig = make_rig(blocks=512, spare_window_blocks=19)
    for seed in range(10):
        rig.add(replace(make_request(make_prompt(40, seed), max_tokens=400), tenant=Tenant("a")))
    rig.step(60)

    group = rig.add(replace(make_request(LONG, max_tokens=1), tenant=Tenant("b")))
    rig.step(30)

    assert group.finished


def test_the_disk_gives_back_only_the_window_that_is_needed(make_rig, tmp_path):
    first = make_rig(kv_disk=tmp_path)
    cached(first, LONG)
    first.engine.close()
    rig, landed = make_rig(kv_disk=tmp_path, spare_window_blocks=0), []
    write = rig.runner.write_block
    rig.runner.write_block = lambda block, data: (landed.append(block), write(block, data))

    assert cached(rig, LONG) == 384
    assert cached(rig, LONG[:200]) == 192  # its ordinary blocks are in memory by now
    assert (len(landed), sum(block >= 64 for block in landed)) == (24 + 4, 4)


def test_a_window_block_that_missed_the_disk_is_added_when_it_is_computed_again(make_rig, tmp_path):
    rig = make_rig(kv_disk=tmp_path, spare_window_blocks=0)
    stall = handoff.Stall(rig)
    rig.run(make_request(LONG, max_tokens=1))
    stall.go.set()
    rig.settle()

    counts = []
    for prompt in (LONG, LONG[:100], LONG[:100]):
        rig.engine.vacate()
        counts.append(cached(rig, prompt))

    assert counts[0] == 384 and counts[1] <= 16 and counts[2] == 96


def test_a_damaged_window_block_costs_only_a_shorter_hit(make_rig, tmp_path):
    rig = make_rig(kv_disk=tmp_path)
    cached(rig, LONG[:192])
    sound = set(tmp_path.rglob("*.kv"))
    cached(rig, LONG)
    rig.engine.vacate()
    for path in set(tmp_path.rglob("*.kv")) - sound:
        path.write_bytes(path.read_bytes()[:-1] + b"?")

    assert 0 < cached(rig, LONG) <= 192
    rig.engine.vacate()
    assert cached(rig, LONG) == 384


def test_a_hand_off_holds_and_sends_only_the_last_window(make_rig):
    prefill = make_rig(role="prefill", fleet_key=handoff.KEY, spare_window_blocks=0)
    decode = make_rig(role="decode", fleet_key=handoff.KEY, spare_window_blocks=0)
    read, sent = prefill.runner.read_block, []
    prefill.runner.read_block = lambda block, into: (sent.append(block), read(block, into))

    (answer,) = decode.run(handoff.prefilled(prefill, make_request(LONG, max_tokens=1)))

    assert (answer.prompt.cached_tokens, decode.runner.rows) == (399, 1)
    assert (len(sent), sum(block >= 64 for block in sent)) == (25 + 3, 3)
    handoff.wait_until_free(prefill)


def test_a_resumed_request_computes_what_a_broken_pull_left_out(make_rig):
    prefill = make_rig(role="prefill", fleet_key=handoff.KEY)
    decode = make_rig(role="decode", fleet_key=handoff.KEY)
    request = replace(make_request(LONG), resume=Resume(choices=(Delivered(),)))
    stall, group = handoff.begin_stalled(prefill, decode, request)

    prefill.engine.clear_cache()
    stall.go.set()
    decode.drain()

    assert decode.answers[group].prompt.cached_tokens == 0
    assert decode.answers[group].exact() == make_rig().run(request)[0].exact()


def plan(kind, **options):
    """Each layer takes 64 bytes a block, and a sequence holds 64 + 1 + 16 window blocks."""
    backend = Proofreader(1024, hybrid=kind == "hybrid")
    options = EngineOptions(max_num_batched_tokens=256, **options)
    return plan_memory(backend, options, max_positions=2**17, usable_bytes=2**34)


def test_the_plan_asks_for_one_window_and_not_one_context(kind):
    least = 64 * (81 + 2**13 * (kind == "hybrid"))

    made = plan(kind, kv_cache_size=least)

    assert (made.capacity.max_model_len, made.capacity.window_blocks) == (2**17, 81)
    assert (made.capacity.blocks, made.kv_cache_bytes) == (2**13, least)
    default = plan(kind, max_num_seqs=3).capacity
    assert (default.blocks, default.window_blocks) == (3 * 2**13, 3 * 81)
    with pytest.raises(InvalidOption, match=f"Raise --kv-cache-size to {least},"):
        plan(kind, kv_cache_size=least - 1, max_model_len=2**17)


def test_the_plan_leaves_room_for_short_sequences_and_for_long_ones():
    made = plan("hybrid", kv_cache_size=64 * 100_000)

    assert made.kv_cache_bytes == 64 * 100_000
    assert made.capacity.window_blocks >= 25_000 and made.capacity.blocks >= 70_000
