"""All that a frontend knows of an engine."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal, Protocol

from saltern.contracts.encoding import EncodeLimits
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.handoff import Role
from saltern.contracts.media import MediaShape
from saltern.contracts.request import Delta, Request

ModelKind = Literal["generator", "transcriber", "embedder", "cross_encoder"]

KIND_NAMES: dict[ModelKind, str] = {
    "generator": "a text generation model",
    "transcriber": "a speech recognition model",
    "embedder": "an embedding model",
    "cross_encoder": "a cross-encoder model",
}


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
    kv_sessions: int = 0  # that a prefill engine holds; their blocks count as used


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineInfo:
    """The facts fixed when an engine starts."""

    fingerprint: str  # equal fingerprints give equal bits, if the backend is exact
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
    kind: ModelKind = "generator"
    output_size: int | None = None  # of an encoder: its embedding's length, or its labels
    media: MediaShape | None = None  # None for a model that takes only text
    max_adapters: int = 0  # that can be loaded at once
    adapter_bytes: int = 0  # the memory that they may take together
    role: Role = "aggregated"
    kv_transfer_endpoint: str | None = None  # of a prefill engine, as bound
    kv_transfer_advertise: str | None = None  # as its sessions name it; both are tcp://HOST:PORT
    device: str = "cpu"
    exact: bool = False  # the backend's tested promise, on this device

    @property
    def encode_limits(self) -> EncodeLimits | None:
        if self.kind in ("generator", "transcriber"):
            return None
        return EncodeLimits(
            max_batch_size=self.max_num_seqs,
            max_num_tokens=self.max_num_batched_tokens,
            max_seq_len=self.max_model_len,
        )

    def require(self, *kinds: ModelKind) -> None:
        """Refuse a route or a call that only these kinds of model can serve."""
        if self.kind not in kinds:
            raise wrong_kind(self.kind, *kinds)


def wrong_kind(loaded: ModelKind, *needed: ModelKind) -> InvalidRequest:
    names = " or ".join(KIND_NAMES[kind] for kind in needed)
    message = f"this request needs {names}, but the loaded model is {KIND_NAMES[loaded]}"
    return InvalidRequest(message, param="model")


class EngineClient(Protocol):
    def generate(self, request: Request) -> AsyncGenerator[Delta, None]:
        """Yield ACCEPTED, then only new tokens, tagged by choice. Closing aborts the request.

        InvalidRequest and Overloaded are raised in place of ACCEPTED, and never later.
        """

    async def health(self) -> Health: ...

    async def load(self) -> Load: ...
