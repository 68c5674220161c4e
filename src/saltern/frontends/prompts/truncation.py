"""Cuts a long prompt, for a caller who would rather have that than a refusal."""

from dataclasses import dataclass
from typing import Literal

Side = Literal["left", "right"]


@dataclass(frozen=True, slots=True)
class Truncation:
    tokens: int  # how many to keep: at least 1
    side: Side  # the side that is cut off

    def cut(self, prompt: list[int]) -> list[int]:
        return prompt[-self.tokens :] if self.side == "left" else prompt[: self.tokens]
