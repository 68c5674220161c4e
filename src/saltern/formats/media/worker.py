"""The process that has the decoding libraries loaded, and forks a process for each file.

Threads would not do. A file can crash a decoder, hang it or make it allocate without end, and
only a process can be given limits and be ended.
"""

import gc
import importlib
import os
import re
import resource
import selectors
import signal
import socket
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path
from typing import IO

import av
from msgspec.json import decode
from PIL import Image

from saltern.formats.media import wire
from saltern.formats.media.audio import write_audio
from saltern.formats.media.images import ImageFile, resized
from saltern.formats.media.video import VideoFile

_NICENESS = 5  # of work on a large file, since the kernels want every core
# A decoder cannot open a module's file, so what the libraries import late is imported early.
_LATE_IMPORTS = (
    "PIL.ImageCms",
    "PIL.ImageColor",
    "av.sidedata.motionvectors",
    "av.subtitles.codeccontext",
    "av.subtitles.stream",
    "encodings.ascii",
    "encodings.latin_1",
    "mmap",
)


def main() -> None:
    """Each arrival is a lifeline, a connection and files. A decoder ends with its lifeline."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a draining server still needs it
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an id stays its child's until it is waited for
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    Image.MAX_IMAGE_PIXELS = None  # `check_size` is stricter, and gives the size
    Image.init()
    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    gc.freeze()  # a collection in a child would copy every page that it looked at
    reader = socket.socket(fileno=int(sys.argv[1]))
    decoders: dict[int, int] = {}  # by lifeline
    selector = selectors.PollSelector()
    selector.register(reader, selectors.EVENT_READ)
    try:
        while True:
            for key, _ in selector.select():
                if key.fd in decoders:
                    selector.unregister(key.fd)
                    os.close(key.fd)
                    _end(decoders.pop(key.fd))
                    continue
                if not (descriptors := socket.recv_fds(reader, 1, 4)[1]):
                    return
                lifeline, *given = descriptors
                if (pid := os.fork()) == 0:
                    _run_child(given, closing=[reader.fileno(), lifeline, *decoders])
                decoders[lifeline] = pid
                selector.register(lifeline, selectors.EVENT_READ)
                with suppress(OSError):  # the reader may have hung up already
                    os.write(lifeline, b"!")
                for descriptor in given:
                    os.close(descriptor)
    finally:
        for pid in decoders.values():
            _end(pid)


def _end(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def _run_child(given: list[int], closing: list[int]) -> None:
    try:
        for descriptor in closing:
            os.close(descriptor)
        connection = socket.socket(fileno=given[0])
        stream = connection.makefile("rb")
        job = decode(wire.receive(stream), type=wire.Job)
        _confine(job)
        try:
            _decode(job, connection, stream, given[1:])
        except Exception as error:  # the libraries raise all kinds for a damaged file
            wire.send(connection, _explain(error, job))
    finally:
        os._exit(0)


def _confine(job: wire.Job) -> None:
    """With no descriptor to be had, no library can open a file or an address."""
    with suppress(OSError):  # if the machine runs out of memory, this goes before the engine
        Path("/proc/self/oom_score_adj").write_text("1000")
    if job.large:
        os.nice(_NICENESS)
    for kind, most in (
        (resource.RLIMIT_DATA, _data_bytes() + job.memory_bytes),
        (resource.RLIMIT_CPU, job.cpu_s),
        (resource.RLIMIT_NOFILE, 0),
    ):
        given, _ = resource.getrlimit(kind)
        if given == resource.RLIM_INFINITY or given > most:
            resource.setrlimit(kind, (most, most))


def _data_bytes() -> int:
    """What the libraries have reserved already."""
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    return 0


def _decode(
    job: wire.Job, connection: socket.socket, stream: BufferedIOBase, descriptors: list[int]
) -> None:
    file = _from_start(descriptors[0], "rb")
    pictures: Iterable[tuple[float, Image.Image]]
    if job.modality == "audio":
        write_audio(file, _from_start(descriptors[1], "wb"), large=job.large)
        return wire.send(connection, wire.Written())
    if job.modality == "image":
        image = ImageFile(file)
        if not (job.size_only or job.large):  # a large one has been through this
            image.check_rows()
            if image.large:
                raise wire.NeedsRoom
        wire.send(connection, wire.Found(*image.size))
        wanted = decode(wire.receive(stream), type=wire.Wanted)
        pictures = [(0.0, image.decode())]
    else:
        video = VideoFile(file, large=job.large)
        wire.send(connection, video.found)
        wanted = decode(wire.receive(stream), type=wire.Wanted)
        video.check_work(wanted.indices)
        pictures = video.pictures(wanted.indices)
    for time_s, picture in pictures:
        rows = resized(picture, (wanted.width, wanted.height)).tobytes()
        wire.send(connection, wire.Picture(time_s))
        connection.sendall(rows)
    return None


def _from_start(descriptor: int, mode: str) -> IO[bytes]:
    os.lseek(descriptor, 0, os.SEEK_SET)
    return os.fdopen(descriptor, mode)


def _explain(error: Exception, job: wire.Job) -> wire.Refusal | wire.Large:
    if isinstance(error, wire.NeedsRoom | MemoryError) and not job.large:
        return wire.Large()
    if isinstance(error, MemoryError):
        limit = f"{job.memory_bytes // 2**20} MiB"
        return wire.Refusal(f"decoding the {job.modality} takes more than the limit of {limit}")
    if isinstance(error, wire.Refused):
        return wire.Refusal(str(error))
    if isinstance(error, av.error.PatchWelcomeError):
        return wire.Refusal(f"the {job.modality} uses a feature that its decoder lacks")
    cause = error.strerror if isinstance(error, av.FFmpegError) else str(error)
    cause = re.sub(r"[^ -~]", "?", (cause or type(error).__name__)[:200])
    return wire.Refusal(f"the {job.modality} is damaged: {cause}")


if __name__ == "__main__":
    main()
