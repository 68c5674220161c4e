"""Shows a chat. Standard output gets the answers' text alone, and all else goes beside it."""

import os
import re
import sys
from typing import TextIO

from saltern.launch.commands.chat.speaker import Piece

# A model must not drive the terminal, not even from the far end of a pipe.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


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
            print(file=self._unfinished, flush=True)
            self._unfinished = None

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
            stream.write(self._faint.format(fitted) if stream is sys.stderr else fitted)
            stream.flush()
