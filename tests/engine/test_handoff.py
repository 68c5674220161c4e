"""A prefill and a decode engine, stepped by hand, with a real connection between them."""

import asyncio
import socket
import struct
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from saltern.contracts.errors import (
    InvalidRequest,
    Overloaded,
    RoleMismatch,
    SessionNotFound,
    SessionRefused,
    TransferFailed,
)
from saltern.contracts.handoff import ConnectPeer, DropPeer, FreeSession, GetAddress, NameSession
from saltern.contracts.operating.cache_commands import Evict, Reset
from saltern.contracts.request import Delivered, Grammar, Resume
from saltern.contracts.tenancy import Namespace, Tenant
from saltern.engine.disk.layout import Layout
from saltern.engine.handoff.trust import Trust
from saltern.engine.handoff.wire import Channel, dial
from saltern.engine.local import LocalEngine
from tests.engine.rig import make_prompt, make_request
from tests.engine.targets import FAMILIES
from tests.launch.commands import wait_for
from tests.transport.hosting import collect, until

pytestmark = pytest.mark.parity

KEY = "our-fleet"


@pytest.fixture
def make_prefill(make_rig):
    """Its sessions outlast a test's patience, or one that leaked would just expire."""
    usual = {"role": "prefill", "fleet_key": KEY, "kv_session_timeout": 600}
    return lambda **options: make_rig(**usual | options)


@pytest.fixture
def make_decode(make_rig):
    return lambda **options: make_rig(**{"role": "decode", "fleet_key": KEY} | options)


@pytest.fixture
def prefill(make_prefill):
    return make_prefill()


@pytest.fixture
def decode(make_decode):
    return make_decode()


def step_until(rig, condition):
    until_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < until_s
        rig.step()


def prefilled(prefill, request):
    group = prefill.add(request.for_prefill())
    step_until(prefill, lambda: group.finished)
    return replace(request, kv_session=prefill.answers[group].prompt.kv_session)


def held(prefill):
    prefill.engine.rest()
    load = prefill.engine.load()
    return load.kv_sessions, load.used_kv_blocks


def wait_until_free(prefill):
    wait_for(lambda: held(prefill) == (0, 0))


def call(rig, command):
    rig.engine.obey(command, answer := Future())
    return answer.result(0)


def counts(rig):
    return rig.engine.board.statistics()


class Stall:
    """Holds up a prefill engine's transfers at their third block."""

    def __init__(self, prefill):
        self.go, self._read, self._reads = threading.Event(), prefill.runner.read_block, 0
        prefill.runner.read_block = self._read_block

    def _read_block(self, block, into):
        self._reads += 1
        if self._reads > 2:
            self.go.wait(60)
        self._read(block, into)


def begin_stalled(prefill, decode, request):
    stall, group = Stall(prefill), decode.add(prefilled(prefill, request))
    step_until(decode, lambda: counts(decode).pulled_blocks == 2)
    return stall, group


@pytest.mark.always("gpt_oss_mxfp4")
@pytest.mark.parity(*FAMILIES)
@pytest.mark.parametrize("caching", [True, False])
def test_only_the_last_token_is_computed_again_and_the_bits_are_the_same(
    make_prefill, make_decode, alone, caching
):
    prefill = make_prefill(enable_prefix_caching=caching)
    decode = make_decode(enable_prefix_caching=caching)
    for length in (1, 2, 15, 16, 17, 32, 33, 150):
        request = make_request(length, n=3, seed=length, salt="s")
        before = decode.runner.rows
        (answer,) = decode.run(prefilled(prefill, request))
        assert answer.exact() == alone(request).exact()
        assert answer.prompt.cached_tokens == length - 1
        assert decode.runner.rows - before == 1 + 3 * 7
        wait_until_free(prefill)


def test_blocks_that_are_cached_are_not_pulled(prefill, decode, alone):
    start = make_prompt(64)
    decode.run(prefilled(prefill, make_request((*start, 5))))
    assert counts(decode).pulled_blocks == 4
    request = make_request(start + make_prompt(20, seed=1))
    assert decode.run(prefilled(prefill, request))[0].exact() == alone(request).exact()
    assert counts(decode).pulled_blocks == 4 + 2


