"""The models that this server has, as OpenAI's and as Anthropic's clients expect them."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from saltern.frontends.adapters import Adapters
from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.call import no_such_model
from saltern.frontends.http.wire.access import require_service
from saltern.frontends.http.wire.errors import speaks_anthropic
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.served import ServedModel


def models_router(context: ServerContext) -> APIRouter:
    router, created = group_router("models", require_service(context)), int(time.time())
    model = context.model

    @router.get("/v1/models")
    async def list_models(request: Request) -> Response:
        """The served model, then its adapters. `anthropic-version` asks for Anthropic's shape."""
        if speaks_anthropic(request.scope):
            return json_response(anthropic_page(model, created))
        return json_response({"object": "list", "data": _cards(model, created)})

    @router.get("/v1/models/{id:path}")
    async def retrieve_model(id: str, request: Request) -> Response:
        """One model. Its id may contain slashes."""
        card = next((each for each in _cards(model, created) if each["id"] == id), None)
        if card is None:
            raise no_such_model(id, model)
        return json_response(_anthropic_card(card) if speaks_anthropic(request.scope) else card)

    return router


def anthropic_page(model: ServedModel, created: int) -> dict[str, Any]:
    cards = list(map(_anthropic_card, _cards(model, created)))
    return {"data": cards, "has_more": False, "first_id": model.name, "last_id": cards[-1]["id"]}


def _cards(model: ServedModel, created: int) -> list[dict[str, Any]]:
    base = {
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "saltern",
        "root": model.name,
        "parent": None,
        "modalities": model.modalities,
        "max_model_len": model.info.max_model_len,
    }
    changes = (
        {"id": each.adapter.name, "created": each.created, "root": each.path, "parent": model.name}
        for each in Adapters(model).listing
    )
    return [base, *({**base, **each} for each in changes)]


def _anthropic_card(card: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": card["id"],
        "type": "model",
        "display_name": card["id"],
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(card["created"])),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"],
        "max_tokens": card["max_model_len"],
    }
