import asyncio
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from saltern.contracts.errors import EngineError
from saltern.contracts.request import Delta, PromptReport, TokenScore
from saltern.contracts.sampling import SamplingParams
from saltern.frontends.job_group import JobGroup
from saltern.frontends.outputs import Logprob
from tests.frontends.replay import ReplayEngine


def replaying(served, deltas, **params):
    model = replace(served, engine=ReplayEngine(deltas))
    return model, model.prepare([5, 6], SamplingParams(**params), request_id="r")


def complete(served, deltas, **params):
    model, job = replaying(served, deltas, **params)
    return asyncio.run(JobGroup(model, [job]).complete())[0]


def ending(choice, logprobs):
    scores = tuple(TokenScore(100 + choice, logprob, 1, ()) for logprob in logprobs)
    tokens = tuple(score.token for score in scores)
    return Delta(choice=choice, tokens=tokens, scores=scores, finish_reason="length")


chunks = st.binary(max_size=3) | st.sampled_from([b"\xf0\x9f", b"\xa6", b"\xa9", b"ok"])


@settings(derandomize=True, deadline=None, max_examples=100)
@given(pieces=st.lists(st.tuples(st.integers(0, 2), chunks), max_size=20))
def test_diffs_join_to_the_whole_text_however_the_bytes_are_cut(served, pieces):
    deltas = [Delta(choice=c, tokens=(i,), text=data) for i, (c, data) in enumerate(pieces)]
    deltas += [Delta(choice=c, finish_reason="stop", stop_reason=c) for c in (2, 0, 1)]
    model, job = replaying(served, deltas, n=3)
    texts, tokens, finished = ["", "", ""], [[], [], []], []

    async def read():
        async for output, changed in model.stream(job):
            assert changed.text_diff_offset == len(texts[changed.index])
            finished.append(output.finished)
            for choice in output.outputs:
                texts[choice.index] += choice.text_diff
                tokens[choice.index] += choice.token_ids_diff
                assert choice.text == texts[choice.index]

    asyncio.run(read())
    whole = complete(served, deltas, n=3)
    assert finished == [False] * (len(deltas) - 1) + [True]
    assert whole.completion_tokens == len(pieces)
    for index, choice in enumerate(whole.outputs):
        data = b"".join(piece for c, piece in pieces if c == index)
        assert choice.text == texts[index] == data.decode(errors="replace")
        assert choice.token_ids == tokens[index]
        assert (choice.finish_reason, choice.stop_reason) == ("stop", index)


def test_logprobs_put_the_chosen_token_first(served):
    a, b, c = served.tokenizer.encode("a b c")
    top = ((a, -0.5), (b, -1.0))
    report = PromptReport(cached_tokens=1, scores=(TokenScore(c, -9.0, 40, ()),))
    deltas = [
        Delta(choice=0, tokens=(b,), scores=(TokenScore(b, -1.0, 2, top),), prompt=report),
        Delta(choice=0, tokens=(c,), scores=(TokenScore(c, -3.0, 7, top),), finish_reason="length"),
    ]
    output = complete(served, deltas, logprobs=2, prompt_logprobs=0)
    choice = output.outputs[0]
    assert [list(entry) for entry in choice.logprobs] == [[b, a], [c, a, b]]
    assert choice.logprobs[1][b] == Logprob(-1.0, 2, " b")
    assert choice.logprobs_diff == choice.logprobs[1:]
    assert choice.cumulative_logprob == -4.0
    assert output.prompt_logprobs == [None, {c: Logprob(-9.0, 40, " c")}]
    assert output.cached_tokens == 1


@pytest.mark.parametrize("logprobs", [None, 0])
def test_best_of_ranks_by_mean_logprob(served, logprobs):
    deltas = [ending(0, [-3.0]), ending(1, [-2.0, -2.0]), ending(2, [-1.5] * 4)]
    model, job = replaying(served, deltas, n=2, best_of=3, logprobs=logprobs)
    assert (job.request.n, job.request.sampling.logprobs) == (3, 0)
    (output,) = asyncio.run(JobGroup(model, [job]).complete())
    assert [(choice.index, choice.token_ids[0]) for choice in output.outputs] == [
        (0, 102),
        (1, 101),
    ]
    assert output.completion_tokens == 7
    best = output.outputs[0]
    shown = [best.logprobs, best.logprobs_diff, best.cumulative_logprob]
    assert [value is None for value in shown] == [logprobs is None] * 3


def test_best_of_with_no_tokens(served):
    output = complete(served, [ending(0, []), ending(1, [])], best_of=2, max_tokens=0)
    assert [(choice.text, choice.finish_reason) for choice in output.outputs] == [("", "length")]


def test_closing_a_stream_aborts_at_once(served):
    model, job = replaying(served, [Delta(choice=0, tokens=(5,))] * 3)

    async def leave():
        stream = model.stream(job)
        await anext(stream)
        assert model.engine.running == 1
        await stream.aclose()
        assert model.engine.running == 0

    asyncio.run(leave())


def test_an_answer_cut_short_is_an_error(served):
    with pytest.raises(EngineError, match="before every choice had finished"):
        complete(served, [ending(0, [-1.0])], n=2)
