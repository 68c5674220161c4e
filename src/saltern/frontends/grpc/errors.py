"""How an error is told: as a status before a request is accepted, and as an event after."""

from grpc import StatusCode

from saltern.contracts.errors import (
    AdapterClash,
    AdaptersOff,
    InvalidRequest,
    Overloaded,
    RoleMismatch,
    SalternError,
    SessionInUse,
    SessionNotFound,
    SessionRefused,
    TransferFailed,
    UnknownAdapter,
)
from saltern.contracts.openengine import schema

_MAX_MESSAGE_BYTES = 1000  # a status is percent-encoded, and clients take 8 KiB of headers


class Refusal(SalternError):
    """A refusal that only gRPC has, with its status."""

    def __init__(self, status: StatusCode, message: str) -> None:
        super().__init__(message)
        self.status = status


class UnknownModel(InvalidRequest):
    pass


class Unsupported(InvalidRequest):
    """It asks for what GetModelInfo does not advertise."""

    def __init__(self, param: str, advice: str = "") -> None:
        super().__init__(f"{param} is not supported by this server{advice}", param=param)


# The first that fits counts.
_STATUSES = (
    (UnknownModel, StatusCode.NOT_FOUND),
    (UnknownAdapter, StatusCode.NOT_FOUND),
    (AdapterClash, StatusCode.ALREADY_EXISTS),
    (AdaptersOff, StatusCode.FAILED_PRECONDITION),
    (Unsupported, StatusCode.UNIMPLEMENTED),
    (SessionInUse, StatusCode.ALREADY_EXISTS),
    (SessionNotFound, StatusCode.NOT_FOUND),
    (RoleMismatch, StatusCode.FAILED_PRECONDITION),
    (InvalidRequest, StatusCode.INVALID_ARGUMENT),
    (Overloaded, StatusCode.RESOURCE_EXHAUSTED),
    (SalternError, StatusCode.UNAVAILABLE),
)
_CODES = (
    (SessionNotFound, schema.ErrorCode.KV_SESSION_NOT_FOUND),
    ((SessionRefused, TransferFailed), schema.ErrorCode.KV_TRANSFER_FAILED),
    (InvalidRequest, schema.ErrorCode.INVALID_ARGUMENT),
    (SalternError, schema.ErrorCode.INTERNAL),
)


def status_of(error: SalternError) -> StatusCode:
    if isinstance(error, Refusal):
        return error.status
    return next(status for kind, status in _STATUSES if isinstance(error, kind))


def error_event(error: SalternError, *, retryable: bool) -> schema.Message:
    code = next(code for kind, code in _CODES if isinstance(error, kind))
    return schema.EngineError(code=code, message=sendable(error), retryable=retryable)


def sendable(error: SalternError) -> str:
    data = str(error).encode(errors="backslashreplace")
    more = "..." if len(data) > _MAX_MESSAGE_BYTES else ""
    return data[:_MAX_MESSAGE_BYTES].decode(errors="ignore") + more


def check_model(name: str, served: str) -> None:
    """An empty name means the one that is served."""
    if name and name != served:
        message = f"the model {name[:100]!r} does not exist; this server has {served!r}"
        raise UnknownModel(message, param="model")
