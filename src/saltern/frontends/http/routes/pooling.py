"""A row of numbers for each input: OpenAI's embeddings, and vLLM's and LMDeploy's /pooling."""

from base64 import b64encode
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response

from saltern.contracts.client import ModelKind
from saltern.contracts.encoding import EncodeRequest
from saltern.frontends.context import ServerContext
from saltern.frontends.encoding import Rows, ServedEncoder
from saltern.frontends.http.dialects.encoding import EncodeFields, answer_with_rows
from saltern.frontends.http.wire.access import require_service
from saltern.frontends.http.wire.body import Items, Unsupported, described, documented
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.router import group_router

_TASKS: dict[str, ModelKind] = {
    "embed": "embedder",
    "classify": "cross_encoder",
    "score": "cross_encoder",
}


class EmbeddingBody(EncodeFields):
    unsupported: ClassVar[Unsupported] = {
        **EncodeFields.unsupported,
        "messages": (),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    input: Annotated[
        str | Items[str] | Items[int] | Items[Items[int]],
        described("a string, a list of token ids, or a list of either"),
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: bool = True
    normalize: bool | None = None  # the older name of use_activation

    def prepare(self, encoder: ServedEncoder, reply_id: str) -> EncodeRequest:
        return encoder.prepare(
            self.input,
            self.cut(),
            request_id=reply_id,
            param="input",
            add_special_tokens=self.add_special_tokens,
            dimensions=self.dimensions,
            activation=self.normalize if self.use_activation is None else self.use_activation,
        )

    def spell(self, rows: Rows, index: int) -> str | list[float]:
        if self.encoding_format == "base64":  # the kernels run only on little-endian machines
            return b64encode(rows.raw(index)).decode()
        return rows.floats(index)


class PoolingBody(EmbeddingBody):
    task: Literal["embed", "classify", "score"] | None = None


def pooling_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("pooling", require_service(context))
    answer = partial(answer_with_rows, context, intake)

    @router.post("/v1/embeddings", openapi_extra=documented(EmbeddingBody))
    async def embeddings(request: Request) -> Response:
        """A vector for each input. Needs an embedding model."""
        context.model.info.require("embedder")
        return await answer(request, EmbeddingBody, _Embeddings, "embd")

    @router.post("/pooling", openapi_extra=documented(PoolingBody))
    async def pooling(request: Request) -> Response:
        """What the model's head makes of each input: a vector, or a score for each label."""
        return await answer(request, PoolingBody, _Pooling, "pool")

    return router


class _Embeddings:
    def __init__(self, body: EmbeddingBody, encoder: ServedEncoder, reply_id: str) -> None:
        self.request = body.prepare(encoder, reply_id)
        self._body = body

    def fields(self, rows: Rows) -> dict[str, Any]:
        data = [
            {"object": "embedding", "index": index, "embedding": self._body.spell(rows, index)}
            for index in range(len(rows))
        ]
        return {"data": data}


class _Pooling:
    def __init__(self, body: PoolingBody, encoder: ServedEncoder, reply_id: str) -> None:
        if body.task is not None:
            encoder.info.require(_TASKS[body.task])
        self.request = body.prepare(encoder, reply_id)
        self._body = body
        one_score = encoder.info.kind == "cross_encoder" and encoder.width == 1
        # LMDeploy gives a bare number. It has no `task`, so a caller who names one is vLLM's.
        self._bare = one_score and body.task is None and body.encoding_format == "float"

    def fields(self, rows: Rows) -> dict[str, Any]:
        data = [
            {
                "object": "pooling",
                "index": index,
                "data": rows.floats(index)[0] if self._bare else self._body.spell(rows, index),
            }
            for index in range(len(rows))
        ]
        return {"data": data}
