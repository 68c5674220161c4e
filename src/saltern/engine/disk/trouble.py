"""Reports what goes wrong with the disk, without flooding the log."""

import logging
import math
import threading
import time
from pathlib import Path

logger = logging.getLogger(__name__)

_QUIET_S = 60


class Trouble:
    """Each kind is logged once, and again only after a minute without it. Any thread may call."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_s: dict[str, float] = {}
        self._lock = threading.Lock()

    def lost(self, what: str) -> None:
        self._report("The KV disk cache in %s %s. That costs only cache misses.", what)

    def cannot_write(self, error: OSError) -> None:
        message = "Cannot write to the KV disk cache in %s: %s. New blocks stay in memory."
        self._report(message, error.strerror or str(error))

    def _report(self, message: str, detail: str) -> None:
        with self._lock:
            last_s, self._last_s[message] = self._last_s.get(message, -math.inf), time.monotonic()
        if time.monotonic() - last_s > _QUIET_S:
            logger.warning(message, self._path, detail)
