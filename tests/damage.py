"""Seeded damage to any bytes, and a bound on what reading them may allocate."""

import tracemalloc
from contextlib import contextmanager

from hypothesis import settings
from hypothesis import strategies as st

# Lengths and counts at their edges, and the widest arrays, maps and strings of msgpack.
_PATCHES = st.binary(max_size=4) | st.sampled_from(
    [
        *(byte * width for byte in (b"\0", b"\x7f", b"\xff") for width in (1, 2, 4, 8)),
        *(head + b"\x0f\xff\xff\xff" for head in (b"\xc6", b"\xdb", b"\xdd", b"\xdf")),
    ]
)


def seeded(examples):
    return settings(derandomize=True, deadline=None, database=None, max_examples=examples)


@st.composite
def damaged(draw, data, start=0, stop=None):
    """`data` with up to three changes between `start` and `stop`, most of which keep its length."""
    data = bytearray(data)
    places = st.integers(start, (stop or len(data)) - 1)
    kinds = st.sampled_from(["overwrite"] * 5 + ["insert", "delete", "cut"])
    for place, kind, patch in draw(
        st.lists(st.tuples(places, kinds, _PATCHES), min_size=1, max_size=3)
    ):
        if kind == "cut":
            del data[place:]
        else:
            end = place if kind == "insert" else place + len(patch)
            data[place:end] = b"" if kind == "delete" else patch
    return bytes(data)


@contextmanager
def allocating_under(size_bytes):
    tracemalloc.start()
    try:
        yield
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < size_bytes
