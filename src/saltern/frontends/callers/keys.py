"""Who is calling, as their key says. It knows no protocol, and keeps only digests."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from saltern.contracts.tenancy import Tenant

TenantTable = Mapping[bytes, Tenant]
"""Each tenant, by the SHA-256 of its key."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    known: bool = False  # it has one of the server's keys
    admin: bool = False
    tenant: Tenant | None = None


def digest(key: str | bytes) -> bytes:
    data = key.encode(errors="surrogateescape") if isinstance(key, str) else key
    return hashlib.sha256(data).digest()


class Keyring:
    def __init__(
        self,
        *,
        api_key: str | None,
        admin_key: str | None,
        tenants: Callable[[], TenantTable] | None,
    ) -> None:
        """`tenants` gives the table in force, and is asked for every request."""
        self.key_needed = api_key is not None or tenants is not None  # for ordinary calls
        self.empty = not self.key_needed and admin_key is None
        self._api = None if api_key is None else digest(api_key)
        self._admin = None if admin_key is None else digest(admin_key)
        self._tenants = tenants

    def identify(self, offers: Iterable[bytes]) -> Caller:
        """Clients may send a placeholder beside the real key, so a wrong offer does no harm.

        The first tenant's key decides the tenant. Only digests are compared, so the time that
        this takes says nothing about a key.
        """
        digests = [digest(offer) for offer in offers if offer]
        table = self._tenants() if self._tenants else {}
        tenant = next((table[each] for each in digests if each in table), None)
        admin = self._admin in digests
        known = admin or tenant is not None or self._api in digests
        return Caller(known=known, admin=admin, tenant=tenant)
