"""The fields that mean the same on every generating route, whatever its dialect."""

from typing import Annotated

from pydantic import Field

from saltern.contracts.adapters import Adapter
from saltern.contracts.errors import InvalidRequest
from saltern.frontends.adapters import Adapters
from saltern.frontends.http.wire.body import Body, described
from saltern.frontends.http.wire.errors import HttpError
from saltern.frontends.served import ServedModel
from saltern.frontends.wording import quote

_Handle = Annotated[int, Field(ge=-(2**63), lt=2**63)]


def choose_model(name: str | None, model: ServedModel) -> Adapter | None:
    """The adapter that a request names, or None for the model itself. Any other name is a 404."""
    if name is None or name == model.name:
        return None
    if (adapter := Adapters(model).named(name)) is None:
        raise no_such_model(name, model)
    return adapter


def no_such_model(name: str, model: ServedModel) -> HttpError:
    more = ", and the adapters in /v1/models" if Adapters(model).listing else ""
    message = f"the model {quote(name)} does not exist; this server has {model.name!r}{more}"
    return HttpError(404, message, param="model")


def check_model(name: str | None, model: ServedModel) -> None:
    """For a route that cannot act on one adapter alone."""
    if choose_model(name, model) is not None:
        message = f"{quote(name)} is an adapter, and this route takes only {model.name!r}"
        raise InvalidRequest(message, param="model")


class CallFields(Body):
    model: str | None = None
    stream: bool = False
    cache_salt: Annotated[str | None, Field(repr=False)] = None
    priority: int = 0
    request_id: Annotated[str, Field(min_length=1, max_length=128)] | None = None
    session_id: Annotated[_Handle | str, described("a 64-bit integer or a string")] = -1

    @property
    def session(self) -> int | None:
        """LMDeploy's handle for /abort_request. A string is vLLM's label, and changes nothing."""
        handle = self.session_id
        return None if isinstance(handle, str) or handle == -1 else handle
