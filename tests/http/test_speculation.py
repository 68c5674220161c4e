"""Drafted tokens are reported, and change nothing else in a reply."""

import asyncio
from dataclasses import replace

import pytest

from saltern import SamplingParams
from saltern.backends.cpu.backend import CpuBackend
from saltern.engine.local import LocalEngine
from saltern.formats.checkpoint import open_checkpoint
from saltern.frontends.job_group import JobGroup
from saltern.models.registry import build_model
from tests.engine.rig import Rig
from tests.http.serving import HELLO, NAME, serve

# One token forty times, and then a stop token that no draft foresees.
LOOP = {"n": 2, "max_tokens": 100, "temperature": 0, "logit_bias": {"500": 50, "600": 100}}
ENDING = {"min_tokens": 40, "stop_token_ids": [600]}


@pytest.fixture
def drafting(tiny_model, tiny_served):
    """The tiny model on a fake clock, so that its drafts are the same on every machine."""
    backend = CpuBackend(build_model(open_checkpoint(tiny_model)), threads=1)
    rig = Rig(backend, tiny_served.tokenizer.vocabulary, speculative="ngram")
    engine = LocalEngine(rig.engine)
    yield replace(tiny_served, engine=engine)
    engine.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat", "completions"])
def test_usage_reports_drafted_tokens(drafting, route, stream):
    ask = {"model": NAME, **LOOP, "extra_body": ENDING}
    if stream:
        options = {"include_usage": True, "continuous_usage_stats": True}
        ask |= {"stream": True, "stream_options": options}
    with serve(drafting) as server:
        if route == "chat":
            reply = server.openai.chat.completions.create(messages=HELLO, **ask)
        else:
            reply = server.openai.completions.create(prompt="Hi", **ask)
        usages = [chunk.usage for chunk in reply] if stream else [reply.usage]

    details = [usage.completion_tokens_details for usage in usages]
    accepted = [each.accepted_prediction_tokens for each in details]
    rejected = [each.rejected_prediction_tokens for each in details]
    assert usages[-1].completion_tokens == 2 * 41
    assert 41 < accepted[-1] < 2 * 41 and rejected[-1] > 0
    assert (accepted, rejected) == (sorted(accepted), sorted(rejected))


def test_each_choice_has_counters_and_the_totals_include_discarded_ones(drafting):
    params = SamplingParams(**LOOP, **ENDING)

    def complete(params):
        job = drafting.prepare([5], params, request_id="r")
        return asyncio.run(JobGroup(drafting, [job]).complete())[0]

    both, best = complete(params), complete(replace(params, n=1, best_of=2))

    counters = [choice.spec_dec_counters for choice in both.outputs]
    assert both.accepted_prediction_tokens == sum(each.accepted for each in counters)
    assert both.rejected_prediction_tokens == sum(each.rejected for each in counters)
    assert best.accepted_prediction_tokens > best.outputs[0].spec_dec_counters.accepted > 0
