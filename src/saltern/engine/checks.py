"""Refuses a request that would fail inside a step, where it would take its neighbours with it."""

import math
from collections.abc import Collection, Sequence

from saltern.contracts import limits
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.request import Grammar, Request, Resume, Sampling, TranscriptRules
from saltern.contracts.sampling_checks import are_token_ids

_FLOAT_MAX = 3e38  # the kernels take float32
_MOST_SUPPRESSED = 4096  # they are applied anew for each token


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
    for name in ("repetition_ngram_size", "repetition_ngram_threshold"):
        _check_integer(name, getattr(sampling, name), 0, limits.REPETITION_WINDOW)
    if sampling.grammar is not None:
        _check_grammar(sampling.grammar, sampling)
    if sampling.transcript is not None:
        _check_transcript(sampling.transcript, vocab_size)
    _check_integer("priority", request.priority, limits.MIN_PRIORITY, limits.MAX_PRIORITY)
    _check_integer("key", request.key, 0, 2**63 - 1)
    _check_number("created_s", request.created_s, 0, _FLOAT_MAX)
    _check_tokens("prompt", request.prompt, vocab_size)
    _check_number("temperature", sampling.temperature, 0, _FLOAT_MAX)
    _check_number("top_p", sampling.top_p, 0, 1)
    _check_number("min_p", sampling.min_p, 0, 1)
    _check_number("presence_penalty", sampling.presence_penalty, -_FLOAT_MAX, _FLOAT_MAX)
    _check_number("frequency_penalty", sampling.frequency_penalty, -_FLOAT_MAX, _FLOAT_MAX)
    _check_number("repetition_penalty", sampling.repetition_penalty, 1 / _FLOAT_MAX, _FLOAT_MAX)


def check_lists(sampling: Sampling, *, vocab_size: int) -> None:
    _check_tokens("stop_token_ids", sampling.stop_token_ids, vocab_size)
    _check_tokens("allowed_token_ids", sampling.allowed_token_ids, vocab_size)
    _check_tokens("logit_bias", [token for token, _ in sampling.logit_bias], vocab_size)
    for _, value in sampling.logit_bias:
        _check_number("logit_bias", value, -math.inf, _FLOAT_MAX)
    _check_stops(sampling.stop)


def check_resume(
    resume: Resume, request: Request, *, vocab_size: int, ending_tokens: Collection[int]
) -> None:
    """Refuse a state that the request cannot have been in."""

    def require(condition: bool, fault: str) -> None:
        if not condition:
            raise InvalidRequest(f"resume {fault}.", param="resume")

    count, most = len(resume.choices), request.sampling.max_tokens
    require(count == request.n, f"has {count} choices, and n is {request.n}")
    require(resume.open_choices > 0, "has no choice left to finish")
    for index, choice in enumerate(resume.choices):
        length = len(choice.tokens)
        require(
            resume.prompt_reported or not (length or choice.finished),
            "has output, but not the prompt's report, which comes first",
        )
        require(
            length <= (most if choice.finished else max(0, most - 1)),
            f"has {length} tokens for choice {index}, too many for a max_tokens of {most}",
        )
        _check_tokens("resume", choice.tokens, vocab_size)
        require(
            choice.finished or not any(token in ending_tokens for token in choice.tokens),
            f"leaves choice {index} open after a token that ends it",
        )


def _check_grammar(grammar: Grammar, sampling: Sampling) -> None:
    if sampling.allowed_token_ids:
        message = f"allowed_token_ids cannot be combined with {grammar.param}."
        raise InvalidRequest(message, param="allowed_token_ids")
    if (size := len(grammar.lark)) > limits.MAX_LARK_CHARACTERS:
        message = (
            f"{grammar.param} makes a grammar of {size} characters, "
            f"and the limit is {limits.MAX_LARK_CHARACTERS}."
        )
        raise InvalidRequest(message, param=grammar.param)


def _check_transcript(rules: TranscriptRules, vocab_size: int) -> None:
    _check_integer("end", rules.end, 0, vocab_size - 1)
    _check_integer("first_timestamp", rules.first_timestamp, rules.end + 1, vocab_size)
    _check_integer("latest_start", rules.latest_start or 0, 0, vocab_size)
    for name in ("suppressed", "suppressed_first"):
        _check_integer(f"the length of {name}", len(getattr(rules, name)), 0, _MOST_SUPPRESSED)
        _check_tokens(name, getattr(rules, name), vocab_size)


def _check_integer(name: str, value: int, low: int, high: float) -> None:
    if not isinstance(value, int) or not low <= value <= high:
        message = f"{name} must be an integer from {low} to {high}, got {value!r}."
        raise InvalidRequest(message, param=name)


def _check_tokens(name: str, tokens: Sequence[int], vocab_size: int) -> None:
    if not are_token_ids(tokens, vocab_size):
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
