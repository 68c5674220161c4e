"""What goes to an engine, and what comes back."""

import os
import time
from dataclasses import dataclass, field, replace
from typing import Literal

from saltern.contracts.adapters import Adapter
from saltern.contracts.handoff import KvSession
from saltern.contracts.media import Media
from saltern.contracts.tenancy import Namespace, Tenant

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True, slots=True)
class Grammar:
    """The form of a whole answer. An end-of-sequence token follows it, and is not part of it."""

    lark: str = field(repr=False)  # in llguidance's dialect, with a rule `start`
    param: str = "structured_outputs"  # the field to name if it does not compile


@dataclass(frozen=True, slots=True, kw_only=True)
class TranscriptRules:
    """The form of a speech model's answer. Its ids are text, `end`, controls, then timestamps."""

    end: int
    first_timestamp: int
    timestamps: bool  # whether they open and close each segment, or never appear
    latest_start: int | None = None  # the highest timestamp to open with, counted from the first
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()  # only as the answer's first token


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
    allowed_token_ids: tuple[int, ...] = ()  # none means all
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    repetition_ngram_size: int = 0  # 0 in either of these two is off
    repetition_ngram_threshold: int = 0
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives; 0 scores the chosen token alone
    prompt_logprobs: int | None = None
    grammar: Grammar | None = None
    transcript: TranscriptRules | None = None


@dataclass(frozen=True, slots=True)
class Delivered:
    """What a caller has received of one choice. Held-back tokens are not part of it."""

    tokens: tuple[int, ...] = field(default=(), repr=False)
    finished: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Resume:
    """How far a request got on an engine that was lost.

    Only what follows is sent, and speculation counters start again from zero.
    """

    choices: tuple[Delivered, ...]  # all `n`, of which at least one has not finished
    prompt_reported: bool = False  # whether its PromptReport was received
    suspect: bool = False  # compute it alone, until each open choice has sent a new delta

    @property
    def open_choices(self) -> int:
        return sum(not choice.finished for choice in self.choices)


def new_key() -> int:
    return int.from_bytes(os.urandom(8)) >> 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One prompt and its `n` choices. Immutable, and enough to replay from."""

    id: str
    prompt: tuple[int, ...] = field(repr=False)
    sampling: Sampling
    n: int = 1
    media: tuple[Media, ...] = ()
    adapter: Adapter | None = None
    cache_salt: str | None = field(default=None, repr=False)  # a secret: keep it out of logs
    bypass_prefix_cache: bool = False  # compute the whole prompt; its blocks are still stored
    tenant: Tenant | None = None
    priority: int = 0  # lower starts first, within its tenant
    admitted: bool = False  # part of a call that was accepted already, so never Overloaded
    resume: Resume | None = None  # never Overloaded either
    session_id: int | None = None  # by which an operator can abort it
    fingerprint: str | None = None  # rather than meet other weights, it ends with "abort"
    hold_kv: bool = False  # for a prefill engine: keep the prompt's blocks under a session
    kv_session: KvSession | None = None  # for a decode engine: pull the prompt's blocks
    probe: bool = False  # a health check, which an engine of any role serves
    # Callers choose ids, which may be equal. The key names it in the record of a crash.
    key: int = field(default_factory=new_key, compare=False, repr=False)  # 0 to 2**63 - 1
    # On `time.monotonic`, which the processes of one machine share. Latencies count from here,
    # and an operator's abort covers what was made before it.
    created_s: float = field(default_factory=time.monotonic, compare=False, repr=False)

    @property
    def namespace(self) -> Namespace:
        """Raises InvalidRequest for a bad salt."""
        tenant = None if self.tenant is None else self.tenant.name
        return Namespace(tenant=tenant, cache_salt=self.cache_salt)

    @property
    def open_choices(self) -> int:
        """The number of finish reasons that end its stream."""
        return self.n if self.resume is None else self.resume.open_choices

    def for_prefill(self) -> "Request":
        """What to ask of a prefill engine. Its one delta has no token, and reports the session."""
        sampling = Sampling(max_tokens=0)
        return replace(self, sampling=sampling, n=1, resume=None, hold_kv=True, kv_session=None)


@dataclass(frozen=True, slots=True)
class TokenScore:
    """One token under the model's own distribution, before penalties and temperature."""

    token: int
    logprob: float  # always finite
    rank: int  # 1 is the likeliest; ties go to the lowest id
    top: tuple[tuple[int, float], ...]  # the likeliest tokens and their logprobs, best first


@dataclass(frozen=True, slots=True)
class PromptReport:
    """What the engine learned from the prompt. It comes once, on the first delta after ACCEPTED."""

    cached_tokens: int
    scores: tuple[TokenScore, ...] | None = None  # of every prompt token but the first
    kv_session: KvSession | None = None  # if `hold_kv` asked for one, and it was not aborted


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


ACCEPTED = Delta(choice=0)
"""The first item of every answer, sent at once. No later delta equals it."""
