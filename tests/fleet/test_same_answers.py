"""Every deployment gives the same tokens and logprob bits, whichever process is killed."""

import json
import os
import re
import signal
import uuid
from contextlib import closing
from types import SimpleNamespace

import grpc
import pytest

from benchmarks.shared.process import free_port
from saltern.contracts.openengine import schema
from saltern.transport.remote.client import RemoteEngine
from tests.engine.rig import make_prompt, make_request
from tests.fleet.nodes import NAME
from tests.fleet.relay import Relay
from tests.launch.commands import alive, wait_for
from tests.transport.hosting import collect, run

PROMPT = list(make_prompt(203))
BLOCKS = len(PROMPT) // 16
BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 2  # layers, K and V, heads, their width, tokens, 16 bits
GREEDY = {"temperature": 0, "n": 1, "max_tokens": 24}
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "repetition_penalty": 1.2}
SAMPLED |= {"presence_penalty": 0.3, "n": 3, "max_tokens": 60}


@pytest.fixture(scope="module")
def site(fleet):
    """Without a session, the decode engine also serves as the second engine of `router`."""
    port = free_port()
    to_blocks, to_plain = (fleet.enter_context(closing(Relay(each))) for each in (port, None))
    transfer = ("--kv-transfer-endpoint", f"tcp://127.0.0.1:{port}")
    transfer += ("--kv-transfer-advertise", f"tcp://{to_blocks.address}")
    # A session that was left to expire would outlast the test, and so show as a leak.
    prefill = fleet.serve("--role", "prefill", "--kv-session-timeout", 3600, *transfer)
    plain, decode = fleet.serve(), fleet.serve("--role", "decode")
    to_plain.target = int(plain.grpc.rpartition(":")[2])
    router = fleet.route("--model", fleet.model, "--engine", to_plain.address, decode.grpc)
    split = fleet.route("--model", fleet.model, "--engine", decode.grpc, "--prefill", prefill.grpc)
    for node in (prefill, plain, decode, router, split):
        node.ready()
    for each in (router, split):
        wait_until_all_are_up(each)
    return SimpleNamespace(**locals())


@pytest.fixture(scope="module")
def expected(site):
    return over_http(site.plain, SAMPLED)


def wait_until_all_are_up(router):
    wait_for(lambda: all(node["up"] for node in router.http.get("/nodes/status").json().values()))


def counter(node, name):
    pattern = rf"^saltern_{name}_total\{{.*\}} (\S+)$"
    return float(re.search(pattern, node.http.get("/metrics").text, re.MULTILINE)[1])


def new_salt():
    """So that no deployment finds the work of another in its cache."""
    return uuid.uuid4().hex


def body_of(settings, **more):
    body = {"prompt": PROMPT, "cache_salt": new_salt(), "logprobs": 3, "ignore_eos": True}
    return body | {"return_token_ids": True, "return_tokens_as_token_ids": True} | settings | more


def over_http(node, settings, **more):
    """By choice: its text, its ending, and each token with the bits of its logprobs."""
    response = node.http.post("/v1/completions", json=body_of(settings, **more))
    assert response.status_code == 200, response.text
    chunks = re.findall(r"^data: (\{.*)$", response.text, re.MULTILINE) or [response.text]
    answer = {}
    for chunk in map(json.loads, chunks):
        assert "error" not in chunk, chunk
        for choice in chunk["choices"]:
            text, ending, tokens = answer.get(choice["index"], ("", None, []))
            assert ending is None
            scores = choice["logprobs"]
            for token, logprob, top in zip(
                choice["token_ids"], scores["token_logprobs"], scores["top_logprobs"], strict=True
            ):
                top = {int(name.removeprefix("token_id:")): each for name, each in top.items()}
                tokens.append(exact(token, logprob, top))
            answer[choice["index"]] = text + choice["text"], choice["finish_reason"], tokens
    assert [len(each[2]) for each in answer.values()] == [settings["max_tokens"]] * settings["n"]
    return answer


def exact(token, logprob, top):
    return token, {other: float(each).hex() for other, each in (top | {token: logprob}).items()}


def generate(node, settings, **kv):
    """OpenEngine's own fields, as a client that knows nothing of saltern sends them."""
    sampling = {name: value for name, value in settings.items() if name not in ("n", "max_tokens")}
    request = schema.GenerateRequest(
        request_id=uuid.uuid4().hex,
        model=NAME,
        token_ids={"ids": PROMPT},
        sampling=sampling | {"num_sequences": settings["n"]},
        stopping={"max_tokens": settings["max_tokens"], "ignore_eos": True},
        response={"return_output_logprobs": True, "output_candidates": {"top_n": 3}},
        kv=kv,
    )
    with grpc.insecure_channel(node.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_stream(schema.METHODS["Generate"].path)
        replies = call(request.SerializeToString(), timeout=60)
        return [schema.GenerateResponse.FromString(reply) for reply in replies]


def over_grpc(node, settings, **kv):
    responses, answer = generate(node, settings, **kv), {}
    for ending in (each.finished for each in responses if each.HasField("finished")):
        outputs = [each.token for each in responses if each.HasField("token")]
        outputs = [each for each in outputs if each.output_index == ending.output_index]
        tokens = [
            exact(each.token_id, each.logprob, {c.token_id: c.logprob for c in each.candidates})
            for output in outputs
            for each in output.tokens
        ]
        reason = schema.FinishReason(ending.reason).name.lower()
        answer[ending.output_index] = "".join(each.text for each in outputs), reason, tokens
    return answer


def handed_over_by_grpc(site, settings):
    salt = new_salt()
    session = generate(site.prefill, settings, cache_salt=salt)[-1].prefill_ready.kv_session
    return over_grpc(site.decode, settings, cache_salt=salt, session=session)


def engine_killer(node):
    """It ends the engine's process alone, which its launcher then replaces."""
    pid = node.http.get("/server_info").json()["engine_pid"]

    def kill():
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not alive(pid))

    return kill


