"""Turns each way of giving a file into an open file. The stated type of a file is never used."""

from __future__ import annotations

import binascii
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TYPE_CHECKING, TypeAlias
from urllib.parse import unquote_to_bytes

from saltern.formats.media.wire import Refused

if TYPE_CHECKING:
    from PIL.Image import Image

    from saltern.formats.media.fetch import Fetcher

Source: TypeAlias = "str | bytes | bytearray | memoryview | os.PathLike[str] | Image"
"""A string is a data URL, an http(s) URL or bare base64. It is never taken for a path."""

_SCHEME = re.compile(r"\s{0,64}([a-z][a-z\d+.-]{0,31}):", re.IGNORECASE | re.ASCII)
_MAX_HEADER_CHARACTERS = 1024
_CHUNK = 2**18  # no call holds the GIL for long
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_BLANKS = b" \t\r\n"


@contextmanager
def opened(source: object, fetcher: Fetcher) -> Iterator[IO[bytes]]:
    with _local(source) if isinstance(source, os.PathLike) else tempfile.TemporaryFile() as file:
        if isinstance(source, str):
            _write_text(source, fetcher, file)
        elif isinstance(source, bytes | bytearray | memoryview):
            file.write(source)
        elif not isinstance(source, os.PathLike):
            raise Refused(f"expected a URL, base64, bytes or a path, got {type(source).__name__}")
        file.flush()
        if not os.fstat(file.fileno()).st_size:
            raise Refused("the file is empty")
        yield file


def _local(path: os.PathLike[str]) -> IO[bytes]:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would wait for a writer
    except OSError as error:
        raise Refused(f"{os.fspath(path)} cannot be read: {error.strerror}") from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise Refused(f"{os.fspath(path)} is not a regular file")
    return os.fdopen(descriptor, "rb")


def _write_text(text: str, fetcher: Fetcher, file: IO[bytes]) -> None:
    match = _SCHEME.match(text)
    if match is None:
        advice = "it is neither a data URL, an http(s) URL nor base64"
        return _write_base64(_pieces(text, 0), file, advice)
    scheme = match[1].lower()
    if scheme in ("http", "https"):
        return fetcher.fetch(text.strip(), file)
    if scheme != "data":
        raise Refused(f"{scheme}: URLs are not read. Send a data URL or an http(s) URL.")
    comma = text.find(",", 0, _MAX_HEADER_CHARACTERS)
    if comma < 0:
        raise Refused("the data URL has no comma. Write data:TYPE;base64,DATA.")
    pieces = _pieces(text, comma + 1)
    if text[:comma].rstrip().lower().endswith(";base64"):
        return _write_base64(pieces, file, "the data URL's base64 is not valid")
    return file.writelines(pieces)


def _pieces(text: str, start: int) -> Iterator[bytes]:
    """The text's bytes, with percent escapes undone."""
    while start < len(text):
        end = start + _CHUNK
        if (escape := text.find("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(text[start:end].encode(errors="replace"))
        start = end


def _write_base64(pieces: Iterator[bytes], file: IO[bytes], problem: str) -> None:
    """Takes either alphabet, in lines or not, and with its padding or without."""
    rest = b""
    try:
        for piece in pieces:
            rest += piece.translate(_URL_SAFE, _BLANKS)
            whole = max(0, len(rest) - 1) // 4 * 4  # the last group may be padded
            if b"=" in rest[:whole]:
                raise binascii.Error("padding before the end")
            file.write(binascii.a2b_base64(rest[:whole], strict_mode=True))
            rest = rest[whole:]
        file.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except binascii.Error as error:
        raise Refused(f"{problem} ({str(error).partition(':')[0].lower()})") from None
