"""The engines that an operator has introduced by name."""

import json
import logging
from pathlib import Path

from saltern.contracts.errors import InvalidRequest

logger = logging.getLogger(__name__)

MAX_PEERS = 1024


class Peers:
    """`file` carries them over a restart."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._endpoints: dict[str, str] = {}
        if file is not None and file.exists():
            self._endpoints = json.loads(file.read_bytes())

    def endpoint(self, name: str) -> str | None:
        """It is empty for an engine that serves no blocks."""
        return self._endpoints.get(name)

    def add(self, name: str, endpoint: str) -> None:
        if name not in self._endpoints and len(self._endpoints) >= MAX_PEERS:
            message = f"This engine has {MAX_PEERS} peers, which is the limit. Drop one first."
            raise InvalidRequest(message, param="name")
        self._endpoints[name] = endpoint
        self._save()

    def drop(self, name: str) -> bool:
        if known := self._endpoints.pop(name, None) is not None:
            self._save()
        return known

    def _save(self) -> None:
        if self._file is None:
            return
        try:
            draft = self._file.with_suffix(".new")
            draft.write_text(json.dumps(self._endpoints))
            draft.replace(self._file)
        except OSError as error:
            logger.warning("A restart would undo this change of peers: %s.", error.strerror)
