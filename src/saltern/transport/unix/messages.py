"""What the frames hold: one msgpack message each, checked against its type as it is decoded."""

import re
from dataclasses import fields, replace
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.msgpack import Decoder, encode

from saltern.contracts.adapters import AdapterCommand
from saltern.contracts.client import EngineInfo
from saltern.contracts.encoding import Encoded, EncodeRequest
from saltern.contracts.errors import (
    AdapterClash,
    AdaptersOff,
    EngineError,
    InvalidRequest,
    Overloaded,
    RoleMismatch,
    SalternError,
    SessionNotFound,
    SessionRefused,
    TransferFailed,
    UnknownAdapter,
)
from saltern.contracts.host import Work
from saltern.contracts.operating.cache_commands import CacheCommand
from saltern.contracts.operating.control import Answer, Command
from saltern.contracts.operating.management import ManagementCommand
from saltern.contracts.request import Delta, Grammar, Request
from saltern.transport.unix.frames import ProtocolError, pack_frame

_T = TypeVar("_T")
_UNENCODABLE = (OverflowError, TypeError, UnicodeEncodeError)
_REFUSALS: dict[str, type[InvalidRequest]] = {
    each.__name__: each
    for each in (
        *(RoleMismatch, SessionRefused, SessionNotFound),
        *(AdapterClash, AdaptersOff, UnknownAdapter),
    )
}


class Submit(Struct, array_like=True, tag=1):
    """Its parts are decoded separately, so that a bad value fails this request alone."""

    stream: int  # higher than any before it on this connection
    request: Raw  # a Request without its lists
    lists: bytes | None  # None means those of the previous request
    encoding: bool = False  # it is an EncodeRequest, which has no lists


class Abort(Struct, array_like=True, tag=2):
    stream: int


class GivenUp(Struct, array_like=True, tag=6):
    """A request will not be resumed. Only the engine may write to the statistics."""


class Call(Struct, array_like=True, tag=7):
    number: int
    command: Raw


FromClient = Submit | Abort | GivenUp | Call


class Hello(Struct, array_like=True, tag=3):
    """The engine's first message."""

    info: EngineInfo


class Failure(Struct, array_like=True, tag=9):
    kind: Literal["invalid", "overloaded", "failed", "transfer"]
    message: str
    param: str | None = None
    retry_after_s: int = 0
    refusal: str = ""  # the name of an invalid request's class

    @classmethod
    def of(cls, error: SalternError) -> "Failure":
        if isinstance(error, InvalidRequest):
            return cls("invalid", str(error), param=error.param, refusal=type(error).__name__)
        if isinstance(error, Overloaded):
            return cls("overloaded", str(error), retry_after_s=error.retry_after_s)
        return cls("transfer" if isinstance(error, TransferFailed) else "failed", str(error))

    def error(self) -> SalternError:
        if self.kind == "invalid":
            return _REFUSALS.get(self.refusal, InvalidRequest)(self.message, param=self.param)
        if self.kind == "overloaded":
            return Overloaded(self.message, retry_after_s=self.retry_after_s)
        return (TransferFailed if self.kind == "transfer" else EngineError)(self.message)


Item = tuple[int, Delta | Encoded | Failure | None]
"""A stream's number and its news. None means accepted, and a quick delta can overtake it."""


class Update(Struct, array_like=True, tag=4):
    items: list[Item]


class Goodbye(Struct, array_like=True, tag=5):
    """The engine could not understand this client, so trying again is of no use."""

    reason: str


class Reply(Struct, array_like=True, tag=8):
    number: int  # of the call
    failure: Failure | None
    answer: Raw


FromEngine = Hello | Update | Goodbye | Reply


class _Lists(Struct, frozen=True):
    """The settings that can be long. Thousands of prompts may share them, so they travel once."""

    logit_bias: tuple[tuple[int, float], ...] = ()
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    allowed_token_ids: tuple[int, ...] = ()
    grammar: Grammar | None = None

    @classmethod
    def of(cls, request: Request) -> "_Lists":
        return cls(*(getattr(request.sampling, name) for name in cls.__struct_fields__))

    def put_in(self, request: Request) -> Request:
        if self == self.of(request):  # as most often, both have none
            return request
        return replace(request, sampling=replace(request.sampling, **msgspec.structs.asdict(self)))


