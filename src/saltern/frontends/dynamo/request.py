"""Reads the request that Dynamo's frontend sends to a worker."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
from msgspec import Struct, field

from saltern.contracts.errors import InvalidRequest, SessionRefused
from saltern.contracts.grammar.structured import StructuredOutputs
from saltern.contracts.handoff import KvSession
from saltern.contracts.sampling import SamplingParams
from saltern.frontends.served import Job, ServedModel
from saltern.text.conversation import Conversation

_Fields = dict[str, Any]

# A field of these groups that is in neither table is refused, so a new one cannot be ignored.
_SAME_NAME = {
    *("n", "best_of", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "allowed_token_ids"),
    *("max_tokens", "min_tokens", "ignore_eos", "stop", "include_stop_str_in_output"),
    *("logprobs", "prompt_logprobs", "skip_special_tokens"),
}
_FOR_THE_FRONTEND = {"detokenize", "formatted_prompt", "no_stop_trim", "return_tokens_as_token_ids"}
_IDLE_VALUES = {"use_beam_search": False, "length_penalty": 1, "bad_words_token_ids": []}
_STOP_TOKENS = ("stop_token_ids", "stop_token_ids_visible", "stop_token_ids_hidden")


class _Routing(Struct):
    cache_salt: str | None = None
    priority: int | None = None  # higher starts first
    lora_name: str | None = None


class _Nvext(Struct):
    cache_salt: str | None = None


class _Extra(Struct):
    nvext: _Nvext | None = None
    sampling_options: _Fields | None = None  # those that Dynamo's own type lacks
    reasoning_ended: bool | None = None


class _Body(Struct):
    """Of its other keys, all but `prefill_result` are for the frontend and the router."""

    token_ids: list[int] = field(default_factory=list)
    sampling_options: _Fields | None = None
    stop_conditions: _Fields | None = None
    output_options: _Fields | None = None
    routing: _Routing | None = None
    extra_args: _Extra | None = None
    require_reasoning: bool = False
    prompt_embeds: Any = None
    multi_modal_data: Any = None
    encoder_result: Any = None
    bootstrap_info: Any = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    job: Job
    callers_stop_tokens: frozenset[int]  # the rest were added by the frontend


@dataclass(frozen=True, slots=True)
class Prefilled:
    session: KvSession
    cached_tokens: int  # on the prefill worker


def read_prefilled(payload: object) -> Prefilled | None:
    """What `prefill_chunk` wrote, if a prefill worker had the request. Raises SessionRefused."""
    match payload:
        case {"prefill_result": {"disaggregated_params": params}}:
            match params:
                case {"kv_session": token, "cached_tokens": int(cached_tokens)}:
                    return Prefilled(KvSession.from_token(token), cached_tokens)
            raise SessionRefused("The prefill worker is not one of saltern's.")
    return None


def read_call(model: ServedModel, payload: object, request_id: str) -> Call:
    """Blocks, and raises InvalidRequest."""
    try:
        body = msgspec.convert(payload, _Body)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"the request is malformed: {error}") from None
    routing, extra = body.routing or _Routing(), body.extra_args or _Extra()
    _refuse_inputs(body, routing)
    groups = (body.sampling_options, body.stop_conditions, body.output_options)
    fields = {
        name: value
        for group in (*groups, extra.sampling_options)
        for name, value in (group or {}).items()
        if value is not None
    }
    if model.info.role == "prefill":  # the frontend has cut max_tokens to 1
        fields.pop("min_tokens", None)
    stop_tokens = [_token_list(fields.pop(name, []), name) for name in _STOP_TOKENS]
    budget = fields.pop("max_thinking_tokens", None)
    params = _params(fields, [token for tokens in stop_tokens for token in tokens])
    prompt = model.encode_prompt(body.token_ids)
    if budget is not None or body.require_reasoning or extra.reasoning_ended is False:
        params = _after_thinking(model, prompt, params, budget)
    job = model.prepare(
        prompt,
        params,
        request_id=request_id,
        cache_salt=routing.cache_salt or (extra.nvext or _Nvext()).cache_salt,
        priority=-(routing.priority or 0),
    )
    return Call(job=job, callers_stop_tokens=frozenset(stop_tokens[0] + stop_tokens[1]))


def _refuse_inputs(body: _Body, routing: _Routing) -> None:
    inputs = {
        "prompt_embeds": body.prompt_embeds,
        "multi_modal_data": body.multi_modal_data,
        "encoder_result": body.encoder_result,
        "bootstrap_info": body.bootstrap_info,
        "lora_name": routing.lora_name,
    }
    for name, value in inputs.items():
        if value:
            raise _unsupported(name)


def _params(fields: _Fields, stop_tokens: list[int]) -> SamplingParams:
    form = _form(fields.pop("guided_decoding", {}))
    for name in sorted(fields.keys() - _SAME_NAME - _FOR_THE_FRONTEND):
        if name not in _IDLE_VALUES or fields[name] != _IDLE_VALUES[name]:
            raise _unsupported(name)
    return SamplingParams(
        **{name: value for name, value in fields.items() if name in _SAME_NAME},
        stop_token_ids=stop_tokens,
        structured_outputs=form,
    )


def _form(guided: object) -> StructuredOutputs | None:
    param = "guided_decoding"
    if not isinstance(guided, dict):
        raise InvalidRequest(f"{param} must be an object", param=param)
    values = dict(guided)
    if values.pop("backend", None) not in (None, "auto", "guidance", "llguidance"):
        message = "guided_decoding_backend must be llguidance, or left out"
        raise InvalidRequest(message, param=param)
    return StructuredOutputs.from_dict(values, param=param)


def _after_thinking(
    model: ServedModel, prompt: list[int], params: SamplingParams, budget: object
) -> SamplingParams:
    """Let reasoning come before a guided answer, and hold it to its budget."""
    param = "max_thinking_tokens"
    if budget is not None and (type(budget) is not int or budget < 1):
        raise InvalidRequest(f"{param} must be an integer from 1", param=param)
    if model.chat_template is None or not model.thinks:
        if budget is None:
            return params
        raise InvalidRequest(f"{param} needs a model with a reasoning parser", param=param)
    conversation = Conversation(messages=[], thinking_budget=budget)
    planned = model.chat_template.plan_reply(conversation, prompt, params).params
    return replace(params, structured_outputs=planned.structured_outputs)


def _token_list(value: object, name: str) -> list[int]:
    if isinstance(value, list) and all(type(token) is int for token in value):
        return value
    raise InvalidRequest(f"{name} must be a list of token ids", param=name)


def _unsupported(name: str) -> InvalidRequest:
    return InvalidRequest(f"{name!a:.60} is not supported by this worker", param=name)
