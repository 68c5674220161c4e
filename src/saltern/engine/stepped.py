"""What `EngineThread` and `Management` need of an engine: a generator's or an encoder's."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from saltern.contracts.host import Item, Work
from saltern.contracts.operating.cache_commands import CacheCommand
from saltern.contracts.state.board import Board
from saltern.contracts.tenancy import Namespace
from saltern.engine.operating.editions import Loaded


class Open(Protocol):
    """An engine's state for one request. It is known by identity."""

    @property
    def request(self) -> Work: ...

    @property
    def namespace(self) -> Namespace: ...

    @property
    def finished(self) -> bool: ...


Events = Sequence[tuple[Open, Item]]


class Managed(Protocol):
    """An engine. Only its own thread calls it, but any may use the properties and `flush_disk`."""

    @property
    def board(self) -> Board: ...

    @property
    def idle(self) -> bool: ...

    @property
    def runner(self) -> Loaded: ...

    def rest(self, seconds: float = 0.0) -> None: ...

    def flush_disk(self, timeout_s: float) -> bool: ...

    def vacate(self) -> None:
        """Keep nothing in the runner's memory. It is idle."""

    def clear_cache(self) -> None: ...

    def adopt(self, runner: Any) -> None:
        """Use another runner of the same kind, and nothing that the last computed. It is idle."""


class Stepped(Managed, Protocol):
    """It is given back only what its own `prepare` has made."""

    @property
    def places(self) -> int: ...

    @property
    def latest_queue_time_s(self) -> float: ...

    @property
    def max_tile_bytes(self) -> int: ...

    def prepare(self, request: Any, /) -> Open: ...

    def add(self, state: Any, /) -> None: ...

    def abort(self, state: Any, /) -> None: ...

    def end(self, state: Any, /) -> Events: ...

    def step(self) -> Events: ...

    def obey(self, command: CacheCommand, answer: Future[Any]) -> None: ...

    def post_usage(self) -> None: ...

    def close(self) -> None: ...
