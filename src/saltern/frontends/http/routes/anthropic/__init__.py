"""Anthropic's Messages API."""

import time

from fastapi import APIRouter, Request, Response

from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.call import choose_model
from saltern.frontends.http.dialects.generation import answer
from saltern.frontends.http.dialects.media import prepared
from saltern.frontends.http.routes.anthropic.body import CountBody, MessagesBody
from saltern.frontends.http.routes.anthropic.reply import MessageReply
from saltern.frontends.http.routes.models import anthropic_page
from saltern.frontends.http.wire.access import require_service
from saltern.frontends.http.wire.body import documented
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.router import group_router


def anthropic_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("anthropic", require_service(context))
    created = int(time.time())

    @router.post("/v1/messages", openapi_extra=documented(MessagesBody))
    async def create_message(request: Request) -> Response:
        """Continue a conversation."""
        return await answer(request, MessagesBody, MessageReply, context, intake, id_prefix="msg_")

    @router.post("/v1/messages/count_tokens", openapi_extra=documented(CountBody))
    async def count_message_tokens(request: Request) -> Response:
        """The length of the prompt that /v1/messages makes of the same body."""
        model = context.model
        model.info.require("generator")
        body, size_bytes = await intake.read(request, CountBody)
        choose_model(body.model, model)
        count = await prepared(request, intake, model, body, size_bytes, body.count)
        return json_response({"input_tokens": count})

    @router.get("/anthropic/v1/models")
    async def list_anthropic_models() -> Response:
        """The served model and its adapters, as one page."""
        return json_response(anthropic_page(context.model, created))

    return router
