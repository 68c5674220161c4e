"""How the tenants get from the launcher, which alone reads their file, to every frontend.

The last good table lies in the private directory, as digests, and a frontend looks for a newer
one at each request. So the launcher never waits for a frontend, and once a reload is logged no
frontend takes an old key.
"""

import dataclasses
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

from saltern.contracts.errors import SalternError
from saltern.contracts.options import ServerOptions
from saltern.contracts.tenancy import Tenant
from saltern.frontends.callers.keys import TenantTable
from saltern.frontends.callers.tenants_file import TenantsFile
from saltern.launch.processes.directory import Directory

logger = logging.getLogger(__name__)


def publish_tenants(options: ServerOptions, directory: Directory) -> None:
    """Read the file, and put its tenants in force. After an error, nothing has changed."""
    assert options.tenants is not None
    file = TenantsFile(options.tenants, api_key=options.api_key, admin_key=options.admin_key)
    rows = {key.hex(): dataclasses.astuple(tenant) for key, tenant in file.table().items()}
    draft = directory.tenants.with_suffix(".new")
    try:
        draft.write_text(json.dumps(rows))
        draft.replace(directory.tenants)
    except OSError as error:
        raise directory.unusable(error) from None
    fields = {"tenants": len(rows)}
    logger.info("Loaded %s: tenants %d.", options.tenants, len(rows), extra={"fields": fields})


def reload_tenants(options: ServerOptions, directory: Directory) -> None:
    try:
        publish_tenants(options, directory)
    except SalternError as error:
        logger.error("The tenants were not reloaded, and the old ones stay in force. %s", error)


class PublishedTenants:
    """A frontend's side."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # It stays open, so that no later file can take its inode and pass for it.
        self._file = path.open("rb")
        self._read()

    def table(self) -> TenantTable:
        with suppress(FileNotFoundError):  # the server is ending
            if not os.path.samestat(self._path.stat(), self._identity):
                self._follow()
        return self._table

    def _follow(self) -> None:
        self._file.close()
        self._file = self._path.open("rb")  # closing first leaves a descriptor free for this
        self._read()

    def _read(self) -> None:
        rows = json.load(self._file)
        self._table = {bytes.fromhex(key): Tenant(*row) for key, row in rows.items()}
        self._identity = os.fstat(self._file.fileno())
