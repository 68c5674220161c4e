"""Everything that one server's routes and gRPC calls share."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from saltern.contracts.errors import InvalidOption
from saltern.contracts.operating.nodes import NodeTable
from saltern.contracts.option_kinds import Origins, Seconds
from saltern.frontends.callers.keys import Keyring, TenantTable
from saltern.frontends.callers.tenants_file import TenantsFile
from saltern.frontends.served import ServedModel

LOADING = "The model is loading."
DRAINING = "The server is shutting down."


@dataclass(frozen=True, kw_only=True)
class ServerContext:
    """The model to serve, and who may use it."""

    model: ServedModel
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    # A tenants file, or a function that gives the table in force.
    tenants: str | os.PathLike[str] | Callable[[], TenantTable] | None = None
    host: str = "127.0.0.1"  # what the server is bound to: decides if operator routes may be open
    options: Mapping[str, object] = field(default_factory=dict)  # for /server_info; no secrets
    allowed_origins: Sequence[str] = ()  # for CORS, in `create_app`
    draining: Callable[[], bool] | None = None  # while it says so, new work is refused
    terminate: Callable[[], None] | None = None  # begins to stop the server; else /terminate is 400
    nodes: NodeTable | None = None  # a router's engines, for /nodes
    client_timeout_s: float = 30.0  # how far a body may fall behind
    keep_alive_s: float = 10.0  # the longest silence in a stream
    keyring: Keyring = field(init=False, repr=False, compare=False)
    _file: TenantsFile | None = field(default=None, init=False, repr=False, compare=False)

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
        tenants = self.tenants
        if isinstance(tenants, str | os.PathLike):
            file = TenantsFile(tenants, api_key=self.api_key, admin_key=self.admin_key)
            object.__setattr__(self, "_file", file)
            tenants = file.table
        elif tenants is not None and not callable(tenants):
            raise InvalidOption("tenants must be the path of a tenants file")
        keyring = Keyring(api_key=self.api_key, admin_key=self.admin_key, tenants=tenants)
        object.__setattr__(self, "keyring", keyring)

    def reload_tenants(self) -> None:
        """Read the tenants file again. If InvalidOption is raised, the old one stays in force."""
        if self._file is None:
            raise InvalidOption("there is no tenants file to reload")
        self._file.reload()