_FROM_CLIENT: Decoder[FromClient] = Decoder(FromClient)
_FROM_ENGINE: Decoder[FromEngine] = Decoder(FromEngine)
_COMMAND: Decoder[Command[Any]] = Decoder(CacheCommand | ManagementCommand | AdapterCommand)
_REQUEST, _LISTS, _ENCODING = Decoder(Request), Decoder(_Lists), Decoder(EncodeRequest)


def pack(message: Struct) -> bytes:
    return pack_frame(encode(message))


def pack_update(items: list[Item]) -> bytes:
    """One frame, unless the items need more."""
    try:
        return pack(Update(items))
    except ProtocolError as error:
        if half := len(items) // 2:
            return pack_update(items[:half]) + pack_update(items[half:])
        failure = Failure("failed", f"The answer is too large to send. {error}")
        return pack(Update([(items[0][0], failure)]))


def pack_call(number: int, command: Command[Any]) -> bytes:
    try:
        return pack(Call(number, Raw(encode(command))))
    except (ProtocolError, *_UNENCODABLE) as error:
        raise InvalidRequest(f"The command cannot be sent: {error}") from None


def unpack_call(message: Call) -> Command[Any]:
    try:
        return _COMMAND.decode(message.command)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"The command is malformed: {error}.") from None


def pack_reply(number: int, outcome: object) -> bytes:
    """`outcome` is a command's answer, or its error."""
    if isinstance(outcome, SalternError):
        return pack(Reply(number, Failure.of(outcome), Raw(encode(None))))
    try:
        return pack(Reply(number, None, Raw(encode(outcome))))
    except ProtocolError as error:
        return pack_reply(number, EngineError(f"The answer is too large to send. {error}"))


def unpack_reply(message: Reply, command: Command[Answer]) -> Answer:
    if message.failure is not None:
        raise message.failure.error()
    answer: Answer = _decode(Decoder(command.answer), bytes(message.answer))
    return answer


def decode_from_client(payload: bytes | bytearray) -> FromClient:
    return _decode(_FROM_CLIENT, payload)


def decode_from_engine(payload: bytes | bytearray) -> FromEngine:
    return _decode(_FROM_ENGINE, payload)


class RequestWriter:
    """The client's end of one connection."""

    def __init__(self) -> None:
        self._lists = _Lists()

    def pack(self, stream: int, request: Work) -> bytes:
        if isinstance(request, EncodeRequest):  # its limits keep it far below the size of a frame
            return pack(Submit(stream, Raw(encode(request)), None, encoding=True))
        lists = _Lists.of(request)
        try:
            changed = None if lists == self._lists else encode(lists)
            frame = pack(Submit(stream, Raw(encode(_Lists().put_in(request))), changed))
        except ProtocolError as error:
            raise InvalidRequest(f"The request is too large to send. {error}") from None
        except _UNENCODABLE:
            param = _unencodable_field(request)
            message = f"{param} holds a value of the wrong type, or far out of range."
            raise InvalidRequest(message, param=param) from None
        self._lists = lists
        return frame


class RequestReader:
    """The engine's end. It must be given every Submit, in order."""

    def __init__(self) -> None:
        self._lists: _Lists | bytes = _Lists()  # bytes for as long as they do not decode

    def unpack(self, message: Submit) -> Work:
        if message.lists is not None:
            self._lists = message.lists
        try:
            if message.encoding:
                return _ENCODING.decode(message.request)
            if isinstance(self._lists, bytes):
                self._lists = _LISTS.decode(self._lists)
            return self._lists.put_in(_REQUEST.decode(message.request))
        except (ValueError, RecursionError) as error:
            path = re.findall(r"\.(\w+)", str(error).rpartition(" - at ")[2])
            param = path[-1] if path else None
            raise InvalidRequest(f"The request is malformed: {error}.", param=param) from None


def _decode(decoder: Decoder[_T], payload: bytes | bytearray) -> _T:
    try:
        return decoder.decode(payload)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"A frame does not hold a valid message: {error}.") from None


def _unencodable_field(request: Request) -> str | None:
    for holder in (request.sampling, request):
        for field in fields(holder):
            try:
                encode(getattr(holder, field.name))
            except _UNENCODABLE:
                return field.name
    return None
