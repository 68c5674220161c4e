"""Writes outputs as the chunks that Dynamo's frontend reads."""

from collections.abc import Mapping
from typing import Any

from saltern.contracts.handoff import KvSession
from saltern.frontends.dynamo.request import Call
from saltern.frontends.outputs import CompletionOutput, Logprob, RequestOutput

Chunk = dict[str, Any]


def choice_chunk(
    output: RequestOutput, choice: CompletionOutput, call: Call, *, whole: bool = False
) -> Chunk:
    """What the latest update added to one choice, or with `whole` all of it.

    Every chunk has the usage, since the frontend may end a choice at any of them.
    """
    tokens = choice.token_ids if whole else choice.token_ids_diff
    usage = _usage(len(output.prompt_token_ids), output.cached_tokens, output.completion_tokens)
    chunk: Chunk = {"index": choice.index, "token_ids": tokens, "completion_usage": usage}
    if entries := choice.logprobs if whole else choice.logprobs_diff:
        pairs = zip(tokens, entries, strict=True)
        chunk["log_probs"] = [entry[token].logprob for token, entry in pairs]
        alternatives = call.job.request.sampling.logprobs or 0
        chunk["top_logprobs"] = [_top(entry, alternatives) for entry in entries]
    if choice.finish_reason is None:
        return chunk
    chunk["finish_reason"] = (
        "cancelled" if choice.finish_reason == "abort" else choice.finish_reason
    )
    if isinstance(choice.stop_reason, str) or choice.stop_reason in call.callers_stop_tokens:
        chunk["stop_reason"] = choice.stop_reason
    if output.prompt_logprobs is not None:
        scored = [None if entry is None else _scored(entry) for entry in output.prompt_logprobs]
        chunk["engine_data"] = {"prompt_logprobs": scored}
    return chunk


def prefill_chunk(session: KvSession, prompt_tokens: int, cached_tokens: int) -> Chunk:
    return {
        "index": 0,
        "token_ids": [],
        "finish_reason": "length",
        "disaggregated_params": {"kv_session": session.token, "cached_tokens": cached_tokens},
        "completion_usage": _usage(prompt_tokens, cached_tokens, 0),
    }


def cancelled_chunk(index: int) -> Chunk:
    return {"index": index, "token_ids": [], "finish_reason": "cancelled"}


def _usage(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def _top(entry: Mapping[int, Logprob], count: int) -> list[dict[str, Any]]:
    return [
        {"rank": each.rank, "token_id": token, "token": each.decoded_token, "logprob": each.logprob}
        for token, each in sorted(entry.items(), key=lambda item: item[1].rank)
        if each.rank <= count
    ]


def _scored(entry: Mapping[int, Logprob]) -> dict[str, Any]:
    return {
        str(token): {"logprob": one.logprob, "rank": one.rank, "decoded_token": one.decoded_token}
        for token, one in entry.items()
    }
