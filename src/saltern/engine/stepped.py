"""What `EngineThread` needs of an engine, which is a generator's or an encoder's."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from saltern.contracts.cache_commands import CacheCommand
from saltern.contracts.host import Item, Work
from saltern.contracts.tenancy import Namespace
from saltern.engine.steward import Managed


class Open(Protocol):
    """An engine's state for one request. It is known by identity."""

    @property
    def request(self) -> Work: ...

    @property
    def namespace(self) -> Namespace: ...

    @property
    def finished(self) -> bool: ...


Events = Sequence[tuple[Open, Item]]


class Stepped(Managed, Protocol):
    """It is given back only what its own `prepare` has made."""

    @property
    def places(self) -> int: ...

    @property
    def latest_queue_time_s(self) -> float: ...

    def prepare(self, request: Any, /) -> Open: ...

    def add(self, state: Any, /) -> None: ...

    def abort(self, state: Any, /) -> None: ...

    def end(self, state: Any, /) -> Events: ...

    def step(self) -> Events: ...

    def obey(self, command: CacheCommand, answer: Future[Any]) -> None: ...

    def post_usage(self) -> None: ...

    def close(self) -> None: ...
