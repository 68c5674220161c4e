"""Checks one sampling field, or a list of token ids, and names it if it is refused."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard, cast

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.grammar.structured import StructuredOutputs
from saltern.contracts.limits import (
    MAX_CHOICES,
    MAX_STOP_BYTES,
    MAX_STOP_STRINGS,
    MAX_TOP_LOGPROBS,
    REPETITION_WINDOW,
)
from saltern.contracts.request import Grammar
from saltern.contracts.unicode import well_formed

_INT64_MAX = 2**63 - 1
_INTEGERS = {
    "n": (1, MAX_CHOICES),
    "best_of": (1, MAX_CHOICES),
    "max_tokens": (0, _INT64_MAX),
    "min_tokens": (0, _INT64_MAX),
    "top_k": (-1, _INT64_MAX),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
    "repetition_ngram_size": (0, REPETITION_WINDOW),
    "repetition_ngram_threshold": (0, REPETITION_WINDOW),
}
# Within these ranges a scaled and penalised logit stays finite as a float32.
NUMBERS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
}
_FLAGS = ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens")
_MAX_BIAS = 100


def check_token_ids(tokens: Sequence[object], vocab_size: int, *, param: str) -> list[int]:
    """Return the ids as plain integers, or refuse the first that is not in the vocabulary."""
    if are_token_ids(tokens, vocab_size):
        return list(tokens)
    return [_integer(each, 0, vocab_size - 1, param, f"a token id in {param}") for each in tokens]


def are_token_ids(tokens: Sequence[object], vocab_size: int) -> TypeGuard[Sequence[int]]:
    """Whether all are plain integers of the vocabulary. Each pass over a long prompt runs in C."""
    if not {int}.issuperset(map(type, tokens)):
        return False
    integers = cast(Sequence[int], tokens)
    return min(integers, default=0) >= 0 and max(integers, default=0) < vocab_size


def checked_field(name: str, value: object) -> object:
    """Return a field of `SamplingParams` in its normal form. A container is copied."""
    if name in _INTEGERS:
        return _integer(value, *_INTEGERS[name], name, name)
    if name in NUMBERS:
        return _number(value, *NUMBERS[name], name, name)
    if name in _FLAGS:
        if not isinstance(value, bool):
            raise InvalidRequest(f"{name} must be true or false, got {_shown(value)}", param=name)
        return value
    if name in ("stop_token_ids", "allowed_token_ids"):
        return _token_set(value, name)
    return {"logit_bias": _bias, "stop": _stop, "structured_outputs": _form}[name](value)


def _integer(value: object, low: int, high: int, param: str, label: str) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        integer = int(value)
        if low <= integer <= high:
            return integer
    span = f"from {low} to {'2**63 - 1' if high == _INT64_MAX else high}"
    raise InvalidRequest(f"{label} must be an integer {span}, got {_shown(value)}", param=param)


def _number(value: Any, low: float, high: float, param: str, label: str) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if real and low <= value <= high:  # false for NaN
        return float(value)
    message = f"{label} must be a number from {low} to {high}, got {_shown(value)}"
    raise InvalidRequest(message, param=param)


def _bias(value: object) -> dict[int, float]:
    param = "logit_bias"
    if not isinstance(value, Mapping):
        raise InvalidRequest("logit_bias must map token ids to numbers", param=param)
    bias = {}
    for key, amount in value.items():
        spelled = isinstance(key, str) and len(key) < 20 and key.isascii() and key.isdigit()
        token = _integer(int(key) if spelled else key, 0, _INT64_MAX, param, "a logit_bias key")
        if token in bias:
            raise InvalidRequest(f"logit_bias names token {token} twice", param=param)
        bias[token] = _number(amount, -_MAX_BIAS, _MAX_BIAS, param, "a logit_bias value")
    return bias


def _stop(value: object) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else value
    if not isinstance(strings, Sequence):
        raise InvalidRequest("stop must be a string or a list of strings", param="stop")
    if len(strings) > MAX_STOP_STRINGS:
        message = f"stop may hold at most {MAX_STOP_STRINGS} strings, got {len(strings)}"
        raise InvalidRequest(message, param="stop")
    for string in strings:
        if not isinstance(string, str) or not string:
            message = f"stop must hold strings that are not empty, got {_shown(string)}"
            raise InvalidRequest(message, param="stop")
        size_bytes = len(string.encode(errors="surrogatepass"))
        if size_bytes > MAX_STOP_BYTES:
            message = f"a stop string may have at most {MAX_STOP_BYTES} bytes, got {size_bytes}"
            raise InvalidRequest(message, param="stop")
    return tuple(well_formed(string) for string in strings)


def _token_set(value: object, param: str) -> tuple[int, ...]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        raise InvalidRequest(f"{param} must be a list of token ids", param=param)
    if not value and param == "allowed_token_ids":
        raise InvalidRequest(f"{param} must not be empty", param=param)
    return tuple(dict.fromkeys(check_token_ids(value, 2**63, param=param)))


def _form(value: object) -> StructuredOutputs | Grammar | None:
    if isinstance(value, StructuredOutputs | Grammar):
        return value
    if not isinstance(value, Mapping):
        message = f"structured_outputs must be a StructuredOutputs or a dict, got {_shown(value)}"
        raise InvalidRequest(message, param="structured_outputs")
    return StructuredOutputs.from_dict(value)


def _shown(value: object) -> str:
    """A short ASCII form of any value, however large."""
    if isinstance(value, int) and value.bit_length() > 128:
        return f"an integer of {value.bit_length()} bits"
    if isinstance(value, str):
        return ascii(value[:40])
    if value is None or isinstance(value, numbers.Number):
        return str(value)
    return f"a {type(value).__name__}"
