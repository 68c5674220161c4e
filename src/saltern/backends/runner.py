"""What an engine asks of a backend: a footprint before loading, then one step at a time."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from saltern.backends.lora import Lora
from saltern.contracts.media import MediaShape
from saltern.contracts.progress import Progress
from saltern.contracts.request import Sampling, TokenScore

BLOCK_MULTIPLE = 16
"""A KV block holds a multiple of this many tokens."""

NO_BLOCK = -1

NO_TOKEN = -1
"""Drawn from a row whose logits are not finite, or whose tokens are all banned."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """The most that one runner is ever asked to hold."""

    max_model_len: int
    max_slices: int  # per step
    max_rows: int  # tokens per step
    max_wanted: int  # rows of logits per step
    block_size: int
    blocks: int
    # Layers with a sliding window have blocks of their own, which are freed as it moves on.
    # They are numbered from `blocks` on, so `copy_block` and its like take either kind.
    window_blocks: int = 0
    window: int | None = None  # as in the footprint


class Embedded(NamedTuple):
    """Rows of a media encoder, which stand for the tokens from `position` on."""

    position: int
    rows: npt.NDArray[np.float32]


@dataclass(slots=True)
class Slice:
    """Compute `tokens[start:stop]` of one sequence, whose earlier tokens are in `blocks`.

    In each layer all slices write their keys and values before any reads. So a slice may read a
    block that another slice of the same step fills.
    """

    tokens: array[int]  # typecode "i"
    blocks: array[int]  # typecode "i"; covers `stop` tokens
    start: int
    stop: int
    wanted: int  # the last this many rows get logits
    # As `blocks`, for a model with windows. An entry that no row of the slice sees may be NO_BLOCK.
    window_blocks: array[int] | None = None
    embedded: Sequence[Embedded] = ()  # in order, and within `start:stop`
    adapter: int = 0  # a slot that `Runner.load_adapter` has filled; 0 is none


@dataclass(frozen=True, slots=True)
class Bias:
    """Values added to some logits. Minus infinity bans a token."""

    tokens: array[int]  # typecode "i"
    values: array[float]  # typecode "f"


@dataclass(slots=True)
class Draw:
    """Pick the token that follows `tokens[:length]`, from a row of the last step's logits.

    The noise depends only on the seed, the choice, `length - prompt_length` and the token id.
    """

    row: int  # wanted rows are numbered in slice order; several draws may share one
    sampling: Sampling  # its seed, temperature, filters and penalties; not its logit_bias
    choice: int
    tokens: array[int]  # typecode "i": the prompt, then the output
    prompt_length: int
    length: int
    bias: Bias | None = None
    # Typecode "I". Only tokens whose bit is set can be drawn: bit `t % 32` of word `t // 32`.
    mask: array[int] | None = None


@dataclass(slots=True)
class Score:
    """Score `token`, and the `top` likeliest tokens, on a row of the last step's logits."""

    row: int
    token: int
    top: int


class MediaEncoder(Protocol):
    """Turns one tile at a time into rows, in stages, so that steps can run in between.

    The rows depend on the tile alone. It is called on its runner's thread.
    """

    @property
    def shape(self) -> MediaShape: ...

    @property
    def stages(self) -> int:
        """How many calls of `advance` a tile takes. They cost about the same."""

    def begin(self, tile: bytes) -> None:
        """Start on a tile, and forget any that was under way."""

    def advance(self) -> npt.NDArray[np.float32] | None:
        """Run one stage. The last returns a new array, with `shape.tile_tokens` rows."""


class Runner(Protocol):
    """A loaded model and its KV cache. One thread at a time may call it, except as noted."""

    @property
    def fingerprint(self) -> str: ...

    @property
    def media_encoder(self) -> MediaEncoder | None: ...

    def forward(self, slices: Sequence[Slice]) -> None: ...

    def sample(self, draws: Sequence[Draw]) -> list[int]: ...

    def score(self, scores: Sequence[Score]) -> list[TokenScore | None]:
        """An entry is None where the row's logits are not finite."""

    def logits(self, row: int) -> npt.NDArray[np.float32]:
        """A copy of one row of the last step's logits."""

    def copy_block(self, source: int, target: int) -> None: ...

    def read_block(self, block: int, into: bytearray) -> None:
        """Copy out a block's bytes. Any thread may, even during a step or after `close`."""

    def write_block(self, block: int, data: bytearray) -> None:
        """Put back what `read_block` gave. Any thread may, if no step uses that block."""

    def load_adapter(self, slot: int, lora: Lora) -> None:
        """Fill a slot, which is any positive number. It stays filled through a `release`.

        Any thread may, even during a step. A backend without adapters raises InvalidOption.
        """

    def unload_adapter(self, slot: int) -> None:
        """Any thread may. A step under way finishes, and a later one must not name the slot."""

    def release(self, *, thorough: bool) -> None:
        """Give back the memory, and lose every block. `thorough` empties the system's cache too."""

    def restore(self) -> None:
        """Bring the weights back now, rather than during the next step."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class Footprint:
    """What a model needs on a backend. It is known before any weight is read."""

    backend: str
    cpu_tier: str
    threads: int
    weight_bytes: int
    kv_bytes_per_token: int  # in the layers that see every earlier token; there may be none
    window_bytes_per_token: int = 0  # in the layers with a sliding window
    window: int | None = None  # the widest of those windows
    device: str = "cpu"
    exact: bool = True  # whether tests have shown that a row's bits do not depend on its batch
    media: MediaShape | None = None


class Backend(Protocol):
    @property
    def footprint(self) -> Footprint: ...

    def scratch_bytes(self, capacity: Capacity) -> int:
        """The most memory that a step needs besides the weights and the KV cache."""

    def load(self, capacity: Capacity, progress: Progress, folder: Path | None = None) -> Runner:
        """A KV block takes memory only once it has been written.

        Whatever is made from the weights is kept in `folder`, or else in the shared cache.
        """
