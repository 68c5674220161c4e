"""Lets another thread fill a sequence's blocks, for only as long as the sequence has them."""

import threading

from saltern.backends.runner import Runner


class Landing:
    def __init__(self, runner: Runner) -> None:
        self.closed = False
        self._runner = runner
        self._lock = threading.Lock()

    def write(self, block: int, data: bytearray) -> None:
        with self._lock:
            if not self.closed:
                self._runner.write_block(block, data)

    def close(self) -> None:
        """Once this returns, no block is written to. It waits for one copy at most."""
        self.closed = True
        with self._lock:
            pass
