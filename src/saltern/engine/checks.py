"""Refuses a request that would fail inside a step, where it would take its neighbours with it."""

import math
from collections.abc import Sequence

from saltern.contracts import limits
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.request import Request, Sampling

_FLOAT_MAX = 3e38  # the kernels take float32


def check_request(request: Request, *, vocab_size: int, max_model_len: int) -> None:
    """Check all but the lists in its settings, which may be long and are often shared."""
    sampling, length = request.sampling, len(request.prompt)
    if not 1 <= length <= max_model_len:
        message = f"The prompt has {length} tokens, and must have 1 to {max_model_len}."
        raise InvalidRequest(message, param="prompt")
    _check_integer("n", request.n, 1, limits.MAX_CHOICES)
    # The last token is never fed back, so it needs no position.
    _check_integer("max_tokens", sampling.max_tokens, 0, max_model_len + 1 - length)
    _check_integer("min_tokens", sampling.min_tokens, 0, sampling.max_tokens)
    _check_integer("seed", sampling.seed, 0, 2**64 - 1)
    _check_integer("top_k", sampling.top_k, 0, math.inf)
    _check_integer("logprobs", sampling.logprobs or 0, 0, limits.MAX_TOP_LOGPROBS)
    _check_integer("prompt_logprobs", sampling.prompt_logprobs or 0, 0, limits.MAX_TOP_LOGPROBS)
    _check_tokens("prompt", request.prompt, vocab_size)
    _check_number("temperature", sampling.temperature, 0, _FLOAT_MAX)
    _check_number("top_p", sampling.top_p, 0, 1)
    _check_number("min_p", sampling.min_p, 0, 1)
    _check_number("presence_penalty", sampling.presence_penalty, -_FLOAT_MAX, _FLOAT_MAX)
    _check_number("frequency_penalty", sampling.frequency_penalty, -_FLOAT_MAX, _FLOAT_MAX)
    _check_number("repetition_penalty", sampling.repetition_penalty, 1 / _FLOAT_MAX, _FLOAT_MAX)


def check_lists(sampling: Sampling, *, vocab_size: int) -> None:
    _check_tokens("stop_token_ids", sampling.stop_token_ids, vocab_size)
    _check_tokens("logit_bias", [token for token, _ in sampling.logit_bias], vocab_size)
    for _, value in sampling.logit_bias:
        _check_number("logit_bias", value, -math.inf, _FLOAT_MAX)
    _check_stops(sampling.stop)


def _check_integer(name: str, value: int, low: int, high: float) -> None:
    if not isinstance(value, int) or not low <= value <= high:
        message = f"{name} must be an integer from {low} to {high}, got {value!r}."
        raise InvalidRequest(message, param=name)


def _check_tokens(name: str, tokens: Sequence[int], vocab_size: int) -> None:
    if not all(isinstance(token, int) and 0 <= token < vocab_size for token in tokens):
        raise InvalidRequest(f"{name} must hold token ids from 0 to {vocab_size - 1}.", param=name)


def _check_number(name: str, value: float, low: float, high: float) -> None:
    if not isinstance(value, int | float) or not low <= value <= high:
        message = f"{name} must be a number from {low:g} to {high:g}, got {value!r}."
        raise InvalidRequest(message, param=name)


def _check_stops(stops: Sequence[str]) -> None:
    if len(stops) > limits.MAX_STOP_STRINGS:
        message = f"stop has {len(stops)} strings, and the limit is {limits.MAX_STOP_STRINGS}."
        raise InvalidRequest(message, param="stop")
    for stop in stops:
        try:
            size = len(stop.encode())
        except UnicodeEncodeError:
            raise InvalidRequest("stop holds half a surrogate pair.", param="stop") from None
        if not 1 <= size <= limits.MAX_STOP_BYTES:
            message = f"A stop string has {size} bytes, and must have 1 to {limits.MAX_STOP_BYTES}."
            raise InvalidRequest(message, param="stop")
