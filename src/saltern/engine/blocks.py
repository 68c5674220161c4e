"""The pool of KV blocks: who holds each one, and which prefix it caches."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def root_hash(cache_salt: str | None) -> bytes:
    """Return the hash that a namespace's chains start from."""
    if cache_salt is None:
        return hashlib.sha256(b"\x00").digest()
    salt = cache_salt.encode(errors="surrogatepass")
    return hashlib.sha256(b"\x01" + len(salt).to_bytes(8, "little") + salt).digest()


def block_hash(parent: bytes, tokens: array[int]) -> bytes:
    return hashlib.sha256(b"\x02" + parent + tokens.tobytes()).digest()


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


class BlockPool:
    """Each block is used (held by a sequence), cached (kept for its hash alone) or free."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.used = 0
        self._holders: list[int] = []  # grows as blocks are first handed out
        self._freed: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.total - self.used

    @property
    def cached(self) -> int:
        return len(self._cached)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def allocate(self) -> int:
        """Take an empty block. One that was never used costs memory, so freed ones go first."""
        if self._freed:
            block = self._freed.pop()
        elif len(self._holders) < self.total:
            block = len(self._holders)
            self._holders.append(0)
        else:
            block, _ = self._cached.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        self._holders[block] = 1
        self.used += 1
        return block

    def share(self, blocks: Iterable[int]) -> None:
        """Add a holder to blocks that are used or cached."""
        for block in blocks:
            if self._holders[block] == 0:
                del self._cached[block]
                self.used += 1
            self._holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """Let go of a chain, tail first, so that no block is evicted before its children."""
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                self.used -= 1
                if block in self._hash_of:
                    self._cached[block] = None
                else:
                    self._freed.append(block)

    def publish(self, block: int, digest: bytes) -> int:
        """Offer a full block for reuse. Return the block that answers to this hash from now on."""
        owner = self._block_of.setdefault(digest, block)
        self._hash_of[owner] = digest
        return owner
