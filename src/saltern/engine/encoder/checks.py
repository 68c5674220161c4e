"""Refuses a request that would fail inside a step, where it would take its neighbours with it."""

import numpy as np

from saltern.contracts.encoding import EncodeLimits, EncodeRequest
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_PRIORITY, MIN_PRIORITY
from saltern.models.encoder import Encoder


def check_encoding(request: EncodeRequest, model: Encoder, limits: EncodeLimits) -> None:
    lengths = request.lengths
    for length in (min(lengths, default=0), max(lengths, default=0)):
        limits.check(length, name="an input", param="input")
    count = sum(lengths)
    _require(len(request.tokens) == 4 * count, "tokens", "must be as many as lengths adds up to")
    _require(len(request.types) in (0, count), "types", "must be none, or one for each token")
    _require(
        int(np.frombuffer(request.tokens, np.uint32).max()) < model.vocab_size,
        "input",
        f"must hold token ids from 0 to {model.vocab_size - 1}",
    )
    if request.types and model.token_types > 1:
        highest = int(np.frombuffer(request.types, np.uint8).max())
        _require(highest < model.token_types, "types", f"must be below {model.token_types}")
    if request.dimensions is not None:
        fits = not model.labels and 1 <= request.dimensions <= model.width
        _require(fits, "dimensions", "must be within the length of an embedding")
    _require(0 <= (request.resume or 0) < len(lengths), "resume", "must leave an input to compute")
    _require(MIN_PRIORITY <= request.priority <= MAX_PRIORITY, "priority", "must fit 64 bits")
    _require(0 <= request.key < 2**63, "key", "must be from 0 to 2**63 - 1")


def _require(condition: bool, param: str, rule: str) -> None:
    if not condition:
        raise InvalidRequest(f"{param} {rule}.", param=param)
