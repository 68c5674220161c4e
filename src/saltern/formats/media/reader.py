"""The one way from a caller's file to pixels or samples. Pillow is imported only when needed."""

from __future__ import annotations

import asyncio
import contextvars
import importlib.util
import mmap
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, TYPE_CHECKING, TypeGuard, TypeVar

import numpy as np
from numpy.typing import NDArray

from saltern.contracts.errors import InvalidOption, InvalidRequest, Overloaded
from saltern.contracts.limits import MAX_FETCH_S, MAX_VIDEO_FRAMES
from saltern.contracts.media import Modality
from saltern.formats.media import wire
from saltern.formats.media.decoders import LARGE, SMALL, Allowance, Decoders, Decoding
from saltern.formats.media.fetch import Fetcher
from saltern.formats.media.patience import CALLER, Caller
from saltern.formats.media.sources import Source, opened

if TYPE_CHECKING:
    from PIL.Image import Image

SAMPLE_RATE = wire.SAMPLE_RATE
Size = tuple[int, int]  # width and height

_T = TypeVar("_T")
_A = TypeVar("_A", bound=wire.Answer)
_THREADS = 128  # nearly all of them only wait, for a download or a decoder
_MAX_HELD_AUDIO_BYTES = 2**31  # a tiny file can hold two hours, which decode to 440 MiB


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("PIL", "av"))):
        raise InvalidOption(
            "Images, video and audio need pillow and av. "
            'In a clone of saltern, run: pip install ".[media]"'
        )


@dataclass(frozen=True, slots=True)
class Frame:
    index: int
    time_s: float  # from the first frame
    image: Image


class Video:
    """Its facts come from its packets, so a header that lacks them or lies changes nothing."""

    def __init__(self, decoding: Decoding, found: wire.Found) -> None:
        self.width, self.height = found.width, found.height  # upright
        self.frame_count = found.frame_count
        self.fps = found.fps  # the mean, if it varies
        self.duration_s = found.frame_count / found.fps
        self._decoding: Decoding | None = decoding

    def frames(self, indices: Iterable[int], size: Size | None = None) -> Iterator[Frame]:
        """Decode these frames, each when it is asked for. This can be called once."""
        chosen = [int(index) for index in indices]
        if len(chosen) > MAX_VIDEO_FRAMES:
            raise wire.Refused(
                f"{len(chosen)} frames were asked for, and the limit is {MAX_VIDEO_FRAMES}"
            )
        assert all(a <= b for a, b in pairwise([0, *chosen, self.frame_count - 1]))
        assert self._decoding is not None
        decoding, self._decoding = self._decoding, None
        size = size or (self.width, self.height)
        pictures = zip(chosen, decoding.pictures(wire.Wanted(*size, chosen)), strict=True)
        return (Frame(index, time_s, _image(size, rows)) for index, (time_s, rows) in pictures)


