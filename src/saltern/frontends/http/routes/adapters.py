"""Loading and unloading LoRA adapters, in vLLM's shapes."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from saltern.frontends.adapters import Adapters
from saltern.frontends.context import ServerContext
from saltern.frontends.http.wire.access import require_operator
from saltern.frontends.http.wire.body import Body, documented
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.request_log import note
from saltern.frontends.http.wire.router import group_router

_AS_TEXT = {"X-Content-Type-Options": "nosniff"}


class LoadAdapterBody(Body):
    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadAdapterBody(Body):
    lora_name: str


def adapters_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("management", require_operator(context))
    adapters = Adapters(context.model)

    @router.post("/v1/load_lora_adapter", openapi_extra=documented(LoadAdapterBody))
    async def load_lora_adapter(request: Request) -> Response:
        """Serve the PEFT adapter in a folder on the server, as the model `lora_name`."""
        body, _ = await intake.read(request, LoadAdapterBody)
        await adapters.load(body.lora_name, body.lora_path, inplace=body.load_inplace)
        return _success(request, body.lora_name, "added")

    @router.post("/v1/unload_lora_adapter", openapi_extra=documented(UnloadAdapterBody))
    async def unload_lora_adapter(request: Request) -> Response:
        """Stop serving an adapter. Its open requests finish."""
        body, _ = await intake.read(request, UnloadAdapterBody)
        await adapters.unload(body.lora_name)
        return _success(request, body.lora_name, "removed")

    return router


def _success(request: Request, name: str, verb: str) -> Response:
    note(request.scope, adapter=name)
    text = f"Success: LoRA adapter '{name}' {verb} successfully."
    return PlainTextResponse(text, headers=_AS_TEXT)
