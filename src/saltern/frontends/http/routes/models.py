"""The model that this server has."""

import time

from fastapi import APIRouter, Response

from saltern.frontends.http.access import require_service
from saltern.frontends.http.call import check_model
from saltern.frontends.http.context import ServerContext
from saltern.frontends.http.replies import json_response
from saltern.frontends.http.router import group_router


def models_router(context: ServerContext) -> APIRouter:
    router = group_router("models", require_service(context))
    card = {
        "id": context.model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "saltern",
        "root": context.model.name,
        "parent": None,
        "max_model_len": context.model.info.max_model_len,
    }

    @router.get("/v1/models")
    async def list_models() -> Response:
        """The served model, as a list of one."""
        return json_response({"object": "list", "data": [card]})

    @router.get("/v1/models/{id:path}")
    async def retrieve_model(id: str) -> Response:
        """One model. Its id may contain slashes."""
        check_model(id, context.model)
        return json_response(card)

    return router
