"""Shows a chat. Standard output gets the answers' text alone, and all else goes beside it."""

import logging
import os
import re
import sys
from typing import TextIO

from saltern.launch.commands.chat.speaker import Piece

# A model must not drive the terminal, not even from the far end of a pipe.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Unwritable(OSError):
    """What was to be shown has nowhere to go, which ends the chat."""


class Screen:
    def __init__(self) -> None:
        self._watched = sys.stderr.isatty()
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        self._faint = "\x1b[2m{}\x1b[0m" if self._watched and not plain else "{}"
        self._unfinished: TextIO | None = None  # the stream whose last line has no end yet

    def show(self, piece: Piece) -> None:
        if not piece.reasoning:
            self._write(sys.stdout, piece.text)
        elif self._watched:
            self._write(sys.stderr, piece.text)

    def end_line(self) -> None:
        if self._unfinished is not None:
            stream, self._unfinished = self._unfinished, None
            _put(stream, "\n")

    def make_room(self, record: logging.LogRecord) -> bool:
        """A filter that gives a log line, from any thread, a line of its own on the terminal."""
        if self._watched and (stream := self._unfinished) is not None and stream.isatty():
            _put(sys.stderr, "\n")
        return True

    def warn(self, text: str) -> None:
        self.end_line()
        self._write(sys.stderr, text + "\n")

    def remark(self, text: str) -> None:
        """For a person at a terminal, and not for a log."""
        if self._watched:
            self.warn(text)

    def _write(self, stream: TextIO, text: str) -> None:
        if stream is not self._unfinished:
            self.end_line()
        if text := _CONTROLS.sub("\ufffd", text.replace("\r", "")):
            self._unfinished = None if text.endswith("\n") else stream
            fitted = text.encode(stream.encoding, "replace").decode(stream.encoding)
            _put(stream, self._faint.format(fitted) if stream is sys.stderr else fitted)


def _put(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        raise Unwritable(error.errno, error.strerror) from None
