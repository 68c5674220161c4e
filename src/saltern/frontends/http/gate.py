"""The app of a frontend process, which answers from before the model has loaded."""

import asyncio
import ctypes
import gc
from collections.abc import Sequence
from contextlib import suppress

from starlette.types import ASGIApp, Receive, Scope, Send

from saltern.contracts.client import Health
from saltern.frontends.http.app import create_app
from saltern.frontends.http.context import ServerContext
from saltern.frontends.http.cors import CrossOrigin
from saltern.frontends.http.errors import error_response, unavailable
from saltern.frontends.http.request_log import RequestLog
from saltern.frontends.http.routes.status import health_response

_LOADING = "The model is loading."
_CROWD = 100  # open requests
_TIDY_AFTER_S = 1


class Gate:
    """Answers 503 until `open`. It assumes that the process is its own, and tidies its memory."""

    def __init__(self, *, allowed_origins: Sequence[str] = ()) -> None:
        self.open_requests = 0
        self._crowded = False
        app: ASGIApp = _say_loading
        if allowed_origins:  # no browser may remember this, since operator routes are not known yet
            app = CrossOrigin(app, allowed_origins, max_age_s=0)
        self._app: ASGIApp = RequestLog(app)

    def open(self, context: ServerContext) -> None:
        """Any thread may call this."""
        self._app = create_app(context)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.open_requests += 1
        self._crowded |= self.open_requests >= _CROWD
        try:
            await self._app(scope, receive, send)
        finally:
            self.open_requests -= 1
            if self._crowded and not self.open_requests:
                self._crowded = False
                asyncio.get_running_loop().call_later(_TIDY_AFTER_S, self._tidy)

    def _tidy(self) -> None:
        """Give back what a crowd has left: cycles, and free pages that malloc would keep."""
        if self.open_requests >= _CROWD:
            return
        gc.collect()
        with suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)


async def _say_loading(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["path"] in ("/health", "/health_generate"):
        response = health_response(Health(False, _LOADING))
    else:
        response = error_response(unavailable(_LOADING))
    await response(scope, receive, send)
