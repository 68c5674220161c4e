"""The router that every group starts from.

Errors are shaped in the route class, because an app's handlers do not follow a router that is
mounted in someone else's app.
"""

from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from typing import Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from saltern.contracts.errors import SalternError
from saltern.frontends.http.wire.access import Guard
from saltern.frontends.http.wire.errors import HttpError, error_response, forget_frames

_CLEANUP = "saltern.cleanup"


def group_router(group: str, guard: Guard | None) -> APIRouter:
    """The guard runs before the handler, and so before any of the body is read."""
    return APIRouter(
        tags=[group],
        route_class=_Route,
        dependencies=[Depends(guard)] if guard else [],
        responses={
            "4XX": {"description": "Refused. `error.message` says why, `error.param` where."},
            "503": {"description": "Loading or stopping, or the engine cannot answer."},
        },
    )


def when_answered(request: Request, callback: Callable[[], None]) -> None:
    """Call back once the reply has been sent in full, or never will be."""
    request.scope[_CLEANUP].callback(callback)


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def shape_errors(request: Request) -> Response:
            try:
                return await handler(request)
            except SalternError as error:
                return error_response(forget_frames(error), request.scope)

        return shape_errors

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.methods or scope["method"] in self.methods:
            with ExitStack() as scope[_CLEANUP]:
                await super().handle(scope, receive, send)
            return
        allowed = ", ".join(sorted(self.methods))
        message = f"{self.path_format} takes {allowed}, not {scope['method']}"
        response = error_response(HttpError(405, message, headers={"Allow": allowed}), scope)
        await response(scope, receive, send)
