"""Seals a namespace's tenant and salt, so that events can name it after a restart.

The key is kept outside the folder. A label is masked by a stream that belongs to its root hash, so
no stream ever masks two different texts, and that hash is what authenticates it.
"""

import contextlib
import hashlib
import os
import secrets
import struct
from functools import partial
from pathlib import Path

import numpy as np

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_SALT_CHARACTERS, MAX_TENANT_CHARACTERS
from saltern.contracts.tenancy import Namespace
from saltern.engine.kv.hashing import root_hash

_KEY_BYTES = 32
_LABEL = struct.Struct(f"<HH{4 * MAX_TENANT_CHARACTERS}s{4 * MAX_SALT_CHARACTERS}s")

LABEL_BYTES = _LABEL.size


def load_key(path: Path) -> bytes:
    """Read the key, or make it. One that cannot be kept serves until the engine stops."""
    key = secrets.token_bytes(_KEY_BYTES)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b", 0, opener=partial(os.open, mode=0o600)) as file:
            if os.fstat(file.fileno()).st_size < _KEY_BYTES:
                file.write(key)  # of two engines that append at once, both read the first's
            key = (os.pread(file.fileno(), _KEY_BYTES, 0) + key)[:_KEY_BYTES]
    return key


def seal(namespace: Namespace, key: bytes) -> bytes:
    tenant, salt = (namespace.tenant or "").encode(), (namespace.cache_salt or "").encode()
    return _mask(_LABEL.pack(len(tenant), len(salt), tenant, salt), root_hash(namespace), key)


def unseal(label: bytes, root: bytes, key: bytes) -> Namespace | None:
    """None if the label is damaged, or of another key."""
    if len(label) != LABEL_BYTES:
        return None
    tenant_bytes, salt_bytes, tenant, salt = _LABEL.unpack(_mask(label, root, key))
    try:
        namespace = Namespace(
            tenant=tenant[:tenant_bytes].decode() or None,
            cache_salt=salt[:salt_bytes].decode() or None,
        )
    except (UnicodeDecodeError, InvalidRequest):
        return None
    return namespace if root_hash(namespace) == root else None


def _mask(data: bytes, root: bytes, key: bytes) -> bytes:
    stream = hashlib.shake_256(key + root).digest(len(data))
    return (np.frombuffer(data, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()
