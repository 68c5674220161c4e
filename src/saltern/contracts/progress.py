"""How slow start-up work reports itself, without knowing what draws the bar."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[int], None]
"""Called with the bytes done since the last call."""

Progress = Callable[[str, int], AbstractContextManager[Advance]]
"""Opens a bar, given its label and its total in bytes."""


@contextmanager
def no_progress(label: str, total_bytes: int) -> Iterator[Advance]:
    yield lambda done_bytes: None
