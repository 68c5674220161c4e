"""The one path from a caller's texts to an encoder's rows, for the Python API and every route."""

import math
from array import array
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from numbers import Integral
from operator import mul
from typing import Any

from saltern.contracts.client import EngineInfo
from saltern.contracts.encoding import EncodeLimits, EncoderClient, EncodeRequest
from saltern.contracts.errors import EngineError, InvalidRequest
from saltern.contracts.limits import MAX_PROMPTS
from saltern.text.encoder_inputs import Cut, Packed, Packer
from saltern.text.tokenizer import Tokenizer

Texts = str | Sequence[str]
Inputs = Texts | Sequence[int] | Sequence[Sequence[int]]

_FLOAT_BYTES = 4


@dataclass(frozen=True, slots=True)
class Rows:
    """Native float32, row after row."""

    data: bytearray
    width: int

    def __len__(self) -> int:
        return len(self.data) // (self.width * _FLOAT_BYTES)

    def raw(self, index: int) -> bytearray:
        size_bytes = self.width * _FLOAT_BYTES
        return self.data[index * size_bytes : (index + 1) * size_bytes]

    def floats(self, index: int) -> list[float]:
        return array("f", self.raw(index)).tolist()


@dataclass(frozen=True, slots=True)
class Scoring:
    """Pairs that have passed every check, and have not started."""

    request: EncodeRequest
    queries: int  # if not 0, the rows are unit vectors: those of the queries, then the documents

    def scores(self, rows: Rows) -> list[list[float]]:
        """For each pair, a score for each label."""
        if not self.queries:
            return [rows.floats(index) for index in range(len(rows))]
        return [
            [_cosine(rows.floats(pair % self.queries), rows.floats(self.queries + pair))]
            for pair in range(len(rows) - self.queries)
        ]


@dataclass(frozen=True, slots=True, kw_only=True)
class ServedEncoder:
    """The `prepare` methods block, and start no work in the engine."""

    client: EncoderClient
    info: EngineInfo  # new weights change nothing that is read here
    limits: EncodeLimits
    width: int
    tokenizer: Tokenizer
    prompt: str  # the model's default, which goes before each text

    def prepare(
        self,
        inputs: Inputs,
        cut: Cut,
        *,
        request_id: str,
        param: str,
        add_special_tokens: bool = True,
        dimensions: int | None = None,
        activation: bool | None = None,
    ) -> EncodeRequest:
        """A row for a text or a list of token ids, or for each in a list of either."""
        if dimensions is not None:
            self.info.require("embedder")
            if type(dimensions) is not int or not 1 <= dimensions <= self.width:
                message = f"dimensions must be from 1 to {self.width}, got {dimensions!r:.40}"
                raise InvalidRequest(message, param="dimensions")
        one = _is_list(inputs) and len(inputs) > 0 and isinstance(inputs[0], Integral)
        items = _items([inputs] if one else inputs, param)
        packer = self._packer(cut, add_special_tokens=add_special_tokens)
        if all(isinstance(item, str) for item in items):
            packer.add_texts(items, param)
        elif all(map(_is_list, items)):
            packer.add_token_ids(items, param)
        else:
            message = f"{param} must hold only strings, or only lists of token ids"
            raise InvalidRequest(message, param=param)
        return replace(_request(request_id, packer.packed, activation), dimensions=dimensions)

    def prepare_scores(
        self,
        queries: Texts,
        documents: Texts,
        cut: Cut,
        *,
        request_id: str,
        params: tuple[str, str],
        activation: bool | None = None,
    ) -> Scoring:
        """One query for all the documents, or one for each. An embedding model gives cosines."""
        queries, documents = _texts(queries, params[0]), _texts(documents, params[1])
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest(
                f"{params[0]} must hold one text, or one for each of the {len(documents)} in "
                f"{params[1]}, got {len(queries)}",
                param=params[0],
            )
        packer = self._packer(cut)
        if self.info.kind == "cross_encoder":
            packer.add_pairs(queries, documents, params)
            return Scoring(_request(request_id, packer.packed, activation), 0)
        packer.add_texts(queries, params[0], most=cut.query_tokens)
        packer.add_texts(documents, params[1], most=cut.document_tokens)
        return Scoring(_request(request_id, packer.packed, True), len(queries))

    async def run(self, request: EncodeRequest) -> Rows:
        """Cancelling aborts the request."""
        rows = Rows(bytearray(), request.dimensions or self.width)
        async with aclosing(self.client.encode(request)) as parts:
            async for part in parts:
                rows.data.extend(part.values)
        if len(rows) < len(request.lengths):
            raise EngineError("The request was aborted by the server's operator.")
        return rows

    def _packer(self, cut: Cut, *, add_special_tokens: bool = True) -> Packer:
        return Packer(
            self.tokenizer,
            self.limits,
            cut,
            prompt=self.prompt,
            add_special_tokens=add_special_tokens,
        )


def _request(request_id: str, packed: Packed, activation: bool | None) -> EncodeRequest:
    if not (activation is None or isinstance(activation, bool)):
        raise InvalidRequest("use_activation must be true or false", param="use_activation")
    return EncodeRequest(
        id=request_id,
        tokens=packed.tokens.tobytes(),
        lengths=tuple(packed.lengths),
        types=bytes(packed.types),
        activation=activation,
    )


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _items(given: object, param: str) -> Sequence[Any]:
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list | tuple):
        message = f"{param} must be a string or a list, got {type(given).__name__}"
        raise InvalidRequest(message, param=param)
    if not 1 <= len(given) <= MAX_PROMPTS:
        message = f"{param} must hold 1 to {MAX_PROMPTS} items, got {len(given)}"
        raise InvalidRequest(message, param=param)
    return given


def _texts(given: object, param: str) -> Sequence[str]:
    texts = _items(given, param)
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequest(f"{param} must hold only strings", param=param)
    return texts


def _cosine(first: Sequence[float], second: Sequence[float]) -> float:
    """Of unit vectors, whose rounding could take it just past 1."""
    return min(1.0, max(-1.0, math.fsum(map(mul, first, second))))
