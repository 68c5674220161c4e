"""A batch's output lines, which are also all that a rerun knows of earlier runs.

An id is `batch_req_v1_MODEL_LINE`: the format's version, a stamp of the model, and a digest of
the input line. A result is never removed. An error line is, once it no longer holds.
"""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NoReturn

import msgspec

from saltern.contracts.errors import SalternError
from saltern.frontends.adapters import Adapters
from saltern.frontends.batch_files.index import Entry, Index
from saltern.frontends.batch_files.models import Models
from saltern.frontends.batch_files.output_file import OutputFile
from saltern.frontends.http.dialects.ticket import system_fingerprint
from saltern.frontends.served import ServedModel
from saltern.frontends.wording import quote

_VERSION = "1"
_ID = re.compile(r"batch_req_v(\d+)_(\w+)")
_NO_MODEL = "0" * 12  # the stamp of a line that reached no route
_OPENING = b'{"id":"batch_req_v'


class Response(msgspec.Struct, frozen=True):
    status_code: int
    request_id: str
    body: msgspec.Raw

    @property
    def final(self) -> bool:
        """Whether sending the request again would change nothing."""
        return not self.crowded_out and self.status_code < 500

    @property
    def crowded_out(self) -> bool:
        """By other requests, which fill a queue or hold its session id."""
        return self.status_code in (409, 429)


class _Error(msgspec.Struct, frozen=True):
    code: str
    message: str
    line: Annotated[int, msgspec.Meta(ge=1, lt=2**62)] = 1


class _Line(msgspec.Struct, frozen=True):
    id: str
    custom_id: str | None
    response: Response | None
    error: _Error | None


class _Reply(msgspec.Struct, frozen=True):
    model: str = ""
    system_fingerprint: str = ""


@dataclass(slots=True)
class Tally:
    """Of the lines in the output, those of earlier runs included."""

    total: int
    done: int = 0
    earlier: int = 0  # among those done
    errors: int = 0  # among those done
    to_retry: int = 0  # among the errors
    first_error: tuple[int, str] | None = None  # its line, and its message


