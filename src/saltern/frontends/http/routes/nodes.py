"""A router's table of engines, in the shapes of LMDeploy's proxy."""

from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from saltern.contracts.errors import InvalidRequest, SalternError
from saltern.contracts.handoff import Role
from saltern.contracts.operating.nodes import INSTANCE_HEADER, ROLE_NUMBERS, NodeStatus, NodeTable
from saltern.frontends.context import ServerContext
from saltern.frontends.http.wire.access import require_operator
from saltern.frontends.http.wire.body import Body, Items, documented
from saltern.frontends.http.wire.errors import HttpError
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.wording import quote

_ROLES = {number: role for role, number in ROLE_NUMBERS.items()}


class Claims(Body):
    """What the caller says of an engine. The router counts its open requests itself."""

    role: Annotated[int, Field(ge=1, le=3)] | None = None
    models: Items[str] | None = None
    speed: float | None = None

    def checked_role(self, model: str) -> Role | None:
        if self.speed is not None:
            message = "status.speed is not supported: engines are chosen by their cache and load"
            raise InvalidRequest(message, param="status")
        if model and self.models and model not in self.models:
            message = f"status.models must hold {quote(model)}, the one model of this router"
            raise InvalidRequest(message, param="status")
        return None if self.role is None else _ROLES[self.role]


class UrlBody(Body):
    url: Annotated[str, Field(max_length=300)]


class NodeBody(UrlBody):
    status: Claims = Field(default_factory=Claims)


def nodes_router(context: ServerContext, nodes: NodeTable, intake: Intake) -> APIRouter:
    router = group_router("nodes", require_operator(context))
    headers, urls = {INSTANCE_HEADER: nodes.instance}, nodes.urls

    @router.get("/nodes/status")
    async def status() -> Response:
        """Each engine's role, health and load, by its address or URL."""
        table = {urls.get(node.address, node.address): _shown(node) for node in nodes.nodes()}
        return json_response(table, headers=headers)

    @router.post("/nodes/add", openapi_extra=documented(NodeBody))
    async def add(request: Request) -> Response:
        """Add an engine by the HOST:PORT of its gRPC port, or by its HTTP URL."""
        body, _ = await intake.read(request, NodeBody)
        role = body.status.checked_role(nodes.model)
        try:
            address = await nodes.locate(body.url)
            await nodes.add_node(address, role)
        except SalternError as error:
            raise InvalidRequest(str(error), param="url") from None
        if body.url.lower().startswith(("http://", "https://")):
            urls[address] = body.url
        return json_response("Added successfully", headers=headers)

    @router.post("/nodes/remove", openapi_extra=documented(UrlBody))
    async def remove(request: Request) -> Response:
        """Give an engine no new requests. Its open ones finish."""
        body, _ = await intake.read(request, UrlBody)
        # An engine that has died could not say what its URL stands for.
        address = next((each for each, url in urls.items() if url == body.url), None)
        try:
            address = address or await nodes.locate(body.url)
        except SalternError as error:
            raise InvalidRequest(str(error), param="url") from None
        urls.pop(address, None)
        if not await nodes.remove_node(address):
            message = f"this router has no engine {quote(body.url)}; /nodes/status lists them"
            raise HttpError(404, message, param="url")
        return json_response("Deleted successfully", headers=headers)

    return router


def _shown(node: NodeStatus) -> dict[str, object]:
    return {
        "role": ROLE_NUMBERS[node.role],
        "models": [node.model] if node.model else [],
        "unfinished": node.unfinished,
        "latency": [],  # LMDeploy's clients expect these two
        "speed": None,
        "address": node.address,
        "up": node.up,
        "detail": node.detail,
        "fingerprint": node.fingerprint,
        "cached_blocks": node.cached_blocks,
        "requests": node.requests,
        "failures": node.failures,
        "load": node.load,
    }
