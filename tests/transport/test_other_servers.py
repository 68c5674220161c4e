"""The remote client before an OpenEngine server that is not saltern, and one that misbehaves."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from dataclasses import replace

import grpc
import pytest

from saltern.contracts.errors import (
    EngineError,
    EngineLost,
    InvalidOption,
    InvalidRequest,
    Overloaded,
)
from saltern.contracts.kv_events import DISK, Created, Removed
from saltern.contracts.openengine import schema
from saltern.contracts.request import ACCEPTED, Delta, Grammar, PromptReport, TokenScore
from saltern.contracts.tenancy import Namespace, Tenant
from saltern.transport.remote.client import RemoteEngine
from tests.engine.rig import Answer, make_request
from tests.transport.hosting import DEADLINE_S, collect, collect_all, run

PLAIN = make_request(5, logprobs=None)
TOKEN = {"token": {"output_index": 0, "tokens": [{"token_id": 4}], "text": "é"}}
END = {"finished": {"output_index": 0, "reason": schema.FinishReason.LENGTH}}


class Mock:
    """Each method answers from its script: dicts are messages, and functions get the context."""

    def __init__(self):
        able = {"supports_cache_salt": True, "supports_priority": True}
        self.scripts = {
            "GetServerInfo": [{"supported_models": ["m"], "capacity": {"kv_block_size": 2}}],
            "GetModelInfo": [{"model_id": "a/m", "max_context_length": 99, "generation": able}],
            "GetLoad": [{"running_requests": 3, "total_kv_blocks": 8}],
            "Health": [{"state": schema.HealthState.READY}],
        }
        self.seen = {}
        self.server = grpc.server(ThreadPoolExecutor(8), [self])
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def service(self, details):
        method = schema.METHODS[details.method.rpartition("/")[2]]
        if method.name not in self.scripts:
            return None

        def answers(request, context):
            self.seen[method.name] = method.request.FromString(request), dict(details[1])
            for step in self.scripts[method.name]:
                if callable(step):
                    step(context)
                else:
                    yield method.response(**step).SerializeToString()

        if method.streams:
            return grpc.unary_stream_rpc_method_handler(answers)
        return grpc.unary_unary_rpc_method_handler(lambda *call: next(answers(*call), b""))


def hang(context):
    ended = threading.Event()
    if context.add_callback(ended.set):
        ended.wait(DEADLINE_S)


def status(name):
    return lambda context: context.abort(grpc.StatusCode[name], "because")


@pytest.fixture
def mock():
    mock = Mock()
    yield mock
    mock.server.stop(0).wait()


@pytest.fixture
def client(mock):
    with closing(RemoteEngine(mock.address, key="k")) as client:
        yield client


@pytest.fixture
def impatient(monkeypatch):
    for name, seconds in {"POLL_S": 0.02, "SILENCE_S": 0.2}.items():
        monkeypatch.setattr(f"saltern.transport.remote.link.{name}", seconds)


def test_it_is_described_with_no_claim_of_exactness_and_no_proxy(client, mock, monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.setenv(name, f"http://{mock.address}")  # it would refuse a CONNECT
    for name in ("no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)

    found, load = run(client.describe()), run(client.load())

    assert (found.extended, found.info.fingerprint, found.info.max_model_len) == (False, "", 99)
    assert (found.model, found.tokenizer, found.role) == ("m", "a/m", "aggregated")
    assert (load.running_requests, load.total_kv_blocks, load.kv_block_size) == (3, 8, 2)


def test_the_standard_fields_carry_a_request_and_its_answer(client, mock):
    scored = {"token_id": 4, "logprob": -2, "candidates": [{"token_id": 9, "logprob": -1}]}
    stopped = {"output_index": 1, "reason": 1, "stop_match": {"stop_text": "x"}}
    mock.scripts["Generate"] = [
        {"token": {"output_index": 1, "tokens": [scored], "text": "é"}},
        {"prompt": {"tokens": [{"token_id": 7}, scored | {"rank": 5}]}},
        {"finished": stopped},
        END,
    ]
    settings = {"seed": 2**63, "stop": ("x",), "stop_token_ids": (0,), "prompt_logprobs": 1}

    answer = run(collect(client, make_request([7, 4], n=2, salt="s", priority=-3, **settings)))

    score = TokenScore(4, -2, 2, ((9, -1),))
    report = PromptReport(0, (replace(score, rank=5),))
    assert answer.deltas == [
        Delta(choice=1, tokens=(4,), text="é".encode(), scores=(score,), prompt=report),
        Delta(choice=1, scores=(), finish_reason="stop", stop_reason="x"),
        Delta(choice=0, scores=(), finish_reason="length"),
    ]
    sent, headers = mock.seen["Generate"]
    assert (sent.model, sent.token_ids.ids, sent.kv.cache_salt) == ("m", [7, 4], "s")
    assert (sent.sampling.seed, sent.sampling.num_sequences) == (2**63, 2)
    assert len(sent.sampling.ListFields()) == 9  # none is left to the server's own defaults
    assert [each.ListFields()[0][1] for each in sent.stopping.conditions] == ["x", 0]
    assert (sent.response.output_candidates.top_n, sent.HasField("extra")) == (2, False)
    assert (headers["openengine-priority"], headers["authorization"]) == ("3", "Bearer k")


def test_what_they_cannot_carry_is_refused_by_name(client, mock):
    cases = {
        "logit_bias": make_request(5, logit_bias=((1, 1.0),)),
        "allowed_token_ids": make_request(5, allowed_token_ids=(1,)),
        "skip_special_tokens": make_request(5, skip_special_tokens=False),
        "include_stop_str_in_output": make_request(5, include_stop_str_in_output=True),
        "tools": make_request(5, grammar=Grammar("start: 'a'", "tools")),
        "priority": make_request(5, priority=2**31),
        "tenant": replace(PLAIN, tenant=Tenant("a")),
        "resume": Answer().resumed(PLAIN),
        "hold_kv": PLAIN.for_prefill(),
    }

    errors = run(collect_all(client, cases.values()))

    assert [(type(e), e.param) for e in errors] == [(InvalidRequest, name) for name in cases]


def test_each_way_to_fail_has_its_error(client, mock):
    full = {"error": {"code": schema.ErrorCode.OVERLOADED}}
    for script, kind in (
        ([status("INVALID_ARGUMENT")], InvalidRequest),
        ([status("RESOURCE_EXHAUSTED")], Overloaded),
        ([full], Overloaded),
        ([status("UNAUTHENTICATED")], EngineError),
        ([status("UNAVAILABLE")], EngineLost),
        ([], EngineLost),
        ([TOKEN], EngineLost),
        ([TOKEN, full], EngineError),
        ([TOKEN, {"error": {"retryable": True}}], EngineLost),
        ([{"finished": {"output_index": 1}}], EngineError),
        ([{"prefill_ready": {}}], EngineError),
    ):
        mock.scripts["Generate"] = script
        (error,) = run(collect_all(client, [PLAIN]))
        assert type(error) is kind, script


@pytest.mark.parametrize("health", [hang, {"state": schema.HealthState.NOT_READY}])
def test_a_silent_stream_is_lost_only_with_its_server(client, mock, impatient, monkeypatch, health):
    mock.scripts["Generate"] = [TOKEN, hang]

    async def main():
        reading = asyncio.create_task(collect(client, PLAIN))
        assert not (await asyncio.wait([reading], timeout=0.4))[0]
        assert "Health" in mock.seen
        monkeypatch.setattr("saltern.transport.remote.link.ANSWER_S", 0.1)
        mock.scripts["Health"] = [health]
        with pytest.raises(EngineLost, match="stopped answering"):
            await reading
        assert not (await client.health()).ok

    run(main())


def test_a_stream_that_flows_may_finish_on_a_draining_server(client, mock, impatient, monkeypatch):
    monkeypatch.setattr("saltern.transport.remote.link.SILENCE_S", 0.5)
    mock.scripts["Health"] = [{"state": schema.HealthState.NOT_READY}]
    mock.scripts["Generate"] = [TOKEN, lambda _: threading.Event().wait(0.06)] * 12 + [END]

    assert len(run(collect(client, PLAIN)).tokens()) == 12


def test_a_server_that_has_gone_is_lost_and_unhealthy(client, mock):
    mock.scripts["Generate"] = [TOKEN, hang]

    async def main():
        stream = client.generate(PLAIN)
        assert await anext(stream) is ACCEPTED and await anext(stream)
        mock.server.stop(0).wait()
        for call in (anext(stream), client.load(), collect(client, PLAIN)):
            with pytest.raises(EngineLost):
                await call
        assert mock.address in (await client.health()).detail

    run(main())


def test_its_events_become_ours_and_a_salt_is_inherited(client, mock):
    def stored(name, parent=b"", **more):
        hashes = {"block_hashes": [{"value": name}], "parent_block_hash": {"value": parent}}
        return {"block_stored": hashes | {"token_ids": [5, 6], "block_size": 2} | more}

    changes = [
        stored(b"a", extra_keys=[{"values": ["salt"]}]),
        stored(b"b", b"a", medium=schema.StorageMedium.DISK),
        stored(b"c", b"unknown"),
        stored(b"d", lora_name="other weights"),
        {"block_removed": {"block_hashes": [{"value": b"b"}, {"value": b"c"}]}},
    ]
    mock.scripts["SubscribeKvEvents"] = [{"batch": {"events": changes}}]

    async def main():
        async with aclosing(client.events()) as pages:
            both = await anext(pages), await anext(pages)
            with pytest.raises(EngineLost):
                await anext(pages)
        return both

    start, page = run(main())

    assert start.snapshot and [type(event.data) for event in start.events] == [Created]
    first, second, removed = (event.data for event in page.events)
    assert first.namespace == second.namespace == Namespace(cache_salt="salt")
    assert (second.parent_hash, second.tokens, second.level) == (first.hashes[0], [5, 6], DISK)
    assert removed == Removed(second.hashes, 0)
    assert mock.seen["SubscribeKvEvents"][0].include_snapshot


def test_a_bad_address_key_or_certificate_is_refused_at_once(tmp_path):
    (tmp_path / "ca").write_text("no certificate")
    for address in ("host", "host:0", "host:65536", "http://host:1", "unix:/a", "a:1/b", "a b:1"):
        with pytest.raises(InvalidOption, match="HOST:PORT"):
            RemoteEngine(address)
    for name in ("ca", "missing"):
        with pytest.raises(InvalidOption, match="Cannot read certificates"):
            RemoteEngine("grpcs://host:1", ca_file=tmp_path / name)
    with pytest.raises(InvalidOption, match="ASCII"):
        RemoteEngine("host:1", key="a\nb")
    assert RemoteEngine("grpc://Host:01/").address == "host:1"
    assert RemoteEngine("grpcs://[::1]:1").address == "grpcs://[::1]:1"
