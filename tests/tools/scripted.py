"""Replies that a test dictates, for markup that no small model would write."""

from itertools import pairwise

from saltern import SamplingParams
from saltern.contracts.request import Delta
from saltern.frontends.collector import Collector
from saltern.text.conversation import Conversation
from saltern.text.parsers.events import CallStart
from tests.tools.families import ASK, EOS, TOOLS


def job_for(model, params=None, messages=ASK, tools=TOOLS, **options):
    conversation = Conversation(messages=messages, tools=tools, **options)
    return model.prepare_chat(conversation, params or SamplingParams(), request_id="r")


def deltas_of(model, tokens, cuts=None, *, reason="stop", hide=True, choice=0):
    """The tokens as the engine would send them: one at a time, or in pieces that end at `cuts`."""
    vocabulary = model.tokenizer.vocabulary
    hidden = vocabulary.special if hide else {EOS}
    tokens = [*tokens, EOS] if reason == "stop" else tokens
    ends = [0, *(range(1, len(tokens)) if cuts is None else cuts), len(tokens)]
    return [
        Delta(
            choice=choice,
            tokens=tuple(tokens[start:end]),
            text=b"".join(vocabulary.pieces[t] for t in tokens[start:end] if t not in hidden),
            finish_reason=reason if number == len(ends) - 2 else None,
        )
        for number, (start, end) in enumerate(pairwise(ends))
    ]


def parse(model, job, reply, cuts=None, **settings):
    """`reply` is tokens, or text in which special tokens are spelled. Also returns every event."""
    tokens = model.tokenizer.encode(reply) if isinstance(reply, str) else reply
    pieces = model.tokenizer.vocabulary.pieces
    collector = Collector(job.request, pieces, logprobs=False, new_parser=job.new_parser)
    deltas = deltas_of(model, tokens, cuts, **settings)
    streamed = [event for delta in deltas for event in collector.add(delta).events_diff]
    return collector.output.outputs[0], streamed


def summary(choice):
    calls = [(call.name, call.arguments) for call in choice.tool_calls]
    return choice.reasoning, choice.content, calls, choice.finish_reason


def without_ids(events):
    return [(e.index, e.name) if isinstance(e, CallStart) else e for e in events]
