"""A server's log, as text or JSON lines on standard error."""

import json
import logging
import os
import queue
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from types import TracebackType

from saltern.contracts.errors import EngineError, InvalidOption, ModelError

logger = logging.getLogger(__name__)

_WAITING_LINES = 10_000
_FLUSH_S = 0.5
_STDERR = 2
# Any other exception may quote a request, as KeyError and InvalidRequest do.
_QUOTABLE = (EngineError, InvalidOption, MemoryError, ModelError, OSError)


def log_to_stderr(log_format: str, level: str) -> None:
    handler = _Writer()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    log_through(handler, logging.getLevelNamesMapping()[level.upper()])


def log_through(handler: logging.Handler, level: int) -> None:
    """Send everything that this process would print to one handler."""
    # Libraries stay at warnings, since their debugging lines show headers and bodies.
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.getLogger("saltern").setLevel(level)
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda raised: _log_uncaught(*raised[:3])


def safe_traceback(record: logging.LogRecord) -> str | None:
    """The record's traceback, without the messages that could hold a prompt."""
    if record.exc_info and record.exc_info[1]:
        return "".join(_describe(record.exc_info[1], set())).rstrip()
    return record.exc_text


def _describe(error: BaseException, seen: set[int]) -> Iterator[str]:
    seen.add(id(error))
    earlier = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for other in (earlier, *members):
        if other is not None and id(other) not in seen:
            yield from _describe(other, seen)
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    yield type(error).__name__ + (f": {error}\n" if isinstance(error, _QUOTABLE) else "\n")


def _log_uncaught(
    kind: type[BaseException], error: BaseException | None, trace: TracebackType | None
) -> None:
    logger.error("Uncaught %s.", kind.__name__, exc_info=error)


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage().rstrip()
        if not message.isprintable():  # so that nobody can forge a line, or steer a terminal
            message = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message)
        line = f"{_time(record)} {record.levelname} {message}"
        return f"{line}\n{trace}" if (trace := safe_traceback(record)) else line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields: Mapping[str, object] = vars(record).get("fields", {})
        entry = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage().rstrip(),
            **fields,
        }
        if trace := safe_traceback(record):
            entry["traceback"] = trace
        return json.dumps(entry, default=str)


class _Writer(logging.Handler):
    """Writes on a thread, so that a log which nobody reads costs lines and stalls no request."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._dropped = 0
        threading.Thread(target=self._write, name="saltern-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _WAITING_LINES:
            self._dropped += 1
            return
        if self._dropped:
            text = f"{self._dropped} log lines were dropped, since nothing was reading them."
            self._dropped = 0
            self.emit(logger.makeRecord(logger.name, logging.WARNING, "", 0, text, (), None))
        self._lines.put(self.format(record))

    def flush(self) -> None:
        written = threading.Event()
        self._lines.put(written)
        written.wait(_FLUSH_S)

    def _write(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            data = f"{line}\n".encode(errors="backslashreplace")
            with suppress(OSError):
                while data:  # one write a line, so that those of several processes do not mix
                    data = data[os.write(_STDERR, data) :]
