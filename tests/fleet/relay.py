"""A stretch of network on loopback, on which a test can strike at an exact byte."""

import socket
import threading
from contextlib import suppress


class Relay:
    """Passes connections on to `target`, a port that may be set later."""

    def __init__(self, target=None):
        self.target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._lock, self._trap = threading.Lock(), None
        self.sprung = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def strike_after(self, size_bytes, strike):
        """Once so many more bytes have come from the target, call `strike` and drop the rest."""
        self.sprung.clear()
        self._trap = size_bytes, strike

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=(near,), daemon=True).start()

    def _carry(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            outward = threading.Thread(target=self._pump, args=(near, far, False), daemon=True)
            outward.start()
            self._pump(far, near, True)
            outward.join()

    def _pump(self, source, sink, trapped):
        with suppress(OSError):
            while data := source.recv(2**16):
                passed, strike = self._count(data) if trapped else (data, None)
                sink.sendall(passed)
                if strike is not None:
                    strike()
                    self.sprung.set()
                    break
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _count(self, data):
        with self._lock:
            if self._trap is None:
                return data, None
            left, strike = self._trap
            self._trap = (left - len(data), strike) if left > len(data) else None
            return data[:left], strike if self._trap is None else None
