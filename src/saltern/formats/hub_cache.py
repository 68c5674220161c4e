"""One repository in the Hugging Face cache, which is shared with other tools."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from saltern.contracts.errors import ModelError
from saltern.formats.json_file import read_json

logger = logging.getLogger(__name__)

COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True, slots=True)
class CachedRepo:
    root: Path

    @classmethod
    def of(cls, model: str) -> "CachedRepo":
        from huggingface_hub import constants  # light, unlike the rest of the package

        cache = Path(constants.HF_HUB_CACHE).absolute()
        return cls(cache / f"models--{model.replace('/', '--')}")

    def snapshot(self, commit: str) -> Path:
        return self.root / "snapshots" / commit

    def find(self, revision: str) -> Path | None:
        """Return the snapshot that a revision named when it was last fetched, whole or not."""
        try:
            if not COMMIT.fullmatch(revision):
                revision = (self.root / "refs" / revision).read_text(errors="replace").strip()
            found = COMMIT.fullmatch(revision) and self.snapshot(revision).is_dir()
        except OSError:
            return None
        return self.snapshot(revision) if found else None

    def absent(self, snapshot: Path, names: Iterable[str]) -> set[str]:
        """Return those files that the hub is known not to have at this commit."""
        try:  # left by `hf download`
            listing = read_json(self.root / "trees" / f"{snapshot.name}.json").get("files")
        except ModelError:
            listing = None
        if isinstance(listing, dict):
            return {name for name in names if name not in listing}
        return {name for name in names if (self._markers(snapshot) / name).exists()}

    def record(self, revision: str, snapshot: Path, absent: Iterable[str]) -> None:
        """Note what the hub said, so that the next start need not ask."""
        try:
            self._markers(snapshot).mkdir(parents=True, exist_ok=True)
            for name in absent:
                (self._markers(snapshot) / name).parent.mkdir(parents=True, exist_ok=True)
                (self._markers(snapshot) / name).touch()
            if revision != snapshot.name:
                ref, draft = self.root / "refs" / revision, self._markers(snapshot) / uuid4().hex
                ref.parent.mkdir(parents=True, exist_ok=True)
                draft.write_text(snapshot.name)
                draft.replace(ref)  # another process may be reading it
        except OSError as error:  # a read-only cache that holds every file still serves
            logger.warning("Cannot write to %s: %s.", self.root, error.strerror)

    def _markers(self, snapshot: Path) -> Path:
        return self.root / ".no_exist" / snapshot.name
