"""Why a child died, and whether another is worth starting."""

import re
import signal
from dataclasses import dataclass
from pathlib import Path

FAILURES_IN_A_ROW = 5
KILLS_IN_A_ROW = 32
_PAUSE_S = 0.1  # for each failure so far
_OUTSIDE_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGQUIT, signal.SIGTERM)


@dataclass(slots=True)
class Streak:
    """The starts in a row that came to nothing."""

    first_reason: str = ""
    failures: int = 0
    kills: int = 0

    def add(self, reason: str, *, killed: bool) -> None:
        if not self.failures:
            self.first_reason = reason
        self.kills += killed
        self.failures += not killed

    @property
    def hopeless(self) -> bool:
        return self.failures >= FAILURES_IN_A_ROW or self.kills >= KILLS_IN_A_ROW

    @property
    def pause_s(self) -> float:
        return _PAUSE_S * self.failures


def came_from_outside(status: int) -> bool:
    """Whether somebody sent the signal, and the process did nothing to earn it."""
    return -status in _OUTSIDE_SIGNALS


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for memory, a container's limit included."""
    try:
        found = re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0
