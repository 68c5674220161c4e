"""What a caller may ask of sampling, and the one rule that fills in the rest."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from saltern.contracts.errors import InvalidRequest, ModelError
from saltern.contracts.grammar.structured import StructuredOutputs
from saltern.contracts.request import Grammar, Sampling
from saltern.contracts.sampling_checks import NUMBERS, check_token_ids, checked_field

PLAIN_PROMPT_MAX_TOKENS = 16
"""OpenAI's default length for a completion. A chat may fill the context."""

_GREEDY_BELOW = 1e-5
_ONE_TOKEN_BELOW = 1e-9  # a top_p that the likeliest token of any vocabulary reaches alone

# The fields that generation_config.json may fill, and its names for them.
_FILE_KEYS = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "top_k": "top_k",
    **{name: name for name in NUMBERS},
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
                object.__setattr__(self, name, checked_field(name, value))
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
