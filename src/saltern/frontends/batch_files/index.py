"""A batch's lines in a temporary database, so that memory does not grow with their number."""

import hashlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from saltern.frontends.batch_files.models import Models
from saltern.frontends.batch_files.order import sort_key
from saltern.frontends.batch_files.source import BadLine, Call

_SCHEMA = """
PRAGMA temp_store = FILE;
PRAGMA journal_mode = OFF;
CREATE TABLE lines (
    number INTEGER PRIMARY KEY, custom_id, digest, adapter, route, code, message, sort_key
);
CREATE TABLE bodies (number INTEGER PRIMARY KEY, body);
CREATE TABLE owners (custom_id PRIMARY KEY, number) WITHOUT ROWID;
CREATE TABLE done (number INTEGER PRIMARY KEY);
"""
_SELECT = "SELECT number, custom_id, digest, adapter, route, code, message FROM lines"
_NOT_DONE = "number NOT IN (SELECT number FROM done)"


class Entry(NamedTuple):
    number: int
    custom_id: str | None
    digest: str  # of what the line asks, or of what is wrong with it
    adapter: str | None = None
    route: str = ""  # a bad line has none, but has the two below
    code: str = ""
    message: str = ""


class Index:
    """It holds the bodies too, so the input may be a pipe, or be edited while the batch runs."""

    def __init__(self, models: Models) -> None:
        self.total = 0
        self._models = models
        self._database = sqlite3.connect("")  # a file without a name, which no kill leaves behind
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    def fill(self, lines: Iterable[Call | BadLine]) -> None:
        for line in lines:
            self.total += 1
            line = self._unless_repeated(line)
            entry, key = self._add_call(line) if isinstance(line, Call) else (_bad_entry(line), b"")
            self._database.execute("INSERT INTO lines VALUES (?,?,?,?,?,?,?,?)", (*entry, key))

    def at(self, number: int) -> Entry | None:
        row = self._database.execute(f"{_SELECT} WHERE number = ?", (number,)).fetchone()
        return None if row is None else Entry(*row)

    def named(self, custom_id: str | None) -> Entry | None:
        """The first line that has this id."""
        query = "SELECT number FROM owners WHERE custom_id = ?"
        row = self._database.execute(query, (custom_id,)).fetchone()
        return None if row is None else self.at(row[0])

    def body(self, entry: Entry) -> bytes:
        query = "SELECT body FROM bodies WHERE number = ?"
        body: bytes = self._database.execute(query, (entry.number,)).fetchone()[0]
        return body

    def mark_done(self, entry: Entry) -> bool:
        """Tell whether that is news."""
        query = "INSERT OR IGNORE INTO done VALUES (?)"
        return self._database.execute(query, (entry.number,)).rowcount > 0

    def needs_model(self) -> bool:
        query = f"SELECT 1 FROM lines WHERE route != '' AND {_NOT_DONE} LIMIT 1"
        return self._database.execute(query).fetchone() is not None

    def bad_lines_left(self) -> Iterator[Entry]:
        query = f"{_SELECT} WHERE route = '' AND {_NOT_DONE} ORDER BY number"
        return map(Entry._make, self._database.execute(query))

    def calls_left(self) -> Iterator[Entry]:
        query = f"{_SELECT} WHERE route != '' AND {_NOT_DONE} ORDER BY sort_key, number"
        return map(Entry._make, self._database.execute(query))

    def _unless_repeated(self, line: Call | BadLine) -> Call | BadLine:
        query = "INSERT OR IGNORE INTO owners VALUES (?,?)"
        if self._database.execute(query, (line.custom_id, line.number)).rowcount:
            return line
        if (first := self.named(line.custom_id)) is None or isinstance(line, BadLine):
            return line
        return BadLine(
            number=line.number,
            custom_id=line.custom_id,
            code="duplicate_custom_id",
            message=f"line {first.number} has the same custom_id",
        )

    def _add_call(self, call: Call) -> tuple[Entry, bytes]:
        asked = call.body.get("model")
        adapter = self._models.adapter(asked)
        sent = _encoded(call.body | {"model": self._models.choose(asked)})
        self._database.execute("INSERT INTO bodies VALUES (?,?)", (call.number, sent))
        # Deeper keys keep their order, which a schema's answer follows.
        digest = _digest([call.custom_id, call.route, sorted(call.body.items())])
        entry = Entry(call.number, call.custom_id, digest, adapter, call.route)
        return entry, sort_key(call.route, call.body, adapter)


def _bad_entry(line: BadLine) -> Entry:
    digest = _digest([line.number, line.custom_id, line.message])
    return Entry(line.number, line.custom_id, digest, code=line.code, message=line.message)


def _encoded(value: object) -> bytes:
    """Half a surrogate pair goes back to being an escape."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def _digest(value: object) -> str:
    return hashlib.sha256(_encoded(value)).hexdigest()[:32]
