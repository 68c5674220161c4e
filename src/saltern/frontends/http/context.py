"""Everything that one server's routes share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from saltern.contracts.errors import InvalidOption
from saltern.contracts.options import Origins, Seconds
from saltern.frontends.served import ServedModel


@dataclass(frozen=True, kw_only=True)
class ServerContext:
    """The model to serve, and who may use it."""

    model: ServedModel
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    host: str = "127.0.0.1"  # what the server is bound to: decides if operator routes may be open
    options: Mapping[str, object] = field(default_factory=dict)  # for /server_info; no secrets
    allowed_origins: Sequence[str] = ()  # for CORS, in `create_app`
    draining: Callable[[], bool] | None = None  # while it says so, new work is refused
    client_timeout_s: float = 30.0  # how far a body may fall behind
    keep_alive_s: float = 10.0  # the longest silence in a stream

    def __post_init__(self) -> None:
        for name, key in (("api_key", self.api_key), ("admin_key", self.admin_key)):
            if key is not None and (not key or key != key.strip()):
                raise InvalidOption(f"{name} must not be empty, or begin or end with a space")
        for name, kind in (
            ("allowed_origins", Origins()),
            ("client_timeout_s", Seconds()),
            ("keep_alive_s", Seconds()),
        ):
            try:
                object.__setattr__(self, name, kind.check(vars(self)[name]))
            except ValueError as error:
                raise InvalidOption(f"{name} {error}") from None
