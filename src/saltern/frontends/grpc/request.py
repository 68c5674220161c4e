"""Turns a GenerateRequest and its headers into a job, or refuses it and names the field."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from saltern.contracts.errors import InvalidRequest, RoleMismatch
from saltern.contracts.grammar.structured import StructuredOutputs
from saltern.contracts.handoff import KvSession
from saltern.contracts.limits import MAX_GRAMMAR_BYTES, MAX_STOP_STRINGS
from saltern.contracts.openengine import schema
from saltern.contracts.openengine.sessions import read_session
from saltern.contracts.sampling import PLAIN_PROMPT_MAX_TOKENS, SamplingParams
from saltern.frontends.grpc.audio import Recording, read_audio
from saltern.frontends.grpc.errors import Unsupported
from saltern.frontends.grpc.media import read_media
from saltern.frontends.prompts.prompt import Prompt
from saltern.frontends.served import Job, ServedModel
from saltern.frontends.wording import respelled

PRIORITY = "openengine-priority"
_RANK, _ROUTING_KEY = "openengine-target-dp-rank", "openengine-routing-key"

_SPELLINGS = {
    "n": "sampling.num_sequences",
    "logprobs": "response.output_candidates.top_n",
    "prompt_logprobs": "response.prompt_candidates.top_n",
    "stop_token_ids": "stopping.conditions",
}


@dataclass(frozen=True, slots=True)
class Order:
    job: Job
    score_from: int  # the first position of the prompt whose score is sent
    recording: Recording | None = None  # which then runs the job


def read_priority(headers: Sequence[tuple[str, str]]) -> int:
    """Check all of the protocol's headers. Their larger priority goes first, and our lower."""
    ours = [(name, value) for name, value in headers if name.startswith("openengine-")]
    for name, count in Counter(name for name, _ in ours).items():
        if count > 1:
            raise InvalidRequest(f"the header {name} may be sent only once", param=name)
    given = dict(ours)
    if given.get(_ROUTING_KEY) == "":
        raise InvalidRequest(f"the header {_ROUTING_KEY} must not be empty", param=_ROUTING_KEY)
    if rank := _number(given, _RANK, 0, 2**32 - 1):
        message = f"the header {_RANK} asks for rank {rank}, and this engine has only rank 0"
        raise InvalidRequest(message, param=_RANK)
    return -_number(given, PRIORITY, -(2**31), 2**31 - 1)


def read_kv_session(message: schema.Message, model: ServedModel) -> KvSession | None:
    if not message.kv.HasField("session"):
        return None
    if (role := model.info.role) != "decode":
        text = f"kv.session needs an engine of the role decode, and this one's is {role}"
        raise RoleMismatch(text, param="kv.session")
    return read_session(message.kv.session)


def read_order(
    message: schema.Message, model: ServedModel, request_id: str, priority: int
) -> Order:
    """It blocks. A prefill engine checks every field, and leaves them to the decode engine."""
    _check_supported(message)
    salt = message.kv.cache_salt if message.kv.HasField("cache_salt") else None
    settings: dict[str, Any] = {"request_id": request_id, "cache_salt": salt, "priority": priority}
    recording = None
    try:
        params = _params(message, model.info.vocab_size)
        if model.speech is not None:
            job, recording = read_audio(message, model, params, **settings)
        else:
            job = model.prepare(
                _prompt(message, model),
                params,
                default_max_tokens=PLAIN_PROMPT_MAX_TOKENS,
                prompt_param=message.WhichOneof("input"),
                **settings,
            )
    except InvalidRequest as error:
        raise respelled(error, _SPELLINGS) from None
    start, param = message.response.prompt_logprob_start, "response.prompt_logprob_start"
    if start and params.prompt_logprobs is None:
        raise InvalidRequest(f"{param} needs response.return_prompt_logprobs", param=param)
    if start > (length := len(job.request.prompt)):
        text = f"{param} must be at most the prompt's {length} tokens, got {start}"
        raise InvalidRequest(text, param=param)
    request = replace(job.request, bypass_prefix_cache=message.kv.bypass_prefix_cache)
    if model.info.role == "prefill":
        request = request.for_prefill()
    return Order(replace(job, request=request), start, recording)