class Results:
    """Making one checks the output against the input, and changes nothing."""

    def __init__(self, file: OutputFile, index: Index, models: Models) -> None:
        self.tally = Tally(index.total)
        self.outdated = 0  # error lines
        self._file, self._index, self._models = file, index, models
        self._fingerprints: set[tuple[str | None, str]] = set()  # earlier ones, with their adapter
        self._torn_at: int | None = None  # a line number
        self._unended = False
        size_bytes = 0
        for number, data, line in self._earlier_lines():
            size_bytes += len(data)
            self._unended = not data.endswith(b"\n")
            if line is not None:
                self._take_over(number, line)
        self._whole_bytes = size_bytes
        self.tally.earlier = self.tally.done

    def other_fingerprints(self, model: ServedModel) -> list[str]:
        """Those of earlier results whose weights, adapter or arithmetic are not this model's."""
        adapters = Adapters(model)
        return sorted(
            earlier
            for name, earlier in self._fingerprints
            if earlier != system_fingerprint(model.info.fingerprint, adapters.named(name))
        )

    def begin(self) -> None:
        """Remove what no longer belongs in the output, and write the errors of bad lines."""
        if self._torn_at is not None:
            self._file.truncate(self._whole_bytes)
        elif self._unended:
            self._file.append(b"\n")
        if self.outdated:
            self._file.replace(
                data
                for _, data, line in self._earlier_lines()
                if line is None or line.error is None or self._still_at_fault(line)
            )
        for entry in self._index.bad_lines_left():
            self._write_error(entry, None, entry.code, entry.message)

    def record(self, entry: Entry, response: Response) -> None:
        if response.status_code == 200:
            stamp = self._models.result_stamp(entry.adapter)
            self._write(_Line(_id(stamp, entry), entry.custom_id, response, None))
        else:
            error = msgspec.json.decode(response.body)["error"]  # so in every dialect
            self._write_error(entry, response, error["type"], error["message"])

    def _write_error(self, entry: Entry, response: Response | None, code: str, why: str) -> None:
        error = _Error(code, f"line {entry.number}: {why}", entry.number)
        self._write(_Line(self._error_id(entry), entry.custom_id, response, error))

    def _write(self, line: _Line) -> None:
        self._file.append(msgspec.json.encode(line) + b"\n")
        self._count(line)

    def _count(self, line: _Line) -> None:
        tally = self.tally
        tally.done += 1
        if line.error is not None:
            tally.errors += 1
            tally.to_retry += line.response is not None and not line.response.final
            error = line.error.line, line.error.message
            tally.first_error = min(error, tally.first_error or error)

    def _earlier_lines(self) -> Iterator[tuple[int, bytes, _Line | None]]:
        """All but a torn last one. A blank one is None."""
        decoder = msgspec.json.Decoder(_Line)
        for number, data in enumerate(self._file.lines(), 1):
            content = data.removeprefix(codecs.BOM_UTF8).strip()
            try:
                line = decoder.decode(content) if content else None
            except (ValueError, RecursionError):
                start = content.rstrip(b"\0")[: len(_OPENING)]  # a power cut may leave zeros
                ours = _OPENING.startswith(start) and (start or number > 1)
                if data.endswith(b"\n") or not ours:
                    self._refuse(number, "is not a result of `saltern batch`")
                self._torn_at = self._torn_at or number
                continue
            if self._torn_at is not None and number > self._torn_at:
                self._refuse(self._torn_at, "is damaged")
            yield number, data, line

    def _take_over(self, number: int, line: _Line) -> None:
        if (parts := _ID.fullmatch(line.id)) is None:
            self._refuse(number, "is not a result of `saltern batch`")
        if parts[1] != _VERSION:
            self._refuse(number, "was written by a newer saltern")
        entry = self._answered(number, line) if line.error is None else self._still_at_fault(line)
        if entry is None:
            self.outdated += 1
        elif self._index.mark_done(entry):
            self._count(line)

    def _answered(self, number: int, line: _Line) -> Entry:
        entry, name = self._index.named(line.custom_id), quote(line.custom_id)
        if entry is None:
            self._refuse(number, f"answers the custom_id {name}, which the input does not have")
        if not line.id.endswith(entry.digest):
            self._refuse(
                number, f"answers another request with the custom_id {name} than the input's"
            )
        if line.id != _id(self._models.result_stamp(entry.adapter), entry):
            model = quote(_reply(line.response).model)
            self._refuse(
                number, f"came from another model ({model}), or with options that change answers"
            )
        if fingerprint := _reply(line.response).system_fingerprint:  # some routes give none
            self._fingerprints.add((entry.adapter, fingerprint))
        return entry

    def _still_at_fault(self, line: _Line) -> Entry | None:
        """The input line that would get this error again."""
        assert line.error is not None
        entry = self._index.at(line.error.line)
        if entry is None or line.id != self._error_id(entry):
            return None
        return entry if line.response is None or line.response.final else None

    def _error_id(self, entry: Entry) -> str:
        return _id(self._models.refusal_stamp if entry.route else _NO_MODEL, entry)

    def _refuse(self, number: int, why: str) -> NoReturn:
        raise SalternError(
            f"Line {number} of {self._file.name} {why}. Nothing has been changed. "
            "Name another OUTPUT, or delete that line if the rest belong to this batch."
        ) from None


def _id(stamp: str, entry: Entry) -> str:
    return f"batch_req_v{_VERSION}_{stamp}_{entry.digest}"


def _reply(response: Response | None) -> _Reply:
    try:
        return _Reply() if response is None else msgspec.json.decode(response.body, type=_Reply)
    except ValueError:  # somebody has edited it
        return _Reply()