def test_neither_engine_reads_its_cache_for_a_bypass(make_prefill, decode, alone, tmp_path):
    prefill, request = make_prefill(kv_disk=tmp_path), make_request(70, n=2, seed=1)
    decode.run(prefilled(prefill, request))
    for where in ("memory", "disk"):
        wait_until_free(prefill)
        if where == "disk":
            prefill.settle()
            prefill.engine.vacate()
        rows, pulled = prefill.runner.rows, counts(decode).pulled_blocks
        (answer,) = decode.run(prefilled(prefill, replace(request, bypass_prefix_cache=True)))
        assert answer.exact() == alone(request).exact()
        assert (prefill.runner.rows - rows, counts(decode).pulled_blocks - pulled) == (70, 5)


@pytest.mark.always("llama")
@pytest.mark.parity(*FAMILIES)
def test_scored_prompts_grammars_and_resumed_answers_keep_their_bits(prefill, decode, alone):
    plain = make_request(40, n=2, seed=3)
    guided = make_request(41, ignore_eos=False, grammar=Grammar("start: /[a-f]{9}/"))
    for request in (make_request(42, prompt_logprobs=1), guided):
        assert decode.run(prefilled(prefill, request))[0].exact() == alone(request).exact()
    whole = alone(plain)
    sent = tuple(Delivered(tuple(whole.tokens(choice)[:3])) for choice in (0, 1))
    resumed = replace(plain, resume=Resume(choices=sent, prompt_reported=True))
    (rest,) = decode.run(prefilled(prefill, resumed))
    assert [rest.tokens(i) for i in (0, 1)] == [whole.tokens(i)[3:] for i in (0, 1)]
    wait_until_free(prefill)


def test_a_crowd_of_tenants_in_a_small_pool(make_prefill, make_decode, alone):
    prefill, decode = make_prefill(blocks=128), make_decode(blocks=12, max_model_len=128)
    requests = [
        replace(
            make_request(make_prompt(32) + make_prompt(5 * i, i), n=1 + i % 3, max_tokens=24),
            tenant=Tenant("ab"[i % 2]),
        )
        for i in range(12)
    ]
    answers = decode.run(*[prefilled(prefill, request) for request in requests])
    assert [each.exact() for each in answers] == [alone(each).exact() for each in requests]
    assert counts(decode).preemptions > 0
    wait_until_free(prefill)


def test_each_role_refuses_the_work_of_the_others(make_rig, prefill, decode):
    aggregated, request = make_rig(), make_request(20)
    handed = prefilled(prefill, request)
    for rig, refused in (
        (aggregated, handed),
        (aggregated, request.for_prefill()),
        (decode, request.for_prefill()),
        (prefill, request),
        (prefill, handed),
        (prefill, replace(request, hold_kv=True)),
    ):
        with pytest.raises(RoleMismatch, match="--role"):
            rig.engine.prepare(refused)
    assert len(decode.run(request)[0].tokens()) == 8


def test_a_session_is_for_one_model_namespace_and_prompt(prefill, make_decode):
    decode, handed = make_decode(), prefilled(prefill, make_request(40, salt="s"))
    for rig, changed, cause in (
        (decode, replace(handed, cache_salt=None), "cache_salt"),
        (decode, replace(handed, tenant=Tenant("other")), "tenant"),
        (decode, replace(handed, prompt=handed.prompt[:-1]), "prompt"),
        (decode, replace(handed, fingerprint="newer"), "weights"),
        (make_decode(block_size=32), handed, "block size"),
        (make_decode(fleet_key="another"), handed, "--fleet-key"),
    ):
        with pytest.raises(SessionRefused, match=cause):
            rig.engine.prepare(changed)
    assert decode.run(handed)[0].error is None
    assert isinstance(decode.run(handed)[0].error, SessionNotFound)


def test_an_address_that_was_not_signed_is_refused(prefill, decode):
    handed = prefilled(prefill, make_request(20))
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        moved = replace(handed.kv_session, port=stranger.getsockname()[1])
        with pytest.raises(SessionRefused, match="not signed"):
            decode.engine.prepare(replace(handed, kv_session=moved))
        address = call(prefill, GetAddress()).replace(str(handed.kv_session.port), str(moved.port))
        with pytest.raises(InvalidRequest, match="not signed"):
            call(decode, ConnectPeer("p", address))