def assert_nothing_is_held(*nodes):
    for node in nodes:
        wait_for(lambda node=node: node.http.get("/health").status_code == 200 and node.is_idle())


def assert_a_hand_off_works(site, expected):
    wait_until_all_are_up(site.split)
    pulled = counter(site.decode, "kv_pulled_blocks")
    assert over_http(site.split, SAMPLED) == expected
    assert counter(site.decode, "kv_pulled_blocks") >= pulled + BLOCKS


@pytest.mark.parametrize("settings", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_aggregated_disaggregated_routed_and_grpc_answers_have_the_same_bits(site, settings):
    aggregated = over_http(site.plain, settings)

    assert over_grpc(site.plain, settings, cache_salt=new_salt()) == aggregated
    assert over_http(site.router, settings) == aggregated
    assert over_http(site.router, settings, stream=True) == aggregated
    for disaggregated in (
        lambda: over_http(site.split, settings),
        lambda: over_http(site.split, settings, stream=True),
        lambda: handed_over_by_grpc(site, settings),
    ):
        before = [counter(site.decode, name) for name in ("kv_pulled_blocks", "prefix_cache_hits")]
        assert disaggregated() == aggregated
        assert counter(site.decode, "kv_pulled_blocks") >= before[0] + BLOCKS
        assert counter(site.decode, "prefix_cache_hits") >= before[1] + 16 * BLOCKS
    assert_nothing_is_held(site.plain, site.prefill, site.decode)


def test_the_remote_client_gets_the_same_bits_from_the_standard_fields(site, monkeypatch):
    def ask():
        request = make_request(40, n=2, seed=3, salt=new_salt(), prompt_logprobs=2)
        with closing(RemoteEngine(site.plain.grpc)) as client:
            prompt_scores, choices = run(collect(client, request)).exact()
        # There, text is a string, and so cannot hold a broken character.
        return prompt_scores, [
            (ids, text.decode(errors="replace"), *rest) for ids, text, *rest in choices
        ]

    extended = ask()
    monkeypatch.setattr("saltern.contracts.openengine.extension.read_info", lambda server: None)

    assert ask() == extended


@pytest.mark.parametrize("victim", ["prefill", "decode"])
def test_an_engine_that_is_killed_in_mid_transfer_changes_nothing(site, expected, victim):
    node, pulled = vars(site)[victim], counter(site.decode, "kv_pulled_blocks")
    site.to_blocks.strike_after(BLOCKS * BLOCK_BYTES // 2, engine_killer(node))

    assert over_http(site.split, SAMPLED, stream=True) == expected

    assert site.to_blocks.sprung.wait(60)
    assert_nothing_is_held(site.prefill, site.decode)
    assert counter(node, "engine_restarts") == 1
    if victim == "prefill":  # a restarted decode engine may pull again
        assert counter(site.decode, "kv_pulled_blocks") < pulled + BLOCKS
    assert_a_hand_off_works(site, expected)


def test_a_prefill_machine_that_is_lost_in_mid_transfer_changes_nothing(site, expected):
    failed = counter(site.decode, "kv_failed_pulls")
    site.to_blocks.strike_after(BLOCKS * BLOCK_BYTES // 2, site.prefill.kill)

    assert over_http(site.split, SAMPLED, stream=True) == expected

    assert site.to_blocks.sprung.wait(60)
    assert counter(site.decode, "kv_failed_pulls") == failed + 1
    assert over_http(site.split, SAMPLED) == expected  # with no prefill engine at all
    assert_nothing_is_held(site.decode)


def test_a_serving_machine_that_is_lost_in_mid_stream_changes_nothing(site, expected):
    def indexed():
        return site.router.http.get("/nodes/status").json()[site.to_plain.address]["cached_blocks"]

    wait_until_all_are_up(site.router)
    salt, known = new_salt(), indexed()
    over_http(site.plain, GREEDY, cache_salt=salt)  # so that the router chooses this engine
    wait_for(lambda: indexed() >= known + BLOCKS)
    before = counter(site.decode, "generation_tokens")
    site.to_plain.strike_after(6000, site.plain.kill)

    assert over_http(site.router, SAMPLED, cache_salt=salt, stream=True) == expected

    assert site.to_plain.sprung.wait(60)
    rest = counter(site.decode, "generation_tokens") - before
    assert 0 < rest < SAMPLED["n"] * SAMPLED["max_tokens"]
    assert_nothing_is_held(site.decode)
    assert not any(
        node["unfinished"] for node in site.router.http.get("/nodes/status").json().values()
    )
