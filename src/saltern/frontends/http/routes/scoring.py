"""How well documents answer a query: vLLM's score, and Jina's and Cohere's rerank."""

from functools import partial
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.unicode import well_formed
from saltern.frontends.context import ServerContext
from saltern.frontends.encoding import Rows, Scoring, ServedEncoder, Texts
from saltern.frontends.http.dialects.encoding import EncodeFields, answer_with_rows
from saltern.frontends.http.wire.access import require_service
from saltern.frontends.http.wire.body import Body, Items, Unsupported, described, documented
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.router import group_router
from saltern.text.encoder_inputs import Cut

_SPELLINGS = (
    ("text_1", "text_2"),
    ("queries", "documents"),
    ("queries", "items"),
    ("data_1", "data_2"),
)

_Count = Annotated[int, Field(ge=0)]  # 0 is no limit
_Texts = Annotated[str | Items[str] | None, described("a string or a list of strings")]


class _PairFields(EncodeFields):
    max_tokens_per_query: _Count = 0
    max_tokens_per_doc: _Count = 0

    def cut(self) -> Cut:
        return Cut(
            tokens=self.truncate_prompt_tokens,
            side=self.truncation_side,
            query_tokens=self.max_tokens_per_query or None,
            document_tokens=self.max_tokens_per_doc or None,
        )

    def prepare(self, encoder: ServedEncoder, reply_id: str, **sides: Texts) -> Scoring:
        """`sides` are the queries and then the documents, under the names that the caller used."""
        if encoder.info.kind == "cross_encoder" and encoder.width > 1:
            raise InvalidRequest(
                "this request needs a cross-encoder model with one label or an embedding model, "
                f"but the loaded model has {encoder.width} labels",
                param="model",
            )
        (first, queries), (second, documents) = sides.items()
        return encoder.prepare_scores(
            queries,
            documents,
            self.cut(),
            request_id=reply_id,
            params=(first, second),
            activation=self.use_activation,
        )


class ScoreBody(_PairFields):
    text_1: _Texts = None
    text_2: _Texts = None
    queries: _Texts = None
    documents: _Texts = None
    items: _Texts = None
    data_1: _Texts = None
    data_2: _Texts = None

    def sides(self) -> dict[str, Texts]:
        given = self.model_fields_set & {name for pair in _SPELLINGS for name in pair}
        for pair in _SPELLINGS:
            if given == set(pair):
                return {name: vars(self)[name] for name in pair}
        pairs = "; ".join(map(" and ".join, _SPELLINGS))
        raise InvalidRequest(f"give exactly one of: {pairs}", param=min(given, default="text_1"))


class Document(Body):
    text: str


class RerankBody(_PairFields):
    unsupported: ClassVar[Unsupported] = {
        **EncodeFields.unsupported,
        "rank_fields": (["text"],),
        "max_chunks_per_doc": (1,),
        "return_embeddings": (False,),
    }

    query: Annotated[str | Document, described("a string, or an object with a text")]
    documents: Annotated[
        str | Items[str | Document], described("a list of strings, or of objects with a text")
    ]
    top_n: _Count = 0
    return_documents: bool = True


def scoring_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("pooling", require_service(context))
    answer = partial(answer_with_rows, context, intake)

    @router.post("/v1/score", openapi_extra=documented(ScoreBody))
    @router.post("/score", openapi_extra=documented(ScoreBody))
    async def score(request: Request) -> Response:
        """A cross-encoder's score for each pair of texts, or the cosine of their embeddings."""
        return await answer(request, ScoreBody, _Scores, "score")

    @router.post("/v1/rerank", openapi_extra=documented(RerankBody))
    @router.post("/v2/rerank", openapi_extra=documented(RerankBody))
    @router.post("/rerank", openapi_extra=documented(RerankBody))
    async def rerank(request: Request) -> Response:
        """The documents by their score for a query, the best first."""
        return await answer(request, RerankBody, _Ranking, "rerank")

    return router


class _Scores:
    def __init__(self, body: ScoreBody, encoder: ServedEncoder, reply_id: str) -> None:
        self._scoring = body.prepare(encoder, reply_id, **body.sides())
        self.request = self._scoring.request

    def fields(self, rows: Rows) -> dict[str, Any]:
        scores = enumerate(self._scoring.scores(rows))
        return {"data": [{"object": "score", "index": i, "score": s} for i, (s,) in scores]}


class _Ranking:
    def __init__(self, body: RerankBody, encoder: ServedEncoder, reply_id: str) -> None:
        documents = [body.documents] if isinstance(body.documents, str) else body.documents
        self._body = body
        self._texts = list(map(_text, documents))
        self._scoring = body.prepare(
            encoder, reply_id, query=_text(body.query), documents=self._texts
        )
        self.request = self._scoring.request

    def fields(self, rows: Rows) -> dict[str, Any]:
        scores = [score for (score,) in self._scoring.scores(rows)]
        order = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)  # ties stay put
        results = []
        for index in order[: self._body.top_n or None]:
            result: dict[str, Any] = {"index": index, "relevance_score": scores[index]}
            if self._body.return_documents:
                result["document"] = {"text": well_formed(self._texts[index])}
            results.append(result)
        return {"results": results}


def _text(given: str | Document) -> str:
    return given if isinstance(given, str) else given.text
