"""How an operator's commands reach an engine. Requests go through `EngineClient` instead."""

from typing import Any, ClassVar, Generic, Protocol, TypeVar

from msgspec import Struct

Answer = TypeVar("Answer")


class Command(Struct, Generic[Answer], frozen=True, tag=True):
    """It must be safe to repeat, since it is sent again if the engine is lost meanwhile."""

    answer: ClassVar[Any]  # the type of its answer, for decoding


class EngineControl(Protocol):
    async def call(self, command: Command[Answer]) -> Answer:
        """Have the engine carry out a command between two steps. Cancelling does not undo it."""
