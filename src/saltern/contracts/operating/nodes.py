"""The engines behind a router, as its operator sees and changes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from saltern.contracts.client import Load
from saltern.contracts.handoff import Role

ROLE_NUMBERS: dict[Role, int] = {"aggregated": 1, "prefill": 2, "decode": 3}  # LMDeploy's
INSTANCE_HEADER = "saltern-router"  # on /nodes answers; it changes when the router restarts


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeStatus:
    address: str  # of its gRPC port, in one spelling
    role: Role
    up: bool  # it is given requests
    detail: str = ""  # why not
    model: str = ""  # its served name; empty until it has answered, like the next
    fingerprint: str = ""
    unfinished: int = 0  # this router's open requests on it
    cached_blocks: int = 0  # in the router's index
    requests: int = 0  # that it has been sent
    failures: int = 0  # those of them that it lost, or whose hand-off from it failed
    load: Load | None = None  # as it last told it


class NodeTable(Protocol):
    """It outlives the routes, which are made again when the facts about the model change."""

    instance: str  # for INSTANCE_HEADER
    urls: dict[str, str]  # by address: the HTTP URL under which an engine was added

    @property
    def model(self) -> str:
        """The engines' served name. Empty until one has answered."""

    def nodes(self) -> Sequence[NodeStatus]: ...

    async def locate(self, url: str) -> str:
        """The address of the engine with this gRPC address or HTTP URL. Raises SalternError."""

    async def add_node(self, address: str, role: Role | None = None) -> None:
        """Once it returns, the engine can be given requests. Adding one twice does no harm.

        Raises SalternError, and adds nothing, if the engine does not answer, has a role other than
        `role`, or cannot stand in for the others.
        """

    async def remove_node(self, address: str) -> bool:
        """Give it no new request, and let its open ones finish. Tell whether it was known."""
