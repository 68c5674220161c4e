"""Runs one request on an encoder. A route only says what to encode, and spells the rows."""

import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Protocol, TypeVar

from fastapi import Request, Response
from pydantic import Field

from saltern.contracts.encoding import EncodeRequest
from saltern.contracts.limits import MAX_PRIORITY, MIN_PRIORITY
from saltern.contracts.tenancy import Namespace
from saltern.frontends.context import ServerContext
from saltern.frontends.encoding import Rows, ServedEncoder
from saltern.frontends.http.dialects.call import CallFields, check_model
from saltern.frontends.http.dialects.ticket import Ticket
from saltern.frontends.http.wire.body import Unsupported
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.request_log import note
from saltern.frontends.http.wire.streams import while_connected
from saltern.text.encoder_inputs import Cut


class EncodeFields(CallFields):
    """The fields that mean the same on every route of an encoder."""

    unsupported: ClassVar[Unsupported] = {"stream": (False,)}

    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    use_activation: bool | None = None
    priority: Annotated[int, Field(ge=MIN_PRIORITY, le=MAX_PRIORITY)] = 0

    def cut(self) -> Cut:
        return Cut(tokens=self.truncate_prompt_tokens, side=self.truncation_side)


Fields = TypeVar("Fields", bound=EncodeFields)


class Spelling(Protocol):
    """How one route asks and answers. An instance serves one request."""

    request: EncodeRequest

    def fields(self, rows: Rows) -> dict[str, Any]:
        """What the reply holds besides its head and usage."""


async def answer_with_rows(
    context: ServerContext,
    intake: Intake,
    request: Request,
    kind: type[Fields],
    prepare: Callable[[Fields, ServedEncoder, str], Spelling],
    id_prefix: str,
) -> Response:
    """`prepare` takes the reply's id, and tokenizes and checks everything before work starts."""
    model, workers = context.model, intake.workers_of(request)
    encoder = model.require_encoder()
    body, size_bytes = await intake.read(request, kind)
    check_model(body.model, model)
    Namespace(cache_salt=body.cache_salt)  # checks it; nothing is cached
    ticket = Ticket(request, model, body.session)
    reply_id = f"{id_prefix}-{body.request_id or uuid.uuid4().hex}"
    spelling = await workers.run(size_bytes, partial(prepare, body, encoder, reply_id))
    work = replace(
        spelling.request,
        tenant=ticket.tenant,
        priority=body.priority,
        session_id=body.session,
        fingerprint=ticket.fingerprint,
        created_s=ticket.created_s,
    )
    note(request.scope, reply_id=reply_id)
    rows = await while_connected(request.receive, encoder.run(work))
    ticket.release()
    tokens = sum(work.lengths)
    note(request.scope, prompt_tokens=tokens)
    head = {
        "id": reply_id,
        "object": "list",
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": ticket.fingerprint,
    }
    usage = {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}
    return await workers.run(
        size_bytes + len(rows.data),  # a reply may repeat the texts
        lambda: json_response({**head, **spelling.fields(rows), "usage": usage}),
    )