def test_a_listener_without_the_key_learns_nothing_and_is_not_believed(make_prefill, decode):
    stranger = make_prefill(fleet_key="another")
    elsewhere = call(stranger, GetAddress()).partition("#")[0]
    handed = prefilled(make_prefill(kv_transfer_advertise=elsewhere), make_request(40))
    (answer,) = decode.run(handed)
    assert isinstance(answer.error, TransferFailed)
    assert "fleet key" in str(answer.error)


def test_the_holder_checks_a_session_that_is_known_only_by_its_id(prefill, decode, alone):
    request = make_request(40, salt="s")

    def named():
        session_id = prefilled(prefill, request).kv_session.id
        return replace(request, kv_session=call(decode, NameSession("p", session_id)))

    call(decode, ConnectPeer("p", call(prefill, GetAddress())))
    (refused,) = decode.run(replace(named(), cache_salt="t"))
    assert "cache_salt" in str(refused.error)
    assert counts(decode).pulled_blocks == 0
    assert decode.run(named())[0].exact() == alone(request).exact()
    wait_until_free(prefill)
    assert (call(decode, DropPeer("p")), call(decode, DropPeer("p"))) == (True, False)
    with pytest.raises(SessionRefused, match="p2p_connect"):
        named()


def test_noise_on_the_port_harms_no_session(prefill, decode):
    handed = prefilled(prefill, make_request(40))
    for noise in (b"", b"GET / HTTP/1.1\r\n" * 9, b"saltpd\r\n\1\0\0\0" + b"\xff" * 99):
        with socket.create_connection(("127.0.0.1", handed.kv_session.port)) as connection:
            connection.sendall(noise)
    assert decode.run(handed)[0].prompt.cached_tokens == 39


@pytest.mark.parametrize(
    "how", ["free", "reset", "evict", "sleep", "update", "same weights", "close"]
)
def test_what_frees_a_session(prefill, decode, how):
    handed, engine = prefilled(prefill, make_request(40, salt="s")), prefill.engine
    call(prefill, Evict(Namespace(cache_salt="another")))
    assert held(prefill) == (1, 3)
    {
        "free": lambda: call(prefill, FreeSession(handed.kv_session.id)),
        "reset": lambda: call(prefill, Reset()),
        "evict": lambda: call(prefill, Evict(handed.namespace)),
        "sleep": engine.vacate,
        "update": lambda: engine.adopt(engine.runner),
        "same weights": engine.clear_cache,
        "close": engine.close,
    }[how]()
    assert held(prefill) == (0, 0)
    expected = TransferFailed if how == "close" else SessionNotFound
    assert isinstance(decode.run(handed)[0].error, expected)


def test_a_session_expires_and_a_resumed_request_does_without(make_prefill, decode, alone):
    prefill, request = make_prefill(kv_session_timeout=0.1), make_request(40)
    handed = prefilled(prefill, request)
    wait_until_free(prefill)
    assert counts(prefill).dropped_sessions == 1
    (answer,) = decode.run(replace(handed, resume=Resume(choices=(Delivered(),))))
    assert answer.exact() == alone(request).exact()


def test_a_request_that_ends_before_its_pull_frees_the_session(prefill, decode):
    decode.engine.abort(decode.add(prefilled(prefill, make_request(40))))
    wait_until_free(prefill)
    (answer,) = decode.run(prefilled(prefill, make_request(40, grammar=Grammar("start: ("))))
    assert isinstance(answer.error, InvalidRequest)
    wait_until_free(prefill)
    decode.add(prefilled(prefill, make_request(40)))
    decode.engine.close()
    wait_until_free(prefill)


def test_a_slow_pull_holds_up_nobody(prefill, decode, alone):
    request = make_request(100, n=2)
    stall, slow = begin_stalled(prefill, decode, request)
    other = decode.add(make_request(30))
    step_until(decode, lambda: other.finished)
    assert not decode.answers[slow].deltas
    stall.go.set()
    decode.drain()
    assert decode.answers[slow].exact() == alone(request).exact()


def test_an_aborted_pull_writes_to_no_block_that_another_has_by_then(prefill, decode, alone):
    stall, group = begin_stalled(prefill, decode, make_request(100))
    decode.engine.abort(group)
    heir = decode.add(request := make_request(101))
    decode.step(2)
    stall.go.set()
    wait_until_free(prefill)
    decode.drain()
    assert decode.answers[heir].exact() == alone(request).exact()


