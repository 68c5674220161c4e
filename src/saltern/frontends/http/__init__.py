"""The HTTP API: serve it whole with `create_app`, or mount `create_openai_router` in your app."""

from saltern.frontends.context import ServerContext
from saltern.frontends.http.app import create_app, create_openai_router
from saltern.frontends.http.protocol import guarded_protocol

__all__ = ["ServerContext", "create_app", "create_openai_router", "guarded_protocol"]
