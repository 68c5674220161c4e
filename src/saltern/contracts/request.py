"""What goes to an engine, and what comes back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """How to pick tokens and when to stop, with every default already filled in."""

    max_tokens: int
    seed: int = 0  # 0 to 2**64 - 1; always set, so that a replay draws the same tokens
    min_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives; 0 scores the chosen token alone
    prompt_logprobs: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One prompt and its `n` choices. Immutable, and enough to replay from."""

    id: str
    prompt: tuple[int, ...] = field(repr=False)
    sampling: Sampling
    n: int = 1
    cache_salt: str | None = field(default=None, repr=False)  # a secret: keep it out of logs


@dataclass(frozen=True, slots=True)
class TokenScore:
    """One token under the model's own distribution, before penalties and temperature."""

    token: int
    logprob: float  # always finite
    rank: int  # 1 is the likeliest; ties go to the lowest id
    top: tuple[tuple[int, float], ...]  # the likeliest tokens and their logprobs, best first


@dataclass(frozen=True, slots=True)
class PromptReport:
    """What the engine learned from the prompt. It comes once, on a request's first delta."""

    cached_tokens: int
    scores: tuple[TokenScore, ...] | None = None  # of every prompt token but the first


@dataclass(frozen=True, slots=True)
class SpecDecCounters:
    """What became of the tokens drafted for one choice. It depends on timing and load."""

    accepted: int = 0  # they are in the output
    rejected: int = 0  # computed, and thrown away

    @property
    def drafted(self) -> int:
        return self.accepted + self.rejected


@dataclass(frozen=True, slots=True, kw_only=True)
class Delta:
    """The new tokens of one choice. Tokens that may begin a stop string come later, whole."""

    choice: int
    tokens: tuple[int, ...] = ()  # an ending token is included, and counts as usage
    text: bytes = b""  # their bytes, cut at a stop; may begin or end inside a character
    scores: tuple[TokenScore, ...] | None = None  # one per token, if asked for
    finish_reason: FinishReason | None = None  # set once, on the choice's last delta
    stop_reason: str | int | None = None  # the caller's stop string or stop token that matched
    prompt: PromptReport | None = None
    spec_dec_counters: SpecDecCounters | None = None  # the choice's totals, once it has any
