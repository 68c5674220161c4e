"""What an operator may ask of an engine of any kind. What they leave behind is in `Standing`."""

from typing import Any, ClassVar, Literal

from saltern.contracts.operating.control import Command

Part = Literal["weights", "kv_cache"]
PARTS: tuple[Part, ...] = ("weights", "kv_cache")

DRAIN_TIMEOUT_S = 30.0


class AbortRequests(Command[None], frozen=True):
    """End the requests made until `until_s`, whether they have reached the engine or come later."""

    answer: ClassVar[Any] = None

    until_s: float  # on `time.monotonic`
    session: int | None = None  # a `session_key`; None is every request


class Sleep(Command[None], frozen=True):
    """Abort every request, and give back the memory of every part."""

    answer: ClassVar[Any] = None

    level: Literal[1, 2] = 1  # 2 takes the weights out of the system's file cache too


class Wake(Command[None], frozen=True):
    answer: ClassVar[Any] = None

    parts: tuple[Part, ...] = PARTS


class GetUploadLimit(Command[int], frozen=True):
    """The bytes that a safetensors file of this model's weights can take."""

    answer: ClassVar[Any] = int


class UpdateWeights(Command[str], frozen=True):
    """It answers with the new fingerprint, once those weights serve. The engine keeps a copy."""

    answer: ClassVar[Any] = str

    path: str  # absolute: a model folder, or an upload with some or all of the tensors
    # Set for an upload. Its path names its sender's descriptor, whose number can be used again.
    inode: int | None = None
    drain_timeout_s: float = DRAIN_TIMEOUT_S  # then what still runs on the old weights is aborted


ManagementCommand = AbortRequests | Sleep | Wake | GetUploadLimit | UpdateWeights