def test_a_preempted_pull_computes_the_rest(prefill, make_decode, alone):
    decode, request = make_decode(blocks=10, max_model_len=160), make_request(100)
    older = decode.add(make_request(10, max_tokens=60))
    stall, group = begin_stalled(prefill, decode, request)
    step_until(decode, lambda: older.finished and group.finished)
    assert counts(decode).preemptions == 1
    assert decode.answers[group].exact() == alone(request).exact()
    stall.go.set()
    wait_until_free(prefill)


@pytest.mark.parametrize("fault", ["reset", "silence"])
def test_a_broken_transfer_leaks_nothing_and_keeps_what_came(prefill, make_decode, alone, fault):
    decode = make_decode(kv_transfer_timeout=1.0 if fault == "silence" else 60)
    stall, group = begin_stalled(prefill, decode, request := make_request(100))
    if fault == "reset":
        call(prefill, Reset())
        stall.go.set()
    decode.drain()
    stall.go.set()
    assert isinstance(decode.answers[group].error, TransferFailed)
    assert "after 2 of 7" in str(decode.answers[group].error)
    assert counts(decode).failed_pulls == 1
    wait_until_free(prefill)
    (again,) = decode.run(request)
    assert (again.exact(), again.prompt.cached_tokens) == (alone(request).exact(), 32)


def test_a_prompt_waits_for_the_room_that_a_session_has(make_prefill, decode):
    prefill = make_prefill(blocks=8, max_model_len=128, kv_transfer_timeout=60)
    first = prefilled(prefill, make_request(100))
    second = prefill.add(make_request(101).for_prefill())
    prefill.step(3)
    assert not second.finished
    assert decode.run(first)[0].error is None
    step_until(prefill, lambda: second.finished)
    assert counts(prefill).dropped_sessions == 0


def test_a_session_that_nobody_pulls_gives_way(make_prefill, decode):
    prefill = make_prefill(blocks=8, max_model_len=128, kv_transfer_timeout=0.1)
    prefilled(prefill, make_request(100))
    prefilled(prefill, make_request(101))
    assert (held(prefill), counts(prefill).dropped_sessions) == ((1, 7), 1)


def test_a_frame_that_was_changed_on_the_way_is_not_believed():
    trust = Trust(b"key", lambda fingerprint: Layout(fingerprint, 16, 64))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:

        def serve():
            with listener.accept()[0] as connection:
                channel = Channel(connection, trust, 60, serving=True)
                channel.send_block(b"a" * 64)
                connection.sendall(struct.pack("<Q", 64) + b"b" * 64 + bytes(32))

        pool.submit(serve)
        with dial(listener.getsockname(), trust, 60) as channel:
            channel.receive_block(block := bytearray(64))
            assert block == b"a" * 64
            with pytest.raises(ConnectionError, match="changed on the way"):
                channel.receive_block(block)


def test_pulled_blocks_reach_the_disk(prefill, make_decode, alone, tmp_path):
    decode, request = make_decode(kv_disk=tmp_path), make_request(100)
    for handed in (prefilled(prefill, request), prefilled(prefill, request), request):
        (answer,) = decode.run(handed)
        assert answer.exact() == alone(request).exact()
        assert answer.prompt.cached_tokens == (99 if handed.kv_session else 96)
        decode.settle()
        decode.engine.vacate()


def test_a_full_queue_frees_the_session_that_it_refuses(prefill, make_decode):
    decode, handed = make_decode(max_num_seqs=1), prefilled(prefill, make_request(40))
    go = threading.Event()
    decode.runner.before_step = lambda: go.wait(60)
    with closing(LocalEngine(decode.engine, max_queued_requests=0)) as client:
        client.host.submit(make_request(5), lambda news: None, 0)
        with pytest.raises(Overloaded):
            asyncio.run(collect(client, handed))
        go.set()
        wait_until_free(prefill)
    assert counts(prefill).dropped_sessions == 0


def test_a_caller_that_leaves_without_its_session_frees_it(prefill):
    async def leave(client):
        answer = client.generate(make_request(40).for_prefill())
        await anext(answer)
        await until(client, running=0, queued=0, blocks=3)
        await answer.aclose()
        await until(client, blocks=0)

    with closing(LocalEngine(prefill.engine)) as client:
        asyncio.run(leave(client))
    assert counts(prefill).dropped_sessions == 0
