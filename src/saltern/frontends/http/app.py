"""Puts the route groups together."""

from fastapi import APIRouter, FastAPI, Request, Response

from saltern.frontends.http.access import require_api_key
from saltern.frontends.http.context import ServerContext
from saltern.frontends.http.errors import HttpError, error_response, quote
from saltern.frontends.http.replies import json_response
from saltern.frontends.http.router import group_router
from saltern.frontends.http.routes.chat import chat_router
from saltern.frontends.http.routes.completions import completions_router
from saltern.frontends.http.routes.management import management_router
from saltern.frontends.http.routes.models import models_router
from saltern.frontends.http.routes.status import installed_version, status_router
from saltern.frontends.http.routes.tokens import tokens_router


def create_openai_router(context: ServerContext) -> APIRouter:
    """Every route group. Keys, limits and the error shape travel with it into any FastAPI app."""
    router = APIRouter()
    for group in (
        chat_router,
        completions_router,
        models_router,
        tokens_router,
        status_router,
        management_router,
    ):
        router.include_router(group(context))
    return router


def create_app(context: ServerContext) -> FastAPI:
    """A whole server: the routes, their OpenAPI document, and our error shape for other paths."""
    app = FastAPI(
        title="saltern",
        version=installed_version(),
        openapi_url=None,  # FastAPI's own route would need no key
        redirect_slashes=False,
        exception_handlers={404: _no_such_route},
    )
    schema = group_router("status", require_api_key(context))

    @schema.get("/openapi.json")
    async def openapi() -> Response:
        """This document."""
        return json_response(app.openapi())

    app.include_router(create_openai_router(context))
    app.include_router(schema)
    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    path = quote(request.scope["path"])
    return error_response(HttpError(404, f"there is no route {path}; /openapi.json lists them"))
