"""Where a remote engine is, and what it takes to be let in."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from saltern.contracts.errors import InvalidOption

_ADDRESS = re.compile(r"(?:(grpcs?)://)?([A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})/?")


@dataclass(frozen=True, slots=True, kw_only=True)
class Target:
    authority: str  # host:port
    tls: bool
    key: str | None = field(repr=False)
    roots: bytes | None = field(repr=False)  # PEM; None means the usual public authorities

    @property
    def address(self) -> str:
        return f"grpcs://{self.authority}" if self.tls else self.authority

    @classmethod
    def parse(cls, address: str, *, key: str | None, ca_file: Path | None) -> "Target":
        """Raises InvalidOption. `ca_file` concerns only an address that asks for TLS."""
        found = _ADDRESS.fullmatch(address)
        if found is None or not 0 < int(found[3]) < 2**16:
            raise InvalidOption(
                "An engine's address must be HOST:PORT, or grpcs://HOST:PORT for TLS, with the "
                f"port of its --grpc-port. Got {address[:200]!a}."
            )
        if key is not None and not (key.isascii() and key.isprintable()):
            raise InvalidOption("A key that is sent over gRPC must be printable ASCII.")
        tls = found[1] == "grpcs"
        roots = _read_roots(ca_file) if tls and ca_file is not None else None
        return cls(authority=f"{found[2].lower()}:{int(found[3])}", tls=tls, key=key, roots=roots)


def _read_roots(path: Path) -> bytes:
    try:
        # gRPC would only fail each handshake, and not say why.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        return path.read_bytes()
    except OSError as error:
        raise InvalidOption(f"Cannot read certificates from {path}: {error}.") from None
