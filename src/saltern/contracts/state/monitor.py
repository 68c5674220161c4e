"""What an operator can learn of an engine and its processes, even while it is down."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from saltern.contracts.client import Load
from saltern.contracts.state.holds import Holds
from saltern.contracts.state.standing import Standing

Phase = Literal["loading", "ready", "stuck", "restarting", "fatal"]
DeathCause = Literal["crash", "hang", "killed"]
"""`killed` is from outside, and so says nothing about the requests in the step."""

SECONDS_BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 1.5, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0, 1280.0, 2560.0),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Death:
    number: int  # the first is 1
    cause: DeathCause
    detail: str  # such as "SIGSEGV"
    keys: tuple[int, ...]  # of the requests in its step; none between steps


@dataclass(frozen=True, slots=True, kw_only=True)
class Processes:
    phase: Phase = "loading"
    detail: str = ""  # why it is not ready
    draining: bool = False  # an engine can still die and be restarted meanwhile
    engine_pid: int | None = None
    frontend_pids: tuple[int, ...] = ()
    engine_restarts: int = 0
    deaths: tuple[Death, ...] = ()  # the latest few, oldest first


@dataclass(frozen=True, slots=True)
class Histogram:
    bounds: tuple[float, ...]  # inclusive upper ends
    counts: tuple[int, ...]  # not cumulative; one for each bound, and one for all above
    total: float  # the sum of the values


@dataclass(frozen=True, slots=True, kw_only=True)
class TenantStatistics:
    open_requests: int  # those that are not running wait
    running_requests: int
    cached_blocks: int

    # Totals, as in `Statistics`.
    finished_requests: int
    refused_requests: int
    prompt_tokens: int
    cached_prompt_tokens: int
    output_tokens: int
    first_token_time_s: Histogram


@dataclass(frozen=True, slots=True, kw_only=True)
class Statistics:
    """Totals since the server started. None falls at a restart or counts recomputed work again."""

    load: Load  # not a total
    tenants: Mapping[str, TenantStatistics]  # of those that have sent a request

    prompt_tokens: int  # once a request, at its first token
    cached_prompt_tokens: int  # those of them that came from the cache
    output_tokens: int
    stopped_choices: int  # finish reason "stop"
    length_choices: int  # finish reason "length"
    aborted_requests: int  # the caller left, or an operator ended it
    failed_requests: int  # no token could be chosen, or it kept ending the engine
    refused_requests: int  # Overloaded
    resumed_requests: int  # once for each restart that a request lives through
    preemptions: int  # times that a sequence lost its blocks
    drafts: int  # times that a sequence had drafted tokens in a step
    drafted_tokens: int
    accepted_tokens: int
    kv_events: int  # and so the next one's id
    pulled_blocks: int = 0  # that came from a prefill engine
    failed_pulls: int = 0
    dropped_sessions: int = 0  # that expired, or gave way to a prompt

    queue_time_s: Histogram  # from a request's creation to its first step
    first_token_time_s: Histogram  # from a request's creation
    inter_token_time_s: Histogram  # one value for each token after a choice's first delta
    request_time_s: Histogram  # of requests that finished
    prompt_length: Histogram  # tokens, per request
    output_length: Histogram  # tokens, per finished choice
    step_tokens: Histogram  # tokens computed, per finished step


class EngineMonitor(Protocol):
    """Nothing here waits for the engine."""

    @property
    def standing(self) -> Standing: ...

    @property
    def holds(self) -> Holds: ...

    def statistics(self) -> Statistics: ...

    def processes(self) -> Processes: ...
