"""Lets pages from the allowed origins call ordinary routes, and never an operator's."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send


class CrossOrigin:
    """Middleware. A reply from a `closed` route has no CORS headers, so a browser withholds it."""

    def __init__(
        self,
        app: ASGIApp,
        origins: Sequence[str],
        *,
        closed: Sequence[BaseRoute] = (),
        max_age_s: int = 600,
    ) -> None:
        self._app = app
        self._closed = closed
        self._shared = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),  # OpenAI's client sends a dozen of its own
            allow_private_network=True,
            expose_headers=("Retry-After", "X-Request-Id"),
            max_age=max_age_s,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        closed = any(route.matches(scope)[0] != Match.NONE for route in self._closed)
        await (self._app if closed else self._shared)(scope, receive, send)