class MediaReader:
    """The methods that take a source block, and any thread may call them.

    They raise InvalidRequest, whose message starts with `part`, or Overloaded.
    """

    def __init__(
        self,
        allowed_domains: Iterable[str] = (),
        *,
        fetch_timeout_s: float = MAX_FETCH_S,
        small: Allowance = SMALL,
        large: Allowance = LARGE,
        max_held_audio_bytes: int = _MAX_HELD_AUDIO_BYTES,
    ) -> None:
        self._fetcher = Fetcher(allowed_domains, fetch_timeout_s)
        self._decoders = Decoders(small, large)
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="media")
        self._lock = threading.Lock()
        self._callers: weakref.WeakSet[Caller] = weakref.WeakSet()
        self._held_audio: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._max_held_audio_bytes = max_held_audio_bytes
        weakref.finalize(self, self._decoders.close)

    def warm(self) -> None:
        """Start loading the decoders, so that the first file does not wait for that."""
        require_extra()
        self._decoders.warm()

    def close(self) -> None:
        with self._lock:
            for caller in self._callers:
                caller.leave()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._decoders.close()

    async def run(self, work: Callable[[], _T]) -> _T:
        """Do work that reads media, on threads that nothing else needs.

        Cancelling this ends the work's download or decoder.
        """
        caller, context = Caller(), contextvars.copy_context()
        context.run(CALLER.set, caller)
        with self._lock:
            self._callers.add(caller)
        try:
            return await asyncio.wrap_future(self._threads.submit(context.run, work))
        finally:
            caller.leave()

    def fetch(self, source: Source, *, part: str) -> bytes:
        """The file's bytes, for a caller that reads it more than once."""
        if isinstance(source, bytes) and source:
            return source
        with _naming(part), opened(source, self._fetcher) as file:
            file.seek(0)
            return file.read()

    def image_size(self, source: Source, *, part: str) -> Size:
        """The size that `image` would give, from the file's headers."""
        with _naming(part):
            if _is_image(source):
                return _converted(source, None).size
            with (
                opened(source, self._fetcher) as file,
                self._begun("image", [file], wire.Found, size_only=True) as (_, found),
            ):
                return found.width, found.height

    def image(
        self, source: Source, *, part: str, fit: Callable[[int, int], Size] | None = None
    ) -> Image:
        """Upright RGB. `fit` turns the width and height into those to resize to, with Lanczos."""
        with _naming(part):
            if _is_image(source):
                return _converted(source, fit)
            with (
                opened(source, self._fetcher) as file,
                self._begun("image", [file], wire.Found) as (decoding, found),
            ):
                size = fit(found.width, found.height) if fit else (found.width, found.height)
                [(_, rows)] = decoding.pictures(wire.Wanted(*size, [0]))
                return _image(size, rows)

    @contextmanager
    def video(self, source: Source, *, part: str) -> Iterator[Video]:
        """The block holds one of a few decoders, so read no other file within it."""
        with (
            _naming(part),
            opened(source, self._fetcher) as file,
            self._begun("video", [file], wire.Found) as (decoding, found),
        ):
            yield Video(decoding, found)

    def audio(self, source: Source, *, part: str) -> NDArray[np.float32]:
        """Mono at SAMPLE_RATE. The array is a mapped temporary file, which goes when it does."""
        with (
            _naming(part),
            opened(source, self._fetcher) as file,
            tempfile.TemporaryFile() as output,
            self._begun("audio", [file, output], wire.Written),
        ):
            samples = mmap.mmap(output.fileno(), 0, access=mmap.ACCESS_READ)
            with self._lock:
                if sum(map(len, self._held_audio)) + len(samples) > self._max_held_audio_bytes:
                    samples.close()
                    raise Overloaded("Too much audio is in progress.", retry_after_s=10)
                self._held_audio.add(samples)
            return np.frombuffer(samples, np.float32)

    @contextmanager
    def _begun(
        self,
        modality: Modality,
        files: Sequence[IO[bytes]],
        first: type[_A],
        size_only: bool = False,
    ) -> Iterator[tuple[Decoding, _A]]:
        """Every file starts as a small one, so a refusal never waits for a large one's place."""
        for large in (False, True):
            with ExitStack() as stack:
                decoding = stack.enter_context(
                    self._decoders.decoding(modality, files, large=large, size_only=size_only)
                )
                try:
                    answer = decoding.expect(first)
                except wire.NeedsRoom:
                    continue
                yield decoding, answer
                return


@contextmanager
def _naming(part: str) -> Iterator[None]:
    try:
        require_extra()
        yield
    except (wire.Refused, InvalidOption) as error:
        raise InvalidRequest(f"{part}: {error}", param=part) from None
    except wire.NeedsRoom:
        message = f"{part}: decoding it takes more memory than its header says"
        raise InvalidRequest(message, param=part) from None
    except OSError as error:  # no room for a temporary file, or no descriptor
        raise Overloaded(f"{part} cannot be read at present: {error.strerror}.") from error


def _is_image(source: Source) -> TypeGuard[Image]:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(source, pillow.Image)


def _image(size: Size, rows: bytes) -> Image:
    from PIL import Image

    return Image.frombytes("RGB", size, rows)


def _converted(image: Image, fit: Callable[[int, int], Size] | None) -> Image:
    """The caller's own object, so there is nothing to keep it apart from."""
    from saltern.formats.media.images import check_size, resized, upright_rgb

    check_size(*image.size)
    try:
        image = upright_rgb(image)
    except (OSError, ValueError) as error:
        raise wire.Refused(f"the image cannot be read: {error}") from None
    return resized(image, fit(*image.size)) if fit else image
