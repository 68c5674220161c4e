"""Everything that one server's routes share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from saltern.contracts.errors import InvalidOption
from saltern.frontends.served import ServedModel


@dataclass(frozen=True, kw_only=True)
class ServerContext:
    """The model to serve, and who may use it."""

    model: ServedModel
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    host: str = "127.0.0.1"  # what the server is bound to: decides if operator routes may be open
    options: Mapping[str, object] = field(default_factory=dict)  # for /server_info; no secrets

    def __post_init__(self) -> None:
        for name, key in (("api_key", self.api_key), ("admin_key", self.admin_key)):
            if key is not None and (not key or key != key.strip()):
                raise InvalidOption(f"{name} must not be empty, or begin or end with a space")
