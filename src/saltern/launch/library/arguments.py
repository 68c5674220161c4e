"""Checks the arguments of `LLM`'s calls, which take one item or a list of them."""

import uuid
from collections.abc import Sequence
from typing import Any

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_PROMPTS
from saltern.contracts.sampling import SamplingParams
from saltern.contracts.tenancy import Tenant


def as_tenant(given: Tenant | str | None) -> Tenant | None:
    return given if given is None or isinstance(given, Tenant) else Tenant(given)


def new_id() -> str:
    return uuid.uuid4().hex


def holds(items: object, *kinds: type) -> bool:
    return isinstance(items, Sequence) and len(items) > 0 and isinstance(items[0], kinds)


def as_batch(given: object, name: str, *, single: bool) -> Sequence[Any]:
    if single:
        return [given]
    if not isinstance(given, Sequence):
        raise InvalidRequest(f"{name} must be a list, got {type(given).__name__}", param=name)
    if not 1 <= len(given) <= MAX_PROMPTS:
        raise InvalidRequest(
            f"{name} must hold 1 to {MAX_PROMPTS} items, got {len(given)}", param=name
        )
    return given


def spread(params: object, count: int) -> Sequence[SamplingParams]:
    """Give each of `count` prompts its parameters."""
    if params is None:
        params = SamplingParams()
    if isinstance(params, SamplingParams):
        return [params] * count
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise InvalidRequest("params must be a SamplingParams or a list of them", param="params")
    if len(params) != count:
        raise InvalidRequest(f"got {len(params)} params for {count} prompts", param="params")
    return params