def _number(headers: dict[str, str], name: str, low: int, high: int) -> int:
    text = headers.get(name, "0")
    if re.fullmatch(r"-?[0-9]{1,20}" if low else r"[0-9]{1,20}", text) and low <= int(text) <= high:
        return int(text)
    message = f"the header {name} must be an integer from {low} to {high}, got {text[:40]!a}"
    raise InvalidRequest(message, param=name)


def _check_supported(message: schema.Message) -> None:
    if message.guided.backend not in ("", "llguidance"):
        raise Unsupported("guided.backend", ", unless it is llguidance")


def _prompt(message: schema.Message, model: ServedModel) -> Prompt | Sequence[int]:
    match message.WhichOneof("input"):
        case "prompt" | "token_ids" if message.media:
            return read_media(message, model)
        case "prompt":
            return model.encode_prompt(message.prompt)
        case "token_ids":
            tokens: Sequence[int] = message.token_ids.ids
            return tokens
    raise InvalidRequest("prompt or token_ids is required", param="prompt")


def _params(message: schema.Message, vocab_size: int) -> SamplingParams:
    values = {
        field.name: value
        for part in (message.sampling, message.stopping)
        for field, value in part.ListFields()
    }
    conditions = values.pop("conditions", ())
    if len(conditions) > (most := MAX_STOP_STRINGS + vocab_size):
        text = f"stopping.conditions may hold at most {most} items, got {len(conditions)}"
        raise InvalidRequest(text, param="stopping.conditions")
    kinds = [each.WhichOneof("condition") for each in conditions]
    if None in kinds:
        text = "each of stopping.conditions needs stop_text or stop_token_id"
        raise InvalidRequest(text, param="stopping.conditions")
    return SamplingParams(
        n=values.pop("num_sequences", None),
        include_stop_str_in_output=values.pop("include_stop_in_output", None),
        stop=[each.stop_text for each in conditions if each.HasField("stop_text")],
        stop_token_ids=[
            each.stop_token_id for each in conditions if not each.HasField("stop_text")
        ],
        logprobs=_candidates(message.response, "output"),
        prompt_logprobs=_candidates(message.response, "prompt"),
        structured_outputs=_guide(message.guided),
        **values,
    )


def _candidates(response: schema.Message, part: str) -> int | None:
    """Asking for candidates is asking for logprobs."""
    switch, name = f"return_{part}_logprobs", f"{part}_candidates"
    selection = getattr(response, name)
    if (kind := selection.WhichOneof("selection")) not in (None, "top_n"):
        raise Unsupported(f"response.{name}.{kind}", "; top_n is")
    count: int = selection.top_n
    if count and response.HasField(switch) and not getattr(response, switch):
        param = f"response.{name}"
        raise InvalidRequest(f"{param} contradicts response.{switch}: false", param=param)
    return count if count or getattr(response, switch) else None


def _guide(guided: schema.Message) -> StructuredOutputs | None:
    kind = guided.WhichOneof("guide")
    param = f"guided.{kind}"
    match kind:
        case None:
            return None
        case "json_schema":
            return StructuredOutputs(json=guided.json_schema, param=param)
        case "json_object":
            return StructuredOutputs(json_object=True, param=param)
        case "regex":
            return StructuredOutputs(regex=guided.regex, param=param)
        case "ebnf_grammar":
            return StructuredOutputs(grammar=guided.ebnf_grammar, param=param)
        case "choice":  # more than this many are over the limit, even if all are empty
            choices = guided.choice.choices[: MAX_GRAMMAR_BYTES + 2]
            return StructuredOutputs(choice=choices, param=param)
    raise Unsupported(param)
