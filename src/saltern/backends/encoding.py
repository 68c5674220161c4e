"""What an engine asks of a backend for an encoder: whole inputs in, one row of floats for each."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import numpy.typing as npt

from saltern.backends.runner import Footprint
from saltern.contracts.progress import Progress


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderCapacity:
    """The most that one step is ever asked to hold."""

    max_inputs: int
    max_rows: int  # tokens; an input is never split between steps


@dataclass(frozen=True, slots=True)
class Input:
    tokens: array[int]  # typecode "i"; at least one, special tokens included
    types: array[int] | None = None  # typecode "i", one per token; None is all zeros


class EncoderRunner(Protocol):
    """A loaded encoder. One thread at a time may call it."""

    @property
    def fingerprint(self) -> str: ...

    def encode(self, inputs: Sequence[Input]) -> npt.NDArray[np.float32]:
        """Run one step and return a new array, [inputs, width].

        A row does not depend on the other inputs. It is the model's output before any closing
        normalization or score activation, which a request may change.
        """

    def release(self, *, thorough: bool) -> None:
        """As `Runner.release`."""

    def restore(self) -> None: ...

    def close(self) -> None: ...


class EncoderBackend(Protocol):
    @property
    def footprint(self) -> Footprint:
        """Its `kv_bytes_per_token` is 0."""

    def scratch_bytes(self, capacity: EncoderCapacity) -> int:
        """The most memory that a step needs besides the weights."""

    def load(
        self, capacity: EncoderCapacity, progress: Progress, folder: Path | None = None
    ) -> EncoderRunner: ...
