"""A LoRA adapter as a backend takes it: checked against its model, and held in memory."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

MAX_RANK = 512
RANK_UNIT = 16  # the native backend pads a product's `down` to a multiple of this


class Target(NamedTuple):
    """A part of a model's `Matrix`, and the first row of `up` that is added to it."""

    part: str
    first_row: int


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Update:
    """Adds `up @ diag(scales) @ down` to the weights of one module."""

    down: npt.NDArray[np.float16]  # [rank, inputs]
    up: npt.NDArray[np.float16]  # [outputs, rank]
    scales: npt.NDArray[np.float32]  # [rank]
    targets: tuple[Target, ...]  # a fused module has several


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Lora:
    """It needs its files no more, and fits every runner of its model, whatever the weights."""

    digest: str  # SHA-256, in hex, of the modules' names, values and scales
    updates: tuple[Update, ...]  # of products
    embedding: Update | None = None  # its inputs are the tokens; a tied head is not changed

    @property
    def size_bytes(self) -> int:
        """What a runner takes to hold it, counting each module's `down` in whole units of rank."""
        updates = filter(None, (*self.updates, self.embedding))
        spare = (-len(each.down) % RANK_UNIT * each.down[0].nbytes for each in self.updates)
        return sum(update.down.nbytes + update.up.nbytes for update in updates) + sum(spare)
