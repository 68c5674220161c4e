"""Names a block by a SHA-256 chain over its namespace, and every token and extra up to its end.

The disk tier's files go by these names, so a change here needs a new format version there.
"""

from __future__ import annotations

import hashlib
from array import array

from saltern.contracts.block_extras import Extras
from saltern.contracts.tenancy import Namespace


def root_hash(namespace: Namespace) -> bytes:
    """Return the hash that a namespace's chains start from."""
    parts = (_delimited(namespace.tenant), _delimited(namespace.cache_salt))
    return hashlib.sha256(b"\x01" + b"".join(parts)).digest()


def block_hash(parent: bytes, tokens: array[int], extras: Extras | None) -> bytes:
    if extras is None:
        return hashlib.sha256(b"\x02" + parent + tokens.tobytes()).digest()
    return hashlib.sha256(b"\x03" + parent + tokens.tobytes() + extras.key).digest()


def event_hash(digest: bytes) -> int:
    """The short form that events carry. The cache itself always compares whole digests."""
    return int.from_bytes(digest[:8], "little")


def _delimited(text: str | None) -> bytes:
    data = (text or "").encode()  # neither part of a namespace can be empty
    return len(data).to_bytes(8, "little") + data
