"""All that a frontend knows of an engine."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from saltern.contracts.request import Delta, Request


@dataclass(frozen=True, slots=True)
class Health:
    ok: bool
    detail: str = ""  # why not


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    running_requests: int
    queued_requests: int
    used_kv_blocks: int  # held by live requests
    cached_kv_blocks: int  # held by none, and kept for their prefix
    total_kv_blocks: int
    kv_block_size: int


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineInfo:
    """The facts fixed when an engine starts."""

    fingerprint: str  # equal fingerprints give equal bits
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    backend: str
    cpu_tier: str
    threads: int
    weight_bytes: int
    kv_cache_bytes: int
    pid: int
    kv_events_endpoint: str | None = None  # as bound, like the next
    kv_events_replay_endpoint: str | None = None


class EngineClient(Protocol):
    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        """Yield ACCEPTED, then only new tokens, tagged by choice. Closing aborts the request.

        InvalidRequest and Overloaded are raised in place of ACCEPTED, and never later.
        """

    async def health(self) -> Health: ...

    async def load(self) -> Load: ...
