"""The model that this server has, as OpenAI's and as Anthropic's clients expect it."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from saltern.frontends.http.access import require_service
from saltern.frontends.http.call import check_model
from saltern.frontends.http.context import ServerContext
from saltern.frontends.http.errors import speaks_anthropic
from saltern.frontends.http.replies import json_response
from saltern.frontends.http.router import group_router
from saltern.frontends.served import ServedModel


def models_router(context: ServerContext) -> APIRouter:
    router, created = group_router("models", require_service(context)), int(time.time())
    card = {
        "id": context.model.name,
        "object": "model",
        "created": created,
        "owned_by": "saltern",
        "root": context.model.name,
        "parent": None,
        "modalities": context.model.modalities,
        "max_model_len": context.model.info.max_model_len,
    }
    page = anthropic_page(context.model, created)

    @router.get("/v1/models")
    async def list_models(request: Request) -> Response:
        """The served model, as a list of one. `anthropic-version` asks for Anthropic's shape."""
        if speaks_anthropic(request.scope):
            return json_response(page)
        return json_response({"object": "list", "data": [card]})

    @router.get("/v1/models/{id:path}")
    async def retrieve_model(id: str, request: Request) -> Response:
        """One model. Its id may contain slashes."""
        check_model(id, context.model)
        return json_response(page["data"][0] if speaks_anthropic(request.scope) else card)

    return router


def anthropic_page(model: ServedModel, created: int) -> dict[str, Any]:
    card = {
        "id": model.name,
        "type": "model",
        "display_name": model.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created)),
        "lifecycle": "active",
        "modalities": model.modalities,
        "max_input_tokens": model.info.max_model_len,
        "max_tokens": model.info.max_model_len,
    }
    return {"data": [card], "has_more": False, "first_id": model.name, "last_id": model.name}
