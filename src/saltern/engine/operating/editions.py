"""The weights that an engine has been given since its server started.

Edition 0 is the model's own files. Each later one is a private folder with a copy of every tensor
and their pack, so it depends on no upload, no earlier edition and no file that a trainer reuses.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from saltern.contracts.errors import EngineError, InvalidOption, InvalidRequest, ModelError
from saltern.contracts.operating.management import UpdateWeights
from saltern.contracts.progress import Advance, Progress
from saltern.engine.operating import new_weights
from saltern.engine.operating.adapters import Adapters
from saltern.formats.checkpoint import WEIGHTS, Checkpoint
from saltern.formats.safetensors import read_tensors
from saltern.formats.safetensors_writing import write_tensors
from saltern.formats.tensor import Tensor

_PREFIX = "weights-"
_ADVICE = re.compile(r" (Correct it, or download|Download)\b[\w' ]*\.$")  # for a hub's files


class Loaded(Protocol):
    """A runner of any kind."""

    @property
    def fingerprint(self) -> str: ...

    def release(self, *, thorough: bool) -> None: ...

    def restore(self) -> None: ...

    def close(self) -> None: ...


Load = Callable[[Checkpoint, Path | None, Progress], Loaded]
"""Makes a runner like the engine's first, and keeps its packed weights in the given folder."""


def open_edition(
    base: Checkpoint, edition: int, home: Callable[[], Path]
) -> tuple[Checkpoint, Path | None]:
    """Its weights, and the folder of their pack unless that is the shared cache."""
    if not edition:
        return base, None
    folder = home() / f"{_PREFIX}{edition}"
    return replace(base, tensors=read_tensors(folder / WEIGHTS)), folder


class Editions:
    """One thread at a time may load or remove editions."""

    def __init__(
        self,
        base: Checkpoint,
        edition: int,
        home: Callable[[], Path],
        loader: Load,
        adapters: Adapters | None = None,
    ) -> None:
        """`home` gives a private folder, and is not called before one is needed."""
        self.adapters = adapters  # they fit every edition; None if the engine takes none
        self._base = base
        self._base_stamp = _stamp(base.tensors)
        self._build = new_weights.builder(base)
        self._home = home
        self._edition = edition
        self._loader = loader

    @property
    def current(self) -> Checkpoint:
        return open_edition(self._base, self._edition, self._home)[0]

    def upload_limit_bytes(self) -> int:
        self._check_updatable()
        return new_weights.upload_limit_bytes(self._base)

    def load(self, command: UpdateWeights, edition: int, check_open: Callable[[], None]) -> Loaded:
        """Check, copy and pack. Follow it with `keep_only`. `check_open` may raise to stop it."""

        @contextmanager
        def progress(label: str, total_bytes: int) -> Iterator[Advance]:
            yield lambda done_bytes: check_open()

        self._check_updatable()
        copy = self._folder(edition) / WEIGHTS
        with _explained(command, copy), _opened(command) as source:
            if command.inode is None:
                tensors = new_weights.from_folder(source, self._base, self._build)
            else:
                tensors = self._merged(source)
            copy.parent.mkdir(0o700)
            write_tensors(copy, tensors.values(), check_open)
            return self._loader(*open_edition(self._base, edition, self._home), progress)

    def keep_only(self, edition: int) -> None:
        self._edition = edition
        for folder in self._home().glob(f"{_PREFIX}*"):
            if folder != self._folder(edition):
                shutil.rmtree(folder, ignore_errors=True)

    def _merged(self, upload: Path) -> dict[str, Tensor]:
        tensors = new_weights.from_upload(upload, self.current, self._base, self._build)
        kept = [tensor.name for tensor in tensors.values() if tensor.path != upload]
        if kept and not self._edition and _stamp(self._base.tensors) != self._base_stamp:
            raise ModelError(
                f"The body lacks tensor {kept[0]}, and the files in {self._base.folder} have "
                "changed since they were loaded. Send every tensor, or name a folder."
            )
        return tensors

    def _folder(self, edition: int) -> Path:
        return self._home() / f"{_PREFIX}{edition}"

    def _check_updatable(self) -> None:
        if self._base.gguf_file is not None:
            raise InvalidRequest(
                "The weights of a GGUF file cannot be updated. Serve a safetensors folder instead."
            )


@contextmanager
def _opened(command: UpdateWeights) -> Iterator[Path]:
    """An upload has no name, so it lasts for as long as a process has it open."""
    if command.inode is None:
        yield Path(command.path)
        return
    descriptor = None
    try:
        if Path(command.path).stat().st_ino == command.inode:
            descriptor = os.open(command.path, os.O_RDONLY)
        if descriptor is None or os.fstat(descriptor).st_ino != command.inode:
            raise EngineError("The upload has gone, since its sender has.")
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        if descriptor is not None:
            os.close(descriptor)


@contextmanager
def _explained(command: UpdateWeights, copy: Path) -> Iterator[None]:
    """Turn an error about a private file into one about what the operator sent."""
    try:
        yield
    except (ModelError, InvalidOption) as error:
        upload = command.inode is not None
        text = str(error).replace(str(copy), "the body" if upload else command.path)
        text = _ADVICE.sub("", re.sub(r"/proc/self/fd/\d+", "the body", text))
        text = text.encode(errors="backslashreplace").decode()  # a tensor's name can be anything
        message = f"The weights were not updated: {text}"
        raise InvalidRequest(message, param=None if upload else "model_path") from None
    except OSError as error:
        raise EngineError(
            f"The weights were not updated: they cannot be copied to {copy.parent.parent} "
            f"({error.strerror}). Set TMPDIR to a folder with room."
        ) from None


def _stamp(tensors: Mapping[str, Tensor]) -> list[tuple[int, int, int]] | None:
    try:
        stats = map(os.stat, sorted({tensor.path for tensor in tensors.values()}))
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]
    except OSError:
        return None
