"""The operator's routes for the prefix cache: its events, and what may be dropped from it."""

from collections.abc import Collection, Iterable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.operating.cache_commands import Truncate
from saltern.contracts.tenancy import Namespace
from saltern.frontends.cache_control import CacheControl
from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.call import check_model, choose_model
from saltern.frontends.http.dialects.media import prepared
from saltern.frontends.http.dialects.template_fields import Messages, TemplateFields
from saltern.frontends.http.kv_stream import event_list, event_stream
from saltern.frontends.http.wire.access import require_operator
from saltern.frontends.http.wire.body import Body, Items, documented
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.prompts.prompt import Prompt
from saltern.frontends.served import ServedModel
from saltern.frontends.wording import quote

# vLLM's. Either value is met: a running request has the bits that starting it over would give,
# and no cache is external, the disk tier being this server's own.
_RESET_SWITCHES = ("reset_running_requests", "reset_external")
_BOOLEANS = ("true", "false", "1", "0", "yes", "no", "on", "off")

_IN_THE_BODY = "name the namespace by tenant and cache_salt, in the body"


class NamespaceFields(Body):
    model: str | None = None
    tenant: str | None = None
    cache_salt: Annotated[str | None, Field(repr=False)] = None

    def namespace(self) -> Namespace:
        return Namespace(tenant=self.tenant, cache_salt=self.cache_salt)


class EvictBody(NamespaceFields):
    model_config = ConfigDict(extra="allow")  # to refuse them without repeating their values


class TruncateBody(NamespaceFields, TemplateFields):
    messages: Messages
    messages_to_retain: Messages = Field(default_factory=list)

    def plan(self, control: CacheControl, model: ServedModel) -> Truncate:
        def render(messages: list[dict[str, Any]], max_tokens: int) -> Prompt:
            return model.chat_prompt(self.conversation(messages), max_tokens=max_tokens)

        adapter = choose_model(self.model, model)
        return control.plan_messages(
            self.namespace(), self.messages, self.messages_to_retain, render, adapter=adapter
        )


class TruncateTokensBody(NamespaceFields):
    prefixes: Items[Items[int]]
    num_tokens_to_keep: Items[int]

    def plan(self, control: CacheControl, model: ServedModel) -> Truncate:
        adapter = choose_model(self.model, model)
        return control.plan_tokens(
            self.namespace(), self.prefixes, self.num_tokens_to_keep, adapter=adapter
        )


def cache_router(context: ServerContext, intake: Intake) -> APIRouter:
    check_key = require_operator(context)

    async def guard(request: Request) -> None:
        await check_key(request)
        context.model.info.require("generator", "transcriber")  # an encoder has no cache

    router = group_router("cache", guard)
    control = CacheControl(context.model)
    _add_reports(router, control, context)
    _add_drops(router, control, context.model, intake)
    return router


def _add_reports(router: APIRouter, control: CacheControl, context: ServerContext) -> None:
    @router.post("/kv_cache_events")
    async def kv_cache_events() -> Response:
        """The events since the last call, whoever made that."""
        return event_list(await control.take_events(), context.model.info)

    @router.get("/kv_cache_events/stream")
    async def kv_cache_event_stream(request: Request) -> Response:
        """Server-sent events: a snapshot, or what follows `Last-Event-ID`, and then each change."""
        return event_stream(request, control, context)

    @router.get("/kv_cache/usage")
    async def kv_cache_usage(request: Request) -> Response:
        """The cached blocks of each tenant and salt."""
        _refuse_unknown(request.query_params, (), "this route lists every namespace")
        return json_response({"namespaces": await control.usage()})


def _add_drops(
    router: APIRouter, control: CacheControl, model: ServedModel, intake: Intake
) -> None:
    async def cut(request: Request, kind: type[TruncateBody | TruncateTokensBody]) -> Response:
        body, size_bytes = await intake.read(request, kind)
        _refuse_unknown(request.query_params, (), _IN_THE_BODY)
        plan = partial(body.plan, control)
        await control.truncate(await prepared(request, intake, model, body, size_bytes, plan))
        return Response()

    @router.post("/_resource_governor/truncate", openapi_extra=documented(TruncateBody))
    @router.post("/_control/kv_cache/truncate", openapi_extra=documented(TruncateBody))
    async def truncate(request: Request) -> Response:
        """Drop the cached blocks of `messages` that lie beyond `messages_to_retain`."""
        return await cut(request, TruncateBody)

    @router.post("/_control/kv_cache/truncate_tokens", openapi_extra=documented(TruncateTokensBody))
    async def truncate_tokens(request: Request) -> Response:
        """Drop the cached blocks of each prefix that lie beyond its number of tokens to keep."""
        return await cut(request, TruncateTokensBody)

    @router.post("/kv_cache/evict", openapi_extra=documented(EvictBody))
    async def evict(request: Request) -> Response:
        """Drop the blocks of one tenant and salt, from every tier."""
        body, _ = await intake.read(request, EvictBody)
        # A misspelt name would count as left out, and so pick another namespace.
        _refuse_unknown(request.query_params, (), _IN_THE_BODY)
        _refuse_unknown(body.model_extra or (), ("blocks",), _IN_THE_BODY)  # as in a row of usage
        check_model(body.model, model)
        blocks = await control.evict(body.namespace())
        return json_response(
            {"tenant": body.tenant, "cache_salt": body.cache_salt, "blocks": blocks}
        )

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        """Drop every cached block, from every tier. Running requests are not disturbed."""
        advice = "this route drops everything, and /kv_cache/evict one namespace"
        body, _ = await intake.read(request, NamespaceFields, optional=True)
        check_model(body.model, model)
        _refuse_unknown(sorted(body.model_fields_set), ("model",), advice)
        _refuse_unknown(request.query_params, _RESET_SWITCHES, advice)
        for name, value in request.query_params.multi_items():
            if value.lower() not in _BOOLEANS:
                raise InvalidRequest(
                    f"{name} must be true or false, got {quote(value)}", param=name
                )
        return json_response({"success": True, "blocks": await control.reset()})


def _refuse_unknown(names: Iterable[str], known: Collection[str], advice: str) -> None:
    for name in names:
        if name not in known:
            raise InvalidRequest(f"{quote(name)} is not known here: {advice}", param=name)
