"""What goes to an encoder's engine, and what comes back. An encoder turns each input into a row."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal, Protocol

from msgspec import Struct

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.request import new_key
from saltern.contracts.tenancy import Namespace, Tenant


@dataclass(frozen=True, slots=True, kw_only=True)
class EncodeLimits:
    """What one step of an encoder holds. A call with more inputs takes several steps."""

    max_batch_size: int  # inputs
    max_num_tokens: int  # in all of them; never below max_seq_len
    max_seq_len: int  # in one of them, special tokens included

    def check(self, length: int, *, name: str, param: str, advice: str = "") -> None:
        """Refuse an input that no step could hold."""
        if length < 1:
            raise InvalidRequest(f"{name} must not be empty", param=param)
        if length > self.max_seq_len:
            raise self.refusal(f"{length} tokens", name=name, param=param, advice=advice)

    def refusal(self, size: str, *, name: str, param: str, advice: str = "") -> InvalidRequest:
        return InvalidRequest(
            f"{name} is too long: {size} do not fit the maximum context length of "
            f"{self.max_seq_len} tokens{advice}",
            param=param,
        )

    def fits(self, inputs: int, tokens: int) -> bool:
        return inputs <= self.max_batch_size and tokens <= self.max_num_tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class EncodeRequest:
    """All the inputs of one call, end to end. Fields that `Request` has too mean the same."""

    id: str
    tokens: bytes = field(repr=False)  # native int32
    lengths: tuple[int, ...] = field(repr=False)
    types: bytes = field(default=b"", repr=False)  # of pairs: a byte for each token
    dimensions: int | None = None  # cut each embedding to this length
    # The closing step: an embedding's L2 normalization, or the activation of a score.
    # None does as the model says, but normalizes what `dimensions` has cut.
    activation: bool | None = None
    tenant: Tenant | None = None
    priority: int = 0
    session_id: int | None = None
    fingerprint: str | None = None
    admitted: bool = False
    resume: int | None = None  # the inputs that a lost engine had answered
    suspect: bool = False  # compute it alone, until it has sent a row
    key: int = field(default_factory=new_key, compare=False, repr=False)
    created_s: float = field(default_factory=time.monotonic, compare=False, repr=False)

    @property
    def namespace(self) -> Namespace:
        return Namespace(tenant=None if self.tenant is None else self.tenant.name)

    @property
    def open_choices(self) -> int:
        """The number of finish reasons that end its stream."""
        return 1


class Encoded(Struct, frozen=True, array_like=True, tag=10):
    """The rows of a request's next inputs, in order."""

    count: int
    values: bytes  # native float32: [count, dimensions or EngineInfo.output_size]
    finish_reason: Literal["stop", "abort"] | None = None  # set on its last part


class EncoderClient(Protocol):
    def encode(self, request: EncodeRequest) -> AsyncGenerator[Encoded, None]:
        """Yield rows as they are computed, or raise InvalidRequest or Overloaded before any.

        Closing aborts the request.
        """


async def only_rows(answer: AsyncGenerator[object, None]) -> AsyncGenerator[Encoded, None]:
    """An engine's answer without its ACCEPTED, which only a stream has a use for."""
    async with aclosing(answer):
        async for item in answer:
            if isinstance(item, Encoded):
                yield item
