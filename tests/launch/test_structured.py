"""Structured output through the engine's socket, and across the engine's death."""

import asyncio
import os
import signal

import pytest

from saltern import LLM, InvalidRequest, Request, SamplingParams, StructuredOutputs
from saltern.transport.unix.messages import RequestWriter


def test_a_worker_refuses_a_broken_grammar_and_resumes_a_good_one(tiny_model):
    form = {"json": {"type": "array", "items": {"enum": ["tide", "salt"]}, "minItems": 100}}
    params = SamplingParams(n=2, seed=3, max_tokens=300, logprobs=1, structured_outputs=form)

    async def answer(llm, *, kill):
        async for result in llm.generate_async("One", params):
            if kill and result.outputs[0].token_ids:
                os.kill(llm.served.monitor.processes().engine_pid, signal.SIGKILL)
                kill = False
        return [(choice.text, choice.logprobs) for choice in result.outputs]

    with LLM(tiny_model, engine_in_worker_process=True, threads=1) as llm:
        with pytest.raises(InvalidRequest, match="strng") as caught:
            llm.generate("One", SamplingParams(structured_outputs={"json": {"type": "strng"}}))
        assert caught.value.param == "structured_outputs"
        with pytest.raises(InvalidRequest, match="after 1 tokens"):
            dead_end = {"grammar": 'start: "1" /[^\\s\\S]/'}
            llm.generate("One", SamplingParams(structured_outputs=dead_end))

        assert asyncio.run(answer(llm, kill=False)) == asyncio.run(answer(llm, kill=True))
        assert llm.served.monitor.statistics().resumed_requests == 1


def test_prompts_that_share_a_grammar_send_it_once():
    params = SamplingParams(structured_outputs=StructuredOutputs(choice=["x" * 10_000]))
    writer, sizes = RequestWriter(), []
    for stream in range(3):
        sampling = params.resolve(SamplingParams(), vocab_size=9, room=9)
        sizes.append(len(writer.pack(stream, Request(id="", prompt=(1,), sampling=sampling))))
    assert sizes[0] > 10_000 > 1000 > max(sizes[1:])
