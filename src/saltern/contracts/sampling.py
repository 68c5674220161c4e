"""What a caller may ask of sampling, and the one rule that fills in the rest."""

import numbers
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard, cast

from saltern.contracts.errors import InvalidRequest, ModelError
from saltern.contracts.grammar.structured import StructuredOutputs
from saltern.contracts.limits import (
    MAX_CHOICES,
    MAX_STOP_BYTES,
    MAX_STOP_STRINGS,
    MAX_TOP_LOGPROBS,
    REPETITION_WINDOW,
)
from saltern.contracts.request import Grammar, Sampling
from saltern.contracts.unicode import well_formed

PLAIN_PROMPT_MAX_TOKENS = 16
"""OpenAI's default length for a completion. A chat may fill the context."""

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
_NUMBERS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
}
_FLAGS = ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens")
_MAX_BIAS = 100
_GREEDY_BELOW = 1e-5
_ONE_TOKEN_BELOW = 1e-9  # a top_p that the likeliest token of any vocabulary reaches alone

# The fields that generation_config.json may fill, and its names for them.
_FILE_KEYS = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "top_k": "top_k",
    **{name: name for name in _NUMBERS},
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to pick tokens and when to stop. A field left as None takes the model's default."""

    n: int | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputs | Mapping[str, Any] | Grammar | None = None
    allowed_token_ids: Sequence[int] | None = None
    repetition_ngram_size: int | None = None
    repetition_ngram_threshold: int | None = None

    def __post_init__(self) -> None:
        # Containers are copied here, so nothing can change once it has been checked.
        for name, value in list(vars(self).items()):
            if value is not None:
                object.__setattr__(self, name, _checked(name, value))
        if self.best_of is not None and self.best_of < (self.n or 1):
            message = f"best_of must be at least n ({self.n}), got {self.best_of}"
            raise InvalidRequest(message, param="best_of")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise InvalidRequest(
                f"min_tokens must be at most max_tokens ({self.max_tokens}), got {self.min_tokens}",
                param="min_tokens",
            )
        if self.allowed_token_ids is not None and self.structured_outputs is not None:
            message = "allowed_token_ids cannot be combined with structured output or a forced tool"
            raise InvalidRequest(message, param="allowed_token_ids")

    def resolve(
        self,
        defaults: "SamplingParams",
        *,
        vocab_size: int,
        room: int,
        default_max_tokens: int | None = None,
    ) -> Sampling:
        """Fill in every field: this request beats `defaults`, which beat the built-in values.

        `room` is the most tokens that may follow the prompt. The default lengths are cut to fit it;
        the caller has checked that this request's own do.
        """
        for name, token in self._highest_ids.items():
            check_token_ids((token,), vocab_size, param=name)
        values: dict[str, Any] = {
            "max_tokens": room if default_max_tokens is None else default_max_tokens,
            **{name: value for name in _FILE_KEYS if (value := vars(defaults)[name]) is not None},
            **self._set_fields,
        }
        if self.max_tokens is None:
            values["max_tokens"] = min(max(values["max_tokens"], values.get("min_tokens", 0)), room)
        values["seed"] = secrets.randbits(64) if self.seed is None else self.seed % 2**64
        values["min_tokens"] = min(values.get("min_tokens", 0), values["max_tokens"])
        if values.get("temperature", 1.0) < _GREEDY_BELOW:
            values["temperature"] = 0.0
        if values.get("top_p", 1.0) < _ONE_TOKEN_BELOW:
            values |= {"top_k": 1, "top_p": 1.0}
        elif not 0 < values.get("top_k", 0) < vocab_size:
            values["top_k"] = 0
        return Sampling(**values)

    # One instance may serve thousands of prompts, so work that grows with its size is done once.

    @cached_property
    def _set_fields(self) -> dict[str, Any]:
        """The fields that are set, as `Sampling` holds them."""
        values = {
            name: value
            for name, value in vars(self).copy().items()
            if value is not None and name in Sampling.__dataclass_fields__
        }
        if self.logit_bias is not None:
            values["logit_bias"] = tuple(self.logit_bias.items())
        form = self.structured_outputs
        values["grammar"] = form.as_grammar() if isinstance(form, StructuredOutputs) else form
        return values

    @cached_property
    def _highest_ids(self) -> dict[str, object]:
        fields = {
            "logit_bias": self.logit_bias,
            "stop_token_ids": self.stop_token_ids,
            "allowed_token_ids": self.allowed_token_ids,
        }
        return {name: max(map(int, tokens)) for name, tokens in fields.items() if tokens}


def model_defaults(
    generation_config: Mapping[str, Any], origin: str = "generation_config.json"
) -> SamplingParams:
    """Read the sampling defaults of a generation_config.json. `do_sample` is not one of them."""
    values = {name: generation_config.get(key) for name, key in _FILE_KEYS.items()}
    try:
        return SamplingParams(**values)
    except InvalidRequest as error:
        raise ModelError(
            f"{origin} has a bad {_FILE_KEYS[str(error.param)]}: {error}. "
            "Correct the file, or ignore it with --generation-config none."
        ) from None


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


def _checked(name: str, value: object) -> object:
    if name in _INTEGERS:
        return _integer(value, *_INTEGERS[name], name, name)
    if name in _NUMBERS:
        return _number(value, *_NUMBERS[name], name, name)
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
