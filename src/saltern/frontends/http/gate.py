"""The app of a frontend process, which answers from before the model has loaded."""

import asyncio
import ctypes
import gc
import resource
from collections.abc import Callable, Sequence
from contextlib import suppress

from fastapi import APIRouter, FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from saltern.contracts.client import Health
from saltern.frontends.context import LOADING, ServerContext
from saltern.frontends.http.app import create_app
from saltern.frontends.http.routes.console import console_files_router, is_console_file
from saltern.frontends.http.routes.status import health_response
from saltern.frontends.http.wire.cors import CrossOrigin
from saltern.frontends.http.wire.errors import error_response, unavailable
from saltern.frontends.http.wire.request_log import RequestLog
from saltern.frontends.pacing import Paced

_FEW_REQUESTS = 8
_PAGES_WORTH_TIDYING = 1024
_TIDY_AFTER_S = 1
# A full collection among a thousand open requests takes 70 ms and finds nothing. By default one
# comes after 70,000 new objects, and this makes it two million.
_FULL_COLLECTION_THRESHOLD = 300


class Gate:
    """Until `open` it serves the console's files, and answers all else with 503 and `reason`.

    It assumes that the process is its own, and manages its memory.
    """

    def __init__(self, *, allowed_origins: Sequence[str] = (), reason: str = LOADING) -> None:
        self.open_requests = 0
        self._will_tidy = False
        self._pages_at_tidy = 0
        gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_THRESHOLD)
        app = _refusing(reason)
        if allowed_origins:  # no browser may remember this, since operator routes are not known yet
            app = CrossOrigin(app, allowed_origins, max_age_s=0)
        self._app = _beside(RequestLog(app), console_files_router(), is_console_file)

    def open(self, context: ServerContext) -> None:
        """Any thread may call this."""
        self._app = create_app(context)

    def open_part(self, prefix: str, routes: APIRouter) -> None:
        """Until `open`, serve these routes, whose paths begin with `prefix`."""
        self._app = _beside(self._app, routes, lambda path: path.startswith(prefix))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.open_requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self.open_requests -= 1
            if not self._will_tidy:
                self._will_tidy = True
                asyncio.get_running_loop().call_later(_TIDY_AFTER_S, self._tidy)

    def _tidy(self) -> None:
        """Give back what a crowd or a huge body has left: cycles, and pages that malloc keeps."""
        self._will_tidy = False
        if self.open_requests > _FEW_REQUESTS:
            return
        if _pages_touched() - self._pages_at_tidy > _PAGES_WORTH_TIDYING:
            gc.collect()
            with suppress(AttributeError):  # only glibc has it
                ctypes.CDLL(None).malloc_trim(0)
            self._pages_at_tidy = _pages_touched()


def _beside(rest: ASGIApp, routes: APIRouter, takes: Callable[[str], bool]) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.include_router(routes)
    part = RequestLog(Paced(app))

    async def choose(scope: Scope, receive: Receive, send: Send) -> None:
        await (part if takes(scope["path"]) else rest)(scope, receive, send)

    return choose


def _pages_touched() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _refusing(reason: str) -> ASGIApp:
    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in ("/health", "/health_generate"):
            response = health_response(Health(False, reason))
        else:
            response = error_response(unavailable(reason), scope)
        await response(scope, receive, send)

    return refuse
