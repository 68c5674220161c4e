"""OpenAI's Responses API, without its stored state."""

from fastapi import APIRouter, Request, Response

from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.generation import answer
from saltern.frontends.http.routes.responses.body import ResponseBody
from saltern.frontends.http.routes.responses.reply import ResponseReply
from saltern.frontends.http.wire.access import require_service
from saltern.frontends.http.wire.body import documented
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.router import group_router


def responses_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("responses", require_service(context))

    @router.post("/v1/responses", openapi_extra=documented(ResponseBody))
    async def create_response(request: Request) -> Response:
        """Continue a conversation. Nothing is stored, so `input` holds all of it."""
        return await answer(
            request, ResponseBody, ResponseReply, context, intake, id_prefix="resp_"
        )

    return router
