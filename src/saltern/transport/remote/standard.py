"""Requests and answers in OpenEngine's own fields, for a server that is not saltern."""

import math
from dataclasses import fields, replace

from saltern.contracts.client import EngineInfo
from saltern.contracts.errors import (
    EngineError,
    EngineLost,
    InvalidRequest,
    Overloaded,
    SalternError,
)
from saltern.contracts.openengine import schema
from saltern.contracts.request import (
    Delta,
    FinishReason,
    PromptReport,
    Request,
    Sampling,
    TokenScore,
)
from saltern.transport.remote.link import Headers

_SAME_NAMES = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "seed",
)
# Any other field must have its default, so a new one is refused until it is carried.
_CARRIED = {
    *_SAME_NAMES,
    *("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos", "logprobs"),
    *("prompt_logprobs", "include_stop_str_in_output"),
    *("id", "prompt", "sampling", "n", "cache_salt", "priority"),
    *("admitted", "key", "created_s"),  # they change no answer
}
_REASONS: dict[int, FinishReason] = {
    schema.FinishReason.LENGTH: "length",
    schema.FinishReason.CANCELLED: "abort",
}
_UNKNOWN_CONTEXT = 2**31 - 1  # the server will refuse what is too long
_LOWEST_LOGPROB = -9999.0  # as in OpenAI's API, since JSON has no infinity


def read_info(server: schema.Message, model: schema.Message) -> EngineInfo:
    """What the server does not say is 0 or empty. Without a fingerprint, nothing is exact."""
    return EngineInfo(
        fingerprint="",
        vocab_size=0,
        max_model_len=model.max_context_length or _UNKNOWN_CONTEXT,
        max_num_seqs=server.capacity.max_running_requests,
        max_num_batched_tokens=server.capacity.max_batched_tokens,
        block_size=server.capacity.kv_block_size,
        backend=server.engine_name,
        cpu_tier="",
        threads=0,
        weight_bytes=0,
        kv_cache_bytes=0,
        pid=0,
    )


def write_request(message: schema.Message, request: Request, able: schema.Message) -> Headers:
    """`able` is the server's GenerationCapabilities. Raises InvalidRequest."""
    sampling = request.sampling
    _check_carried(request, able)
    try:
        message.token_ids.ids.extend(request.prompt)
        for name in _SAME_NAMES:
            setattr(message.sampling, name, getattr(sampling, name))
        message.sampling.num_sequences = request.n
        _write_stopping(message.stopping, sampling)
        if request.cache_salt is not None:
            message.kv.cache_salt = request.cache_salt
        message.response.return_output_logprobs = sampling.logprobs is not None
        message.response.return_prompt_logprobs = sampling.prompt_logprobs is not None
        if sampling.logprobs:
            message.response.output_candidates.top_n = sampling.logprobs
        if sampling.prompt_logprobs:
            message.response.prompt_candidates.top_n = sampling.prompt_logprobs
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"The request does not fit OpenEngine's fields: {error}") from None
    # There, the larger goes first.
    return (("openengine-priority", str(-request.priority)),) if request.priority else ()


class Answer:
    """Turns one request's responses into deltas."""

    def __init__(self, request: Request) -> None:
        self._scored = request.sampling.logprobs is not None
        self._open = set(range(request.n))
        self._held: list[Delta] = []  # until the prompt's scores, which may come at any point
        self._reported = False
        # The cached tokens are told only at the end, which is too late for the report.
        self._report = PromptReport(0) if request.sampling.prompt_logprobs is None else None

    def add(self, response: schema.Message) -> list[Delta]:
        match response.WhichOneof("event"):
            case "error":
                raise read_error(response.error)
            case "prefill_ready":
                raise EngineError("The engine only prefills, and so gave no answer.")
            case "prompt" if self._report is None:
                self._report = PromptReport(0, tuple(map(_score, response.prompt.tokens[1:])))
            case "token" if response.token.tokens or response.token.text:
                self._held.append(self._tokens(response.token))
            case "finished":
                self._held.append(self._ending(response.finished))
        if self._report is None and not self._open:
            raise EngineError("The engine did not score the prompt, as it was asked to.")
        if self._report is None or not self._held:
            return []
        deltas, self._held = self._held, []
        if not self._reported:
            self._reported = True
            deltas[0] = replace(deltas[0], prompt=self._report)
        return deltas

    def _tokens(self, output: schema.Message) -> Delta:
        return Delta(
            choice=self._choice(output),
            tokens=tuple(each.token_id for each in output.tokens),
            text=output.text.encode(),
            scores=tuple(map(_score, output.tokens)) if self._scored else None,
        )

    def _ending(self, finished: schema.Message) -> Delta:
        self._open.remove(choice := self._choice(finished))
        match = finished.stop_match
        kind = match.WhichOneof("match")
        return Delta(
            choice=choice,
            scores=() if self._scored else None,
            finish_reason=_REASONS.get(finished.reason, "stop"),
            stop_reason=getattr(match, kind) if kind in ("stop_text", "stop_token_id") else None,
        )

    def _choice(self, output: schema.Message) -> int:
        choice: int = output.output_index
        if choice not in self._open:
            raise EngineError(f"The engine answered for choice {choice}, which is not open.")
        return choice


def read_error(error: schema.Message) -> SalternError:
    code, text = schema.ErrorCode, error.message[:1000] or "The engine has failed."
    if error.code in (code.INVALID_ARGUMENT, code.UNSUPPORTED_FEATURE):
        return InvalidRequest(text)
    if error.code == code.OVERLOADED:
        return Overloaded(text)
    return EngineLost(text) if error.retryable else EngineError(text)


def _check_carried(request: Request, able: schema.Message) -> None:
    sampling = request.sampling
    lacking = [
        sampling.grammar.param if each.name == "grammar" and sampling.grammar else each.name
        for holder in (sampling, request)
        for each in fields(holder)
        if each.name not in _CARRIED and getattr(holder, each.name) != each.default
    ]
    # A server that does not claim these might pass over them in silence.
    if request.cache_salt is not None and not able.supports_cache_salt:
        lacking.append("cache_salt")
    if request.priority and not (able.supports_priority and abs(request.priority) < 2**31):
        lacking.append("priority")
    if sampling.include_stop_str_in_output and not able.supports_stop_in_output:
        lacking.append("include_stop_str_in_output")
    if lacking:
        message = f"{lacking[0]} cannot be sent to this engine, which is not saltern."
        raise InvalidRequest(message, param=lacking[0])


def _write_stopping(stopping: schema.Message, sampling: Sampling) -> None:
    stopping.max_tokens, stopping.min_tokens = sampling.max_tokens, sampling.min_tokens
    stopping.ignore_eos = sampling.ignore_eos
    if sampling.include_stop_str_in_output:
        stopping.include_stop_in_output = True
    for text in sampling.stop:
        stopping.conditions.add(stop_text=text)
    for token in sampling.stop_token_ids:
        stopping.conditions.add(stop_token_id=token)


def _score(token: schema.Message) -> TokenScore:
    if not token.HasField("logprob") or math.isnan(token.logprob):
        raise EngineError("The engine did not score a token, as it was asked to.")
    top = sorted(
        ((each.token_id, _finite(each.logprob)) for each in token.candidates),
        key=lambda each: (-each[1], each[0]),
    )
    rank = token.rank or 1 + sum(logprob > token.logprob for _, logprob in top)
    return TokenScore(token.token_id, _finite(token.logprob), rank, tuple(top))


def _finite(logprob: float) -> float:
    return min(logprob, 0.0) if math.isfinite(logprob) else _LOWEST_LOGPROB
