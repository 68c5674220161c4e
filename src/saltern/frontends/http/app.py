"""Puts the route groups together."""

from fastapi import APIRouter, FastAPI, Request, Response

from saltern.frontends.context import ServerContext
from saltern.frontends.http.routes.adapters import adapters_router
from saltern.frontends.http.routes.anthropic import anthropic_router
from saltern.frontends.http.routes.audio import audio_router
from saltern.frontends.http.routes.cache import cache_router
from saltern.frontends.http.routes.chat import chat_router
from saltern.frontends.http.routes.completions import completions_router
from saltern.frontends.http.routes.console import console_facts_router, console_files_router
from saltern.frontends.http.routes.distserve import distserve_router
from saltern.frontends.http.routes.generate import generate_router
from saltern.frontends.http.routes.management import management_router
from saltern.frontends.http.routes.models import models_router
from saltern.frontends.http.routes.nodes import nodes_router
from saltern.frontends.http.routes.pooling import pooling_router
from saltern.frontends.http.routes.responses import responses_router
from saltern.frontends.http.routes.scoring import scoring_router
from saltern.frontends.http.routes.status import installed_version, status_router
from saltern.frontends.http.routes.tokens import tokens_router
from saltern.frontends.http.wire.access import require_api_key
from saltern.frontends.http.wire.cors import CrossOrigin
from saltern.frontends.http.wire.errors import HttpError, error_response
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.request_log import RequestLog
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.pacing import Paced
from saltern.frontends.wording import quote


def create_openai_router(context: ServerContext) -> APIRouter:
    """Every route group. Keys, limits and the error shape travel with it into any FastAPI app."""
    router, intake = APIRouter(), Intake(context.client_timeout_s)
    for group in _caller_groups(context, intake) + _operator_groups(context, intake):
        router.include_router(group)
    return router


def create_app(context: ServerContext) -> FastAPI:
    """A whole server: the routes, their OpenAPI document, the console, CORS and the log."""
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

    intake = Intake(context.client_timeout_s)
    operator_groups = _operator_groups(context, intake)
    console = console_files_router(), console_facts_router(context)
    for group in (*_caller_groups(context, intake), *operator_groups, schema, *console):
        app.include_router(group)
    # The last to be added is the first to run.
    if context.allowed_origins:
        closed = [route for group in operator_groups for route in group.routes]
        app.add_middleware(CrossOrigin, context.allowed_origins, closed=closed)
    app.add_middleware(Paced)
    app.add_middleware(RequestLog)
    return app


def _caller_groups(context: ServerContext, intake: Intake) -> list[APIRouter]:
    return [
        chat_router(context, intake),
        completions_router(context, intake),
        responses_router(context, intake),
        anthropic_router(context, intake),
        generate_router(context, intake),
        pooling_router(context, intake),
        scoring_router(context, intake),
        audio_router(context, intake),
        models_router(context),
        tokens_router(context, intake),
        status_router(context),
    ]


def _operator_groups(context: ServerContext, intake: Intake) -> list[APIRouter]:
    common = management_router(context, intake), adapters_router(context, intake)
    if context.nodes is not None:  # a router has no cache of its own
        return [*common, nodes_router(context, context.nodes, intake)]
    return [*common, cache_router(context, intake), distserve_router(context, intake)]


async def _no_such_route(request: Request, error: Exception) -> Response:
    path = quote(request.scope["path"])
    missing = HttpError(404, f"there is no route {path}; /openapi.json lists them")
    return error_response(missing, request.scope)
