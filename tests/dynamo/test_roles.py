"""A prefill worker and a decode worker behind Dynamo's own frontend."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from saltern import SamplingParams
from tests.dynamo.cluster import (
    MANUALS_MODEL,
    bits,
    bits_of,
    cached,
    commands,
    prompt,
    served_by,
    texts,
)

STORY = "Tell me of the salt pans by the sea. " * 12
SEEDED = {"n": 2, "temperature": 0.7, "seed": 3, "max_tokens": 12, "min_tokens": 4}


@pytest.fixture(scope="module")
def started(new_cluster):
    recipe = commands("saltern", "dynamo", MANUALS_MODEL, heading="Prefill and decode workers")
    with new_cluster() as cluster:
        frontend = cluster.frontend()
        decode = cluster.worker(*recipe[1])
        frontend.wait_until_it_uses(decode)  # it can do without a prefill worker
        # A session that was left to expire would outlast the test, and so show as a leak.
        prefill = cluster.worker(*recipe[0], "--kv-session-timeout", 3600)

        def hands_off():
            response = frontend.post([1])
            return response.is_success and served_by(response.json(), "prefill") == prefill.id

        decode.wait_for(hands_off)
        yield frontend, prefill, decode


def computed(worker) -> float:
    names = ("saltern_prompt_tokens_total", "saltern_prefix_cache_hits_total")
    total, found = map(worker.metric, names)
    return total - found


@pytest.mark.parametrize("salt", [None, "acme"])
def test_two_roles_give_the_aggregated_answer(started, llm, salt):
    frontend, prefill, decode = started
    messages = [{"role": "user", "content": STORY}]
    (expected,) = llm.chat(messages, SamplingParams(logprobs=1, **SEEDED))
    before = computed(decode)
    reply = frontend.ask(STORY, logprobs=True, cache_salt=salt, **SEEDED)
    assert bits(reply) == bits_of(expected)
    assert (served_by(reply, "prefill"), served_by(reply)) == (prefill.id, decode.id)
    assert computed(decode) - before <= 16 < len(expected.prompt_token_ids) / 8
    assert reply["usage"]["completion_tokens"] == 24
    assert cached(reply) == 0
    assert cached(frontend.ask(STORY, cache_salt=salt)) > 128
    prefill.wait_for(prefill.is_idle)
    decode.wait_for(decode.is_idle)
    assert "hand-off failed" not in decode.log


def test_guided_decoding_starts_on_the_decode_worker(started):
    reply = started[0].ask(prompt(1000), guided_regex="a{3}b")
    assert texts(reply) == ["aaab"]


def test_a_request_that_the_decode_worker_refuses_frees_its_blocks(started):
    frontend, prefill, _ = started
    for fields in ({"max_tokens": 1000}, {"guided_regex": "("}):
        assert frontend.post(prompt(2000), **fields).status_code == 400
        prefill.wait_for(prefill.is_idle)


def test_the_decode_worker_computes_a_prompt_that_it_cannot_pull(started, llm):
    frontend, prefill, decode = started
    tokens = prompt(3000)
    (expected,) = llm.generate([tokens], SamplingParams(temperature=0, max_tokens=8))
    decode.signal_engine(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(frontend.ask, tokens)
        decode.wait_for(lambda: decode.metric("dynamo_component_inflight_requests"))
        prefill.kill()
        decode.signal_engine(signal.SIGCONT)
        assert texts(asked.result()) == [expected.outputs[0].text]
    assert "hand-off failed" in decode.log
    decode.wait_for(decode.is_idle)
