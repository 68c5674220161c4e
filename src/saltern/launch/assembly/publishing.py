"""Starts the ZeroMQ stream of KV events, if it is asked for. Only then is pyzmq imported."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from saltern.contracts.client import EngineInfo
from saltern.contracts.errors import InvalidOption
from saltern.contracts.host import EngineHost
from saltern.contracts.options import EngineOptions

logger = logging.getLogger(__name__)


class Publishing:
    """Claims the ports before the model loads. After a restart they are those of `first`."""

    def __init__(self, options: EngineOptions, first: EngineInfo | None = None) -> None:
        self._sockets = None
        wanted = first or options
        if wanted.kv_events_endpoint is None:
            return
        try:
            from saltern.transport.zeromq.sockets import EventSockets
        except ImportError:
            raise InvalidOption(
                "--kv-events-endpoint needs pyzmq. "
                'In a clone of saltern, run: pip install ".[events]"'
            ) from None
        self._sockets = EventSockets(wanted.kv_events_endpoint, wanted.kv_events_replay_endpoint)
        if first is None and (exposed := self._sockets.exposed):
            logger.warning(
                "KV events disclose every tenant's salts and prompts, and need no key. "
                "Let only trusted hosts reach %s.",
                " and ".join(exposed),
            )

    def noted_in(self, info: EngineInfo) -> EngineInfo:
        if self._sockets is None:
            return info
        return replace(
            info,
            kv_events_endpoint=self._sockets.endpoint,
            kv_events_replay_endpoint=self._sockets.replay_endpoint,
        )

    def start(self, engine: EngineHost, count_file: Path | None = None) -> Callable[[], None]:
        """Return a call that blocks until the engine has stopped and the ports are free."""
        if self._sockets is None:
            return lambda: None
        from saltern.transport.zeromq.publisher import EventPublisher

        return EventPublisher(engine, self._sockets, count_file).wait

    def cancel(self) -> None:
        """Free the ports, in place of `start`."""
        if self._sockets is not None:
            self._sockets.close()
