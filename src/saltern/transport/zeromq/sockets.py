"""The two ZeroMQ sockets that KV events leave by. Importing this needs the `events` extra."""

import ipaddress
import os
import socket

import zmq

from saltern.contracts.errors import InvalidOption
from saltern.contracts.option_kinds import Endpoint
from saltern.transport.zeromq.batches import REPLAY_BATCHES

_UNSENT_BATCHES = 1024  # to one subscriber, which then misses some
_REQUEST_BYTES = 4096


class EventSockets:
    """Bound on construction. Without a `replay_endpoint` it takes the next port, or any."""

    def __init__(self, endpoint: str, replay_endpoint: str | None) -> None:
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        self._context.setsockopt(zmq.MAXMSGSIZE, _REQUEST_BYTES)
        self.live = self._context.socket(zmq.XPUB)  # a PUB that also tells of subscribers
        self.live.setsockopt(zmq.SNDHWM, _UNSENT_BATCHES)
        self.replay = self._context.socket(zmq.ROUTER)
        # A whole answer must fit, and ZeroMQ may count half of a queue that is long since sent.
        self.replay.setsockopt(zmq.SNDHWM, 3 * REPLAY_BATCHES)
        try:
            self.endpoint = _bind(self.live, endpoint, "--kv-events-endpoint")
            self.replay_endpoint = self._bind_replay(replay_endpoint)
        except BaseException:
            self.close()
            raise

    @property
    def exposed(self) -> list[str]:
        """The endpoints that other machines may reach."""
        both = (self.endpoint, self.replay_endpoint)
        return [e for e in both if not ipaddress.ip_address(Endpoint.split(e)[0]).is_loopback]

    def close(self) -> None:
        self._context.destroy()

    def _bind_replay(self, endpoint: str | None) -> str:
        flag = "--kv-events-replay-endpoint"
        if endpoint is not None:
            return _bind(self.replay, endpoint, flag)
        host, _, port = self.endpoint.rpartition(":")
        try:
            return _bind(self.replay, f"{host}:{(int(port) + 1) % 2**16}", flag)
        except InvalidOption:
            return _bind(self.replay, f"{host}:0", flag)


def _bind(listener: "zmq.Socket[bytes]", endpoint: str, flag: str) -> str:
    """Return the endpoint with the address and the port that it got."""
    host, port = Endpoint.split(endpoint)
    try:  # ZeroMQ binds to no host name, not even localhost
        found = socket.getaddrinfo("0.0.0.0" if host == "*" else host, port)
    except (OSError, UnicodeError) as error:
        raise InvalidOption(f"{flag} {endpoint} cannot be resolved: {error}") from None
    family, _, _, _, (address, *_) = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    listener.setsockopt(zmq.IPV6, family == socket.AF_INET6)
    prefix = f"tcp://[{address}]" if family == socket.AF_INET6 else f"tcp://{address}"
    try:
        listener.bind(f"{prefix}:{port or '*'}")
    except zmq.ZMQError as error:
        reason = os.strerror(error.errno or 0)
        raise InvalidOption(f"cannot bind {endpoint}: {reason}. Choose another {flag}.") from None
    return f"{prefix}:{listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(':')[2]}"
