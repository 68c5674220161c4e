"""Walks the real routes, so that none can be added and left open.

A route is an operator's unless serving.py lists it.
"""

import re
from contextlib import contextmanager

import pytest
from fastapi import FastAPI
from fastapi.routing import iter_route_contexts

from saltern.frontends.http import ServerContext, create_app, create_openai_router
from tests.http.serving import CALLER_ROUTES, GENERATING_ROUTES, run_app

CONSOLE_FILES = {"GET /", "HEAD /", "GET /console/{name}", "HEAD /console/{name}"}
OPEN_ROUTES = {"GET /health", *CONSOLE_FILES}
FOREIGN = "https://app.test"


def mounted(context):
    app = FastAPI(openapi_url=None)
    app.include_router(create_openai_router(context))
    return app


def manifest(app):
    """Hidden routes too. A mount or a WebSocket has no methods, and this walk cannot judge it."""
    routes = list(iter_route_contexts(app.routes))
    assert all(route.methods for route in routes)
    return {f"{method} {route.path_format}" for route in routes for method in route.methods}


@contextmanager
def walking(app):
    """Gives a function: the routes that answer some headers with another status than expected."""

    def others(routes, status, **headers):
        return {route for route in routes if answer(route, headers) != status}

    def answer(route, headers):
        method, path = re.sub(r"{\w+}", "x", route).split()
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with server.http.stream(method, path, headers=headers, json={}) as response:
            shared = "access-control-allow-origin" in response.headers
            return None if shared else response.status_code

    with run_app(app) as server:
        yield others


def operators(app):
    routes = manifest(app) - OPEN_ROUTES - CALLER_ROUTES - GENERATING_ROUTES.keys()
    assert "GET /server_info" in routes
    return routes


@pytest.mark.parametrize("build", [create_app, mounted])
@pytest.mark.parametrize("keys", [{}, {"api_key": "user", "admin_key": "admin"}])
def test_no_route_is_open(tiny_served, tenants_file, build, keys):
    app = build(ServerContext(model=tiny_served, tenants=tenants_file, **keys))
    open_routes = OPEN_ROUTES if build is create_app else OPEN_ROUTES - CONSOLE_FILES
    with walking(app) as others:
        assert others(manifest(app), 401) == open_routes
        assert others(manifest(app), 401, x_api_key="wrong") == open_routes
        assert not others(operators(app), 403, authorization="Bearer key-a")
        assert not others(operators(app), 403 if keys else 401, x_api_key="user")


@pytest.mark.parametrize("build", [create_app, mounted])
def test_no_operator_route_serves_a_foreign_page(tiny_served, build):
    app = build(ServerContext(model=tiny_served, allowed_origins=["*"]))
    with walking(app) as others:
        assert not others(operators(app), 403, origin=FOREIGN)
        assert not others(operators(app), 403, host="app.test")


def test_the_walk_finds_a_hidden_open_route(tiny_served):
    app = create_app(ServerContext(model=tiny_served, api_key="user"))
    assert manifest(app) >= OPEN_ROUTES | CALLER_ROUTES | GENERATING_ROUTES.keys()
    app.add_api_route("/late/{id}", lambda: None, methods=["PUT"], include_in_schema=False)
    with walking(app) as others:
        assert others(operators(app), 401) == {"PUT /late/{id}"}
