"""What a router knows of each engine's prefix cache.

A block's key is a hash of its namespace and of every token and extra up to its end. It is Python's
own hash, which is fast and differs in each process. A collision can only misplace a request: the
engine compares digests of its own.
"""

import time
from array import array
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Sequence
from typing import Self

from saltern.contracts.adapters import Adapter
from saltern.contracts.block_extras import Extras, Mark, extras_of, mark_of
from saltern.contracts.kv_events import Change, Created, Removed, Stored
from saltern.contracts.media import MediaShape
from saltern.contracts.request import Request
from saltern.contracts.tenancy import Namespace

EVENT_DELAY_S = 1.0
"""How long after a request's end its prompt is still taken as cached, without any event."""

_TOKEN_BYTES = array("i").itemsize


class Prompt:
    """A prompt's keys. They are computed once for each block size in the fleet."""

    def __init__(
        self,
        tokens: Sequence[int],
        namespace: Namespace,
        adapter: Adapter | None = None,
        marks: Sequence[Mark] = (),
    ) -> None:
        self.length = len(tokens)
        self._adapter, self._marks = adapter, marks
        self._root = hash(namespace)
        self._keys: dict[int, list[int]] = {}
        try:
            self._packed = array("i", tokens).tobytes()
        except (OverflowError, TypeError):  # the engine will refuse it, and say why
            self._packed = b""

    @classmethod
    def of(cls, request: Request, shape: MediaShape | None) -> Self:
        """It hashes the request's tiles, which takes about a millisecond a megabyte."""
        tile_tokens = 1 if shape is None else shape.tile_tokens
        placed = all(
            media.tiles and all(0 <= tile.start < len(request.prompt) for tile in media.tiles)
            for media in request.media
        )
        # The engine will refuse others, and say why.
        marks = [mark_of(media, tile_tokens) for media in request.media] if placed else []
        return cls(request.prompt, request.namespace, request.adapter, marks)

    def keys(self, block_size: int) -> list[int]:
        if block_size not in self._keys:
            adapter, marks, extras = self._adapter, self._marks, []
            if block_size and (adapter or marks):
                starts = range(0, self.length, block_size)
                extras = [extras_of(adapter, marks, start, block_size) for start in starts]
            self._keys[block_size] = _chain(self._root, self._packed, block_size, extras)
        return self._keys[block_size]


class CacheView:
    """One engine's blocks: those of its events, and those of the prompts just sent to it.

    Without the latter, requests that arrive together with one prefix would scatter.
    """

    def __init__(self, block_size: int) -> None:
        """A size of 0 is unknown, and is then learned from the first block."""
        self.block_size = block_size
        self._keys: dict[int, int] = {}  # by the engine's own hash
        self._stored: set[int] = set()
        self._expected = Counter[int]()
        self._ended: deque[tuple[float, list[int]]] = deque()

    def __len__(self) -> int:
        return len(self._keys)

    def apply(self, change: Change) -> None:
        """A block counts at any level, since reading it from disk beats computing it."""
        match change:
            case Created():
                self._keys, self._stored = {}, set()
            case Stored() if change.hashes:
                self._store(change)
            case Removed():
                for block in change.hashes:
                    if (key := self._keys.pop(block, None)) is not None:
                        self._stored.discard(key)

    def cached_tokens(self, prompt: Prompt) -> int:
        """A block is never held without its parent, so a binary search finds the last."""
        self._forget_ended()
        keys, stored, expected = prompt.keys(self.block_size), self._stored, self._expected
        if not keys or not (keys[0] in stored or keys[0] in expected):
            return 0
        blocks = bisect_left(keys, True, 1, key=lambda k: k not in stored and k not in expected)
        return blocks * self.block_size

    def expect(self, prompt: Prompt) -> list[int]:
        """Count a prompt as cached. Give the result to `settle` when its request has ended."""
        self._forget_ended()
        keys = prompt.keys(self.block_size)
        self._expected.update(keys)
        return keys

    def settle(self, keys: list[int], *, computed: bool) -> None:
        if computed:
            self._ended.append((time.monotonic() + EVENT_DELAY_S, keys))
        else:
            self._forget(keys)

    def _store(self, chain: Stored) -> None:
        root = chain.parent_hash is None
        parent = hash(chain.namespace) if root else self._keys.get(chain.parent_hash or 0)
        size = len(chain.packed_tokens) // len(chain.hashes) // _TOKEN_BYTES
        self.block_size = self.block_size or size
        if parent is not None and size == self.block_size:
            keys = _chain(parent, chain.packed_tokens, size, chain.extras)
            self._keys.update(zip(chain.hashes, keys, strict=False))
            self._stored.update(keys)

    def _forget_ended(self) -> None:
        while self._ended and self._ended[0][0] <= time.monotonic():
            self._forget(self._ended.popleft()[1])

    def _forget(self, keys: list[int]) -> None:
        expected = self._expected
        for key in keys:
            if count := expected.pop(key) - 1:
                expected[key] = count


def _chain(
    key: int, packed_tokens: bytes, block_size: int, extras: Sequence[Extras | None]
) -> list[int]:
    if not (step := block_size * _TOKEN_BYTES):
        return []
    starts = range(0, len(packed_tokens) - step + 1, step)
    if not extras:
        return [key := hash((key, packed_tokens[at : at + step])) for at in starts]
    tails = (b"" if each is None else each.key for each in extras)
    pairs = zip(starts, tails, strict=False)
    return [key := hash((key, packed_tokens[at : at + step] + tail)) for at, tail in pairs]
