"""A backend with no arithmetic, which checks every key that a step reads."""

import zlib
from array import array
from functools import lru_cache
from itertools import accumulate

from saltern.backends.runner import Footprint
from saltern.contracts.request import TokenScore


class Proofreader:
    """A token's key is a checksum of its prefix. It has two tokens, so guesses can be right."""

    fingerprint = "proofreader"
    media_encoder = None

    def __init__(self, window, *, hybrid):
        self.footprint = Footprint(
            backend="script",
            cpu_tier="scalar",
            threads=1,
            weight_bytes=0,
            kv_bytes_per_token=4 * hybrid,
            window_bytes_per_token=4,
            window=window,
        )

    def scratch_bytes(self, capacity):
        return 0

    def load(self, capacity, progress):
        self.capacity, size = capacity, capacity.block_size
        ordinary = size * bool(self.footprint.kv_bytes_per_token)
        sizes = [ordinary] * capacity.blocks + [size] * capacity.window_blocks
        self.keys = [array("I", [0]) * each for each in sizes]
        return self

    def forward(self, slices):
        size, reads, self.rows = self.capacity.block_size, [], []
        for s in slices:
            keys = array("I")
            for start in range(0, s.stop, size):
                keys += _keys(keys[-1] if start else 1, tuple(s.tokens[start : start + size]))
            self.rows += keys[s.stop - s.wanted : s.stop]
            first = max(0, s.start + 1 - self.footprint.window)
            seen = s.window_blocks[first // size : (s.stop - 1) // size + 1]
            assert min(seen) >= self.capacity.blocks > max(s.blocks)
            layers = [(s.window_blocks, first), (s.blocks, 0)]
            for table, start in layers[: 1 + bool(self.footprint.kv_bytes_per_token)]:
                for position in range(s.start, s.stop):
                    self.keys[table[position // size]][position % size] = keys[position]
                reads.append((table, start, keys[start : s.stop]))
        for table, start, keys in reads:
            found = array("I", b"".join([self.keys[block] for block in table[start // size :]]))
            assert found[start % size :][: len(keys)] == keys

    def sample(self, draws):
        noise = [_chain(self.rows[d.row], d.choice) >> 8 for d in draws]
        return [300 + (each % 5 == 0) for each in noise]

    def score(self, scores):
        return [TokenScore(s.token, -float(self.rows[s.row]), 1, ()) for s in scores]

    def copy_block(self, source, target):
        self.keys[target][:] = self.keys[source]

    def read_block(self, block, into):
        memoryview(into)[:] = self.keys[block].tobytes()

    def write_block(self, block, data):
        assert len(data) == 4 * len(self.keys[block])
        self.keys[block] = array("I", bytes(data))

    def close(self):
        pass


@lru_cache(1024)
def _keys(key, tokens):
    return array("I", accumulate(tokens, _chain, initial=key))[1:]


def _chain(key, token):
    return zlib.crc32(token.to_bytes(4, "little"), key)
