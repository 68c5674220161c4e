"""Who may call what: API keys, tenants' keys, the admin key, and web pages from elsewhere."""

import re
from collections.abc import Awaitable, Callable

from fastapi import Request

from saltern.frontends.callers.keys import Caller
from saltern.frontends.callers.loopback import is_loopback
from saltern.frontends.context import DRAINING, ServerContext
from saltern.frontends.http.wire.errors import HttpError, unavailable
from saltern.frontends.http.wire.request_log import note

Guard = Callable[[Request], Awaitable[None]]

_CALLER = "saltern.caller"


def caller_of(request: Request) -> Caller:
    """Who the route's guard let in. A route without a guard fails here, and serves nobody."""
    caller: Caller = request.scope[_CALLER]
    return caller


def require_api_key(context: ServerContext) -> Guard:
    async def guard(request: Request) -> None:
        if not _identify(request, context).known and context.keyring.key_needed:
            raise _unauthorized("API key")

    return guard


def require_service(context: ServerContext) -> Guard:
    """For the routes that callers work with: the API key, and a server that is not draining."""
    check_key = require_api_key(context)

    async def guard(request: Request) -> None:
        await check_key(request)
        if context.draining and context.draining():
            raise unavailable(DRAINING)

    return guard


def require_operator(context: ServerContext) -> Guard:
    async def guard(request: Request) -> None:
        caller = _identify(request, context)
        if context.keyring.empty:
            _check_local(request, context.host)
        elif not caller.admin:
            if caller.known:
                raise HttpError(403, "this route needs the admin key (--admin-key), not an API key")
            raise _unauthorized("admin key (--admin-key)")

    return guard


def has_foreign_origin(request: Request) -> bool:
    """Whether a browser sent this for a page that some other server gave it."""
    origin = request.headers.get("origin")
    if origin is None:
        return False
    host = request.headers.get("host", "").lower()
    return origin.lower() not in (f"http://{host}", f"https://{host}")


def _check_local(request: Request, bound_host: str) -> None:
    # The peer is checked too: an app that mounts our router may not say what it is bound to.
    peer_is_local = request.client is None or is_loopback(request.client.host)
    if not (is_loopback(bound_host) and peer_is_local):
        raise HttpError(403, "operator routes need --admin-key on a server that others can reach")
    # A page whose own name resolves to loopback is of the same origin, and only Host shows it.
    host_name = re.sub(r":\d+$", "", request.headers.get("host", ""))
    # An image or a link makes a GET without Origin, and /terminate takes a GET.
    foreign_site = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if has_foreign_origin(request) or foreign_site or not is_loopback(host_name):
        raise HttpError(403, "operator routes need --admin-key from another origin or host name")


def _identify(request: Request, context: ServerContext) -> Caller:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offers = (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", ""))
    # Latin-1 restores the raw bytes.
    caller = context.keyring.identify(offer.encode("latin-1").strip() for offer in offers)
    request.scope[_CALLER] = caller
    if caller.tenant is not None:
        note(request.scope, tenant=caller.tenant.name)
    return caller


def _unauthorized(kind: str) -> HttpError:
    message = f"missing or wrong {kind}: send 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
    return HttpError(401, message, headers={"WWW-Authenticate": "Bearer"})
