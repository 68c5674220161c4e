"""An engine's own copies of its adapters, from which the next engine gets the same bits."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct

from saltern.backends.lora import Lora, Target, Update
from saltern.contracts.errors import EngineError

_PREFIX = "adapter-"
_DRAFT = f"{_PREFIX}draft"


class _Update(Struct, array_like=True):
    down: bytes
    up: bytes
    scales: bytes
    targets: list[tuple[str, int]]

    @classmethod
    def of(cls, update: Update) -> "_Update":
        arrays = update.down.tobytes(), update.up.tobytes(), update.scales.tobytes()
        return cls(*arrays, [(part, row) for part, row in update.targets])

    def update(self) -> Update:
        scales = np.frombuffer(self.scales, np.float32)
        return Update(
            down=np.frombuffer(self.down, np.float16).reshape(len(scales), -1),
            up=np.frombuffer(self.up, np.float16).reshape(-1, len(scales)),
            scales=scales,
            targets=tuple(Target(*each) for each in self.targets),
        )


class _File(Struct, array_like=True):
    version: Literal[1]
    updates: list[_Update]
    embedding: _Update | None


class AdapterFiles:
    def __init__(self, home: Callable[[], Path]) -> None:
        """`home` gives a private folder, and is not called before one is needed."""
        self._home = home

    def digests(self) -> list[str]:
        (self._home() / _DRAFT).unlink(missing_ok=True)
        return sorted(path.name.removeprefix(_PREFIX) for path in self._home().glob(f"{_PREFIX}*"))

    def write(self, lora: Lora) -> None:
        """A file has its name only once it is whole. Raises EngineError."""
        embedding = None if lora.embedding is None else _Update.of(lora.embedding)
        data = msgspec.msgpack.encode(_File(1, list(map(_Update.of, lora.updates)), embedding))
        draft = self._home() / _DRAFT
        try:
            draft.write_bytes(data)
            draft.replace(self._path(lora.digest))
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise EngineError(
                f"The adapter cannot be copied to {draft.parent} ({error.strerror}). "
                "Set TMPDIR to a folder with room."
            ) from None

    def read(self, digest: str) -> Lora:
        path = self._path(digest)
        try:
            file = msgspec.msgpack.decode(path.read_bytes(), type=_File)
            return Lora(
                digest=digest,
                updates=tuple(each.update() for each in file.updates),
                embedding=None if file.embedding is None else file.embedding.update(),
            )
        except (OSError, ValueError) as error:
            raise EngineError(f"The adapter's copy in {path} is lost: {error}") from None

    def remove(self, digest: str) -> None:
        self._path(digest).unlink(missing_ok=True)

    def _path(self, digest: str) -> Path:
        return self._home() / f"{_PREFIX}{digest}"
