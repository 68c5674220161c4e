"""LMDeploy's routes that introduce prefill and decode engines to each other."""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from saltern.contracts.errors import InvalidRequest, SessionRefused
from saltern.contracts.handoff import (
    AbandonSession,
    ConnectPeer,
    DropPeer,
    FreeSession,
    GetAddress,
    NameSession,
)
from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.migration import EngineId, SessionId, TransferProtocol
from saltern.frontends.http.wire.access import require_operator
from saltern.frontends.http.wire.body import Body, Items, documented
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.wording import quote

_SUCCESS = _TCP = 1


class EngineConfig(Body):
    block_size: int | None = None


class TransferEndpoint(Body):
    endpoint_info: Annotated[str, Field(max_length=2048)]


class PeerBody(Body):
    remote_engine_id: EngineId


class InitializeBody(PeerBody):
    protocol: TransferProtocol = _TCP
    remote_engine_config: EngineConfig | None = None


class ConnectBody(PeerBody):
    protocol: TransferProtocol = _TCP
    remote_kvtransfer_endpoint_info: Annotated[
        Items[TransferEndpoint], Field(min_length=1, max_length=1)
    ]


class FreeBody(PeerBody):
    remote_session_id: SessionId


def distserve_router(context: ServerContext, intake: Intake) -> APIRouter:
    check_key, model = require_operator(context), context.model

    async def guard(request: Request) -> None:
        await check_key(request)
        model.info.require("generator")

    router = group_router("distserve", guard)

    @router.get("/distserve/engine_info")
    async def engine_info() -> Response:
        """The engine's parallelism and KV blocks, as a JSON object."""
        load = await model.engine.load()
        return json_response(
            {
                **dict.fromkeys(("tp_size", "ep_size", "dp_size", "pp_size"), 1),
                "dp_rank": 0,
                "block_size": model.info.block_size,
                "num_cpu_blocks": 0,  # LMDeploy's swap space
                "num_gpu_blocks": load.total_kv_blocks,
            }
        )

    @router.post("/distserve/p2p_initialize", openapi_extra=documented(InitializeBody))
    async def p2p_initialize(request: Request) -> Response:
        """This engine's signed address, for the other's p2p_connect."""
        body, _ = await intake.read(request, InitializeBody)
        ours, theirs = (
            model.info.block_size,
            (body.remote_engine_config or EngineConfig()).block_size,
        )
        if theirs not in (None, ours):
            message = f"the other engine's block_size is {quote(theirs)}, and this one's is {ours}"
            raise InvalidRequest(message, param="remote_engine_config")
        address = await model.control.call(GetAddress())
        return json_response(
            {
                "status": _SUCCESS,
                "engine_endpoint_info": {"zmq_address": ""},
                "kvtransfer_endpoint_info": [{"protocol": _TCP, "endpoint_info": address}],
            }
        )

    @router.post("/distserve/p2p_connect", openapi_extra=documented(ConnectBody))
    async def p2p_connect(request: Request) -> Response:
        """Know another engine of this fleet by `remote_engine_id`."""
        body, _ = await intake.read(request, ConnectBody)
        address = body.remote_kvtransfer_endpoint_info[0].endpoint_info
        try:
            await model.control.call(ConnectPeer(body.remote_engine_id, address))
        except InvalidRequest as error:
            param = "remote_kvtransfer_endpoint_info" if error.param == "address" else None
            raise InvalidRequest(str(error), param=param) from None
        return json_response({"status": _SUCCESS})

    @router.post("/distserve/p2p_drop_connect", openapi_extra=documented(PeerBody))
    async def p2p_drop_connect(request: Request) -> Response:
        """Forget another engine, whether or not it was known."""
        body, _ = await intake.read(request, PeerBody)
        await model.control.call(DropPeer(body.remote_engine_id))
        return json_response({"status": _SUCCESS, "success": True})

    @router.post("/distserve/free_cache", openapi_extra=documented(FreeBody))
    async def free_cache(request: Request) -> Response:
        """Free a session, if it is still held. A decode engine passes this on to the holder."""
        body, _ = await intake.read(request, FreeBody)
        if model.info.role == "decode":
            with suppress(SessionRefused):
                command = NameSession(body.remote_engine_id, body.remote_session_id)
                await model.control.call(AbandonSession(await model.control.call(command)))
        else:
            await model.control.call(FreeSession(body.remote_session_id))
        return json_response({"status": "SUCCESS"})

    return router
