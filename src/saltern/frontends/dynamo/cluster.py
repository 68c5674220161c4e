"""Where a worker belongs, and its connection to there."""

import asyncio
import os
from dataclasses import dataclass

from dynamo.runtime import DistributedRuntime

from saltern.contracts.errors import SalternError


@dataclass(frozen=True, slots=True, kw_only=True)
class Cluster:
    discovery_backend: str
    event_plane: str
    namespace: str
    component: str

    def path(self, endpoint: str = "generate") -> str:
        return f"{self.namespace}.{self.component}.{endpoint}"

    def connect(self, loop: asyncio.AbstractEventLoop) -> DistributedRuntime:
        """It may wait minutes for etcd, and holds the GIL all the while."""
        backend, plane = self.discovery_backend, os.environ.get("DYN_REQUEST_PLANE", "tcp")
        try:
            return DistributedRuntime(loop, backend, plane, event_plane=self.event_plane)
        except Exception as error:  # Dynamo raises nothing narrower
            raise SalternError(
                f"Cannot join Dynamo by --discovery-backend {backend} "
                f"and --event-plane {self.event_plane}: {error}"
            ) from None
