"""The cache of packed weights: one file per model, mapped into memory and shared by engines.

A file holds the weights in the order of their first use, then a trailer: the magic, the format
version, a seal over the source files' sizes and times, and the SHA-256 of the packed weights.
Any file whose trailer does not match is packed again, since it holds nothing that its sources lack.
"""

import contextlib
import fcntl
import hashlib
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from saltern.backends.cpu.library import ThreadPool
from saltern.backends.cpu.pages import HUGE_PAGE_BYTES, Pages
from saltern.backends.cpu.weights import PackedMatrix, Weight
from saltern.contracts.errors import SalternError
from saltern.contracts.progress import Progress

FORMAT_VERSION = 3
_MAGIC = b"saltpack"
_TRAILER = struct.Struct("<8sI32s32s")


@dataclass(frozen=True, slots=True)
class MappedWeights:
    pages: Pages
    digest: bytes  # of the packed bytes, so equal on every machine that has the same weights
    path: Path

    def release(self, *, thorough: bool) -> None:
        self.pages.release()
        if thorough:  # the system keeps the pages that another engine has mapped
            with contextlib.suppress(OSError), self.path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache_folder() -> Path:
    if folder := os.environ.get("SALTERN_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "saltern"


def map_weights(
    weights: Sequence[Weight], pool: ThreadPool, progress: Progress, folder: Path | None = None
) -> MappedWeights:
    """Map the packed weights, packing them first if the cache, or else `folder`, lacks them."""
    size_bytes = sum(weight.size_bytes(pool.kernels) for weight in weights)
    tensors = (tensor for weight in weights for tensor in weight.stack.tensors)
    files = sorted({path for tensor in tensors for path in tensor.paths})
    path = (folder or cache_folder()) / f"{_layout_digest(weights, files).hex()[:32]}.pack"
    stamp = _stamp(files)
    try:
        if mapped := _open(path, size_bytes, stamp):
            return mapped
        path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(path.with_suffix(".lock")):
            if not (mapped := _open(path, size_bytes, stamp)):  # the lock's last holder may have
                _write(path, _pack(weights, pool, progress, size_bytes, stamp))
                mapped = _open(path, size_bytes, stamp)
    except OSError as error:
        raise SalternError(
            f"Cannot keep {size_bytes >> 20} MiB of packed weights in {path.parent}: {error}. "
            f"Set {'TMPDIR' if folder else 'SALTERN_CACHE'} to a writable folder with enough room."
        ) from error
    assert mapped is not None
    return mapped


def _layout_digest(weights: Sequence[Weight], files: Sequence[Path]) -> bytes:
    """Names the file. New contents at the same source paths replace the old pack, not join it."""
    layout = [
        (
            weight.format.name if isinstance(weight, PackedMatrix) else weight.offset or "",
            [(tensor.name, tensor.shape) for tensor in weight.stack.tensors],
        )
        for weight in weights
    ]
    return hashlib.sha256(
        ascii(([str(file.resolve()) for file in files], layout)).encode()
    ).digest()


def _stamp(files: Sequence[Path]) -> bytes:
    # The change time notices a copy that kept the size and the modification time.
    facts = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in map(os.stat, files)]
    return hashlib.sha256(repr(facts).encode()).digest()


def _seal(stamp: bytes, digest: bytes) -> bytes:
    """Covers the digest too, since a damaged one would change the fingerprint unnoticed."""
    return hashlib.sha256(stamp + digest).digest()


def _open(path: Path, size_bytes: int, stamp: bytes) -> MappedWeights | None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if os.fstat(file.fileno()).st_size != size_bytes + _TRAILER.size:
            return None
        *identity, digest = _TRAILER.unpack(os.pread(file.fileno(), _TRAILER.size, size_bytes))
        if identity == [_MAGIC, FORMAT_VERSION, _seal(stamp, digest)]:
            mapping = mmap.mmap(file.fileno(), size_bytes, prot=mmap.PROT_READ)
            return MappedWeights(Pages(mapping), digest, path)
    return None


def _pack(
    weights: Sequence[Weight], pool: ThreadPool, progress: Progress, size_bytes: int, stamp: bytes
) -> Iterator[bytes]:
    digest = hashlib.sha256()
    with progress("Packing weights", size_bytes) as advance:
        for weight in weights:
            for chunk in weight.chunks(pool):
                digest.update(chunk)
                yield chunk
                advance(len(chunk))
    yield _TRAILER.pack(_MAGIC, FORMAT_VERSION, _seal(stamp, digest.digest()), digest.digest())


def _write(path: Path, chunks: Iterator[bytes]) -> None:
    """Make the file appear whole or not at all."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            pending = bytearray()
            for chunk in chunks:
                pending += chunk
                # Whole, aligned huge pages let the page cache hold the file in huge pages.
                whole = len(pending) - len(pending) % HUGE_PAGE_BYTES
                file.write(pending[:whole])
                del pending[:whole]
            file.write(pending)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
