"""A pytest plugin that runs one tier's tests on the sanitized library named by SANITIZED_KERNELS.

AddressSanitizer guards only what comes from malloc, and the backend carves its buffers and weights
out of a few large mappings. So here each of them gets an allocation of its own.
"""

import ctypes
import itertools
import os
import weakref
from pathlib import Path

import numpy as np

from saltern.backends.cpu import adapters, library, plan, runtime

KERNELS = Path(os.environ["SANITIZED_KERNELS"])
TIER = KERNELS.stem.removeprefix("kernels-")
OVERREAD_BYTES = 64  # the plan lets a kernel load, then mask, one vector past a buffer

libc = ctypes.CDLL(None)
installed_path, bind_to_mappings = library.kernels_path, plan.Plan.bind


class Allocation:
    def __init__(self, size_bytes):
        pointer = ctypes.c_void_p()
        assert libc.posix_memalign(ctypes.byref(pointer), 4096, ctypes.c_size_t(size_bytes)) == 0
        self.address = ctypes.memset(pointer, 0, size_bytes)
        memory = (ctypes.c_uint8 * size_bytes).from_address(self.address)
        self.bytes = np.frombuffer(memory, np.uint8)
        weakref.finalize(memory, libc.free, pointer)

    def release(self):
        self.bytes.fill(0)


def bind_apart(self, layout, buffers, weights):
    calls = bind_to_mappings(self, layout, buffers, weights)
    kernels, moved = library.load_kernels(TIER), {}

    sizes = [weight.size_bytes(kernels) for weight in self.weights]
    for start, size_bytes in zip(itertools.accumulate(sizes, initial=weights), sizes, strict=False):
        moved[start] = Allocation(size_bytes)
        ctypes.memmove(moved[start].address, start, size_bytes)
    starts = sorted(set(layout.offsets.values()))
    for start, stop in itertools.pairwise([*starts, layout.size_bytes]):
        moved[buffers + start] = Allocation(min(stop + OVERREAD_BYTES, layout.size_bytes) - start)

    pointers = ("out", "source", "add", "matrix", "vector", "query_norm", "key_norm")
    assert moved.keys() <= {getattr(call, name) for call in calls for name in pointers}
    for call, name in itertools.product(calls, pointers):
        if (allocation := moved.get(getattr(call, name))) is not None:
            setattr(call, name, allocation.address)
    calls.allocations = moved  # they live as long as the calls do
    return calls


def lay_out_apart(arrays):
    allocations = [Allocation(array.nbytes) for array in arrays]
    for allocation, array in zip(allocations, arrays, strict=True):
        allocation.bytes[:] = array.ravel().view(np.uint8)
    return allocations, [allocation.address for allocation in allocations]


def install():
    os.environ["SALTERN_CPU_TIER"] = TIER
    library.kernels_path = lambda tier: KERNELS if tier == TIER else installed_path(tier)
    runtime.zeroed_pages = Allocation
    plan.Plan.bind = bind_apart
    adapters.lay_out = lay_out_apart


def pytest_collection_modifyitems(items):
    def tier_of(item):
        return item.callspec.params.get("tier", TIER) if hasattr(item, "callspec") else TIER

    items[:] = [item for item in items if tier_of(item) == TIER]


install()
