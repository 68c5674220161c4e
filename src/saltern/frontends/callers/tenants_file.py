"""Reads the tenants file.

A message gives a line, and repeats nothing from the file: a key may have been pasted anywhere.
"""

import difflib
import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from saltern.contracts.errors import InvalidOption, InvalidRequest
from saltern.contracts.limits import MAX_TENANTS
from saltern.contracts.option_kinds import Secret
from saltern.contracts.tenancy import Tenant
from saltern.frontends.callers.keys import TenantTable, digest
from saltern.frontends.callers.toml_lines import BadLine, Place, decode, line_of, parse

MAX_FILE_BYTES = 4 * 1024 * 1024

_SETTINGS = ("key", "key_sha256", "max_requests", "max_cache_share")
_FORM = 'each tenant is a table [tenants.NAME] that holds key = "..."'


class _Fault(Exception):
    def __init__(self, place: Place, reason: str, *, other: Place | None = None) -> None:
        super().__init__(reason)
        self.place = place
        self.other = other  # its line ends the reason


class TenantsFile:
    """The last good content of a file. A fault is an InvalidOption that names file and line."""

    def __init__(
        self, path: str | os.PathLike[str], *, api_key: str | None, admin_key: str | None
    ) -> None:
        self._path = Path(path)
        keys = {"--api-key": api_key, "--admin-key": admin_key}
        self._reserved = {digest(key): flag for flag, key in keys.items() if key is not None}
        self.reload()

    def table(self) -> TenantTable:
        return self._table

    def reload(self) -> None:
        """Any thread may call this."""
        try:
            self._table = _table_in(decode(_read(self._path)), self._reserved)
        except BadLine as fault:
            raise InvalidOption(f"{self._path}, line {fault.line}: {fault}") from None


def _read(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise OSError(0, "it is not a regular file")  # a pipe could block, and reads only once
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
            size_bytes = max(len(data), os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise InvalidOption(f"Cannot read the tenants file {path}: {error.strerror}") from None
    if size_bytes > MAX_FILE_BYTES:
        limit = f"{MAX_FILE_BYTES} bytes ({MAX_FILE_BYTES >> 20} MiB)"
        raise InvalidOption(f"The tenants file {path} may be at most {limit}, got {size_bytes}")
    return data


def _table_in(text: str, reserved: Mapping[bytes, str]) -> TenantTable:
    try:
        return _table(parse(text), reserved)
    except _Fault as fault:
        other = "" if fault.other is None else f" {line_of(text, fault.other)}"
        raise BadLine(line_of(text, fault.place), f"{fault}{other}") from None


def _table(document: dict[str, Any], reserved: Mapping[bytes, str]) -> TenantTable:
    table: dict[bytes, Tenant] = {}
    places: dict[bytes, Place] = {}
    for name, settings in _entries(document):
        tenant = _tenant(name, settings)
        key, place = _key(("tenants", name), settings)
        if key in reserved:
            raise _Fault(place, f"this key is also {reserved[key]}; a tenant needs its own")
        if key in table:
            raise _Fault(place, "another tenant has the same key, on line", other=places[key])
        table[key], places[key] = tenant, place
    return table


def _entries(document: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, value in document.items():
        if name != "tenants" or not isinstance(value, dict):
            raise _Fault((name,), f"this is not a tenant: {_FORM}")
    if not (tenants := document.get("tenants")):
        raise _Fault(("tenants",), f"there are no tenants: {_FORM}")
    for number, (name, settings) in enumerate(tenants.items()):
        if number == MAX_TENANTS:
            reason = f"there may be at most {MAX_TENANTS} tenants, got {len(tenants)}"
            raise _Fault(("tenants", name), reason)
        if not isinstance(settings, dict):
            raise _Fault(("tenants", name), f"this is not a tenant: {_FORM}")
        yield name, settings


def _tenant(name: str, settings: dict[str, Any]) -> Tenant:
    for setting, value in settings.items():
        if setting not in _SETTINGS:
            raise _Fault(("tenants", name, setting), _unknown(setting, value))
    try:
        return Tenant(name, settings.get("max_requests"), settings.get("max_cache_share"))
    except InvalidRequest as error:
        if error.param in _SETTINGS:
            raise _Fault(("tenants", name, error.param), str(error)) from None
        raise _Fault(("tenants", name), f"the name of a {error}") from None


def _unknown(setting: str, value: object) -> str:
    if isinstance(value, dict):
        return 'a tenant holds no tables; quote a name that has a dot, as in [tenants."a.b"]'
    if close := difflib.get_close_matches(setting.lower(), _SETTINGS, 1):
        return f"unknown setting; did you mean {close[0]}?"
    return f"unknown setting; a tenant has {', '.join(_SETTINGS)}"


def _key(tenant: Place, settings: dict[str, Any]) -> tuple[bytes, Place]:
    """Its digest, and where it stands."""
    given = [setting for setting in settings if setting in ("key", "key_sha256")]
    if not given:
        raise _Fault(tenant, "this tenant needs key or key_sha256")
    place, value = (*tenant, given[-1]), settings[given[-1]]
    if len(given) > 1:
        raise _Fault(place, "give key or key_sha256, not both")
    if not isinstance(value, str):
        raise _Fault(place, f"{given[0]} must be text in quotes")
    if given == ["key"]:
        try:
            return digest(Secret().check(value)), place
        except ValueError as error:
            raise _Fault(place, f"key {error}") from None
    if not re.fullmatch(r"[0-9a-fA-F]{64}", value):
        raise _Fault(place, "key_sha256 must be 64 hexadecimal digits")
    if bytes.fromhex(value) in (digest(""), digest("\n")):  # as an unset shell variable gives
        raise _Fault(place, "key_sha256 is the digest of an empty key")
    return bytes.fromhex(value), place
