"""Whose a request is, and so which cached blocks it may share."""

from dataclasses import dataclass, field

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_SALT_CHARACTERS, MAX_TENANT_CHARACTERS


@dataclass(frozen=True, slots=True)
class Tenant:
    """It travels with each request, and an engine follows the limits of the newest."""

    name: str
    max_requests: int | None = None  # running at once; more wait their turn
    max_cache_share: float | None = None  # of the blocks, that its finished requests may keep

    def __post_init__(self) -> None:
        _check_text("tenant", self.name, MAX_TENANT_CHARACTERS)
        count, share = self.max_requests, self.max_cache_share
        if count is not None and not (type(count) is int and 1 <= count < 2**31):
            message = "max_requests must be a whole number from 1 to 2**31 - 1"
            raise InvalidRequest(message, param="max_requests")
        if share is not None and not (type(share) in (int, float) and 0 <= share <= 1):
            message = "max_cache_share must be a number from 0 to 1"
            raise InvalidRequest(message, param="max_cache_share")


@dataclass(frozen=True, slots=True, kw_only=True)
class Namespace:
    """Blocks are shared only within one. Making it is the one check of a salt."""

    tenant: str | None = None
    cache_salt: str | None = field(default=None, repr=False)  # a secret: keep it out of logs

    def __post_init__(self) -> None:
        if self.tenant is not None:
            _check_text("tenant", self.tenant, MAX_TENANT_CHARACTERS)
        if self.cache_salt is not None:
            _check_text("cache_salt", self.cache_salt, MAX_SALT_CHARACTERS)


def _check_text(name: str, text: object, most: int) -> None:
    """No message repeats the text, which may be a secret."""
    if not isinstance(text, str):
        raise InvalidRequest(f"{name} must be a string", param=name)
    if not 1 <= len(text) <= most:
        raise InvalidRequest(
            f"{name} must have 1 to {most} characters, got {len(text)}", param=name
        )
    try:
        text.encode()
    except UnicodeEncodeError:  # repairing it would let two namespaces become one
        raise InvalidRequest(f"{name} holds half of a surrogate pair", param=name) from None
