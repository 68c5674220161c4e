"""The memory plan: its defaults, and what it refuses."""

from dataclasses import replace

import pytest

from saltern.backends.cpu.backend import CpuBackend
from saltern.contracts.errors import InvalidOption
from saltern.contracts.options import EngineOptions
from saltern.engine.memory import plan_memory
from tests.engine.onlooker import SHAPE, Onlooker

GIB = 1024**3


@pytest.fixture
def backend(model):
    return CpuBackend(model, threads=1)


@pytest.fixture
def token_bytes(backend):
    return backend.footprint.kv_bytes_per_token


@pytest.fixture
def plan(backend):
    def make(positions=512, usable_bytes=1024 * GIB, **options):
        options = EngineOptions(**options)
        return plan_memory(backend, options, max_positions=positions, usable_bytes=usable_bytes)

    return make


@pytest.fixture
def fixed_bytes(plan):
    roomy = plan()
    return roomy.weight_bytes + roomy.scratch_bytes


def test_the_default_pool_holds_a_full_context_per_slot(plan, token_bytes, caplog):
    made = plan(max_num_seqs=5)

    assert (made.capacity.max_model_len, made.capacity.blocks) == (512, 5 * 32)
    assert made.capacity.max_wanted == 64
    assert made.kv_cache_bytes == 5 * 512 * token_bytes
    assert not caplog.records


def test_the_default_pool_stops_at_4_gib_or_one_context(plan, token_bytes):
    tokens = 4 * GIB // token_bytes // 16 * 16

    assert plan(positions=tokens // 2).kv_cache_bytes == tokens * token_bytes
    assert plan(positions=tokens * 2).kv_cache_bytes == 2 * tokens * token_bytes


def test_the_default_pool_takes_half_of_what_is_left(plan, fixed_bytes, token_bytes):
    made = plan(usable_bytes=fixed_bytes + 2048 * token_bytes)

    assert (made.capacity.max_model_len, made.capacity.blocks) == (512, 64)


def test_media_take_scratch_and_their_tiles_a_share_of_what_is_left():
    backend, mib = Onlooker(), 2**20
    backend.footprint = replace(backend.footprint, media=SHAPE)

    def plan(usable_mib):
        options = EngineOptions(kv_cache_size=mib)
        return plan_memory(backend, options, max_positions=512, usable_bytes=usable_mib * mib)

    assert [plan(each).max_tile_bytes / mib for each in (97, 897, 2**16)] == [64, 164, 1024]
    with pytest.raises(InvalidOption, match=r"96\S* MiB of scratch"):
        plan(96)


def test_an_unset_context_shrinks_to_fit_and_says_so(plan, fixed_bytes, token_bytes, caplog):
    made = plan(usable_bytes=fixed_bytes + 600 * token_bytes)

    assert 288 <= made.capacity.max_model_len < 512
    assert made.capacity.max_model_len <= made.capacity.blocks * 16
    assert f"512 tokens to {made.capacity.max_model_len}" in caplog.text


def test_a_set_context_may_take_more_than_half(plan, fixed_bytes, token_bytes):
    made = plan(usable_bytes=fixed_bytes + 600 * token_bytes, max_model_len=512)

    assert (made.capacity.max_model_len, made.capacity.blocks) == (512, 32)


def test_a_small_pool_shortens_an_unset_context(plan, token_bytes, caplog):
    made = plan(kv_cache_size=100 * token_bytes)

    assert (made.capacity.max_model_len, made.capacity.blocks) == (96, 6)
    assert "512 tokens to 96" in caplog.text


def test_what_cannot_fit_is_refused_with_the_remedy(plan, fixed_bytes, token_bytes):
    tight = fixed_bytes + 100 * token_bytes
    cases = {
        "513, but the model has only 512": {"max_model_len": 513},
        "multiple of 16.*got 24": {"block_size": 24},
        "holds 96 tokens, but one context of 200": {
            "max_model_len": 200,
            "kv_cache_size": 100 * token_bytes,
        },
        "holds 0 tokens.*Raise --kv-cache-size": {"kv_cache_size": 1},
        "only 1.00 KiB. Use a smaller model": {"usable_bytes": 1024},
        "Lower --max-model-len": {"usable_bytes": tight, "max_model_len": 512},
        "of KV cache.*only 1.00 GiB. Lower --kv-cache-size": {
            "usable_bytes": GIB,
            "kv_cache_size": GIB,
        },
    }
    for message, options in cases.items():
        with pytest.raises(InvalidOption, match=message):
            plan(**options)
