"""A value as a user gave it, with where it came from."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Origin = Literal["flag", "variable", "file", "keyword"]


@dataclass(frozen=True, slots=True, repr=False)  # the value may be a key
class Given:
    written: str  # its name: --max_seq_len, SALTERN_PORT, block-size
    value: object
    origin: Origin
    file: Path | None = None
    line: int = 0
    shared: bool = False  # it stands at the top of a file, so it may be meant for another command
    negated: bool = False  # it is written with no- before its name, and `value` allows for that

    @property
    def name(self) -> str:
        variable = self.written.removeprefix("SALTERN_").lower()
        name = variable if self.origin == "variable" else name_of(self.written)
        return name.removeprefix("no_") if self.negated else name

    @property
    def label(self) -> str:
        """What an error begins with."""
        return f"{self.file}, line {self.line}: {self.written}" if self.file else self.written

    @property
    def source(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else self.written

    def spell(self, name: str) -> str:
        """Another name, as it would be written in the same place."""
        if self.origin == "variable":
            return f"SALTERN_{name.upper()}"
        if self.origin == "flag":
            return "--" + name.replace("_", "-")
        return name.replace("_", "-") if "-" in self.written else name


def name_of(written: str) -> str:
    """A flag with one dash keeps it: -tp is not --tp."""
    if written.startswith("-") and not written.startswith("--"):
        return written
    return written.removeprefix("--").replace("-", "_")


def closest(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The choice that `word` misspells, or else the shortest that it abbreviates."""
    word, choices = word.lower()[:64], list(choices)
    if alike := difflib.get_close_matches(word, choices, 1, cutoff):
        return alike[0]
    longer = [each for each in choices if len(word) > 2 and f"_{word}" in f"_{each}"]
    return min(longer, key=len, default=None)
