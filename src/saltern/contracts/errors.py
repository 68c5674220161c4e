"""The errors that saltern raises on purpose. Each message names its cause."""

SHUT_DOWN = "The engine has been shut down."


class SalternError(Exception):
    """The base of every error below."""


class InvalidRequest(SalternError, ValueError):
    """A request that cannot be served as written. `param` names the field at fault."""

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class SessionInUse(InvalidRequest):
    """Another open request of the same tenant has this session id."""


class RoleMismatch(InvalidRequest):
    """An engine of this role does not serve such a request."""


class SessionRefused(InvalidRequest):
    """A KV session that is not genuine, or is of another model, namespace or prompt."""

    def __init__(self, message: str, *, param: str | None = "kv_session") -> None:
        super().__init__(message, param=param)


class SessionNotFound(SessionRefused):
    """A KV session that has expired, or was pulled or freed already."""


class UnknownAdapter(InvalidRequest):
    """No LoRA adapter of this name, or with these weights, is loaded."""


class AdapterClash(InvalidRequest):
    """Another LoRA adapter has this name, id or path."""


class AdaptersOff(InvalidRequest):
    """This engine takes no LoRA adapters."""


class InvalidOption(SalternError, ValueError):
    """A start-up option that is out of range, or that this machine cannot honour."""


class ModelError(SalternError):
    """A model that is missing, damaged or unsupported."""


class EngineError(SalternError):
    """The engine has stopped, or could not compute an answer."""


class EngineLost(EngineError):
    """The engine as a whole has stopped. Another could resume the request."""


class OutOfMemory(EngineError):
    """The device's memory ran out in a step, which stops the engine. The message has the remedy."""


class TransferFailed(EngineError):
    """The blocks of a KV session could not be pulled."""


class Asleep(EngineError):
    """An operator has put the engine to sleep. Nothing was started."""


class ReaderTooSlow(EngineError):
    """The caller left so much of an answer unread that the request was ended."""


class Overloaded(SalternError):
    """The queue is full. Nothing was started, so the same request may be sent again."""

    def __init__(self, message: str, *, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


HANDOFF_ERRORS = (SessionRefused, TransferFailed)
"""They may follow ACCEPTED, but no other delta. The request can be sent without its session."""
