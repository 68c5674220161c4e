"""How much of a GPU's memory may be planned for, and what to say when it runs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from saltern.contracts.errors import InvalidOption, OutOfMemory
from saltern.contracts.option_kinds import format_size

_LEAST_RESERVE_BYTES = 1024**3
_RESERVE_SHARE = 0.05

_Phase = Literal["loading the weights", "allocating the KV cache", "warming up", "running a step"]
_SHRINK = "Lower --kv-cache-size, --max-num-batched-tokens or --max-num-seqs"
_UPDATES = " An update of the weights needs room for two engines, unless the engine is asleep."
_REMEDIES: dict[_Phase, str] = {
    "loading the weights": "Use a smaller model or --device cpu",
    "allocating the KV cache": "Lower --kv-cache-size",
    "warming up": _SHRINK,
    "running a step": _SHRINK,
}


def usable_device_bytes() -> int:
    """The free memory, less a reserve for compiled kernels, graphs and fragments.

    What this process holds counts as free, so that planning again gives the same plan.
    """
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    reserve_bytes = max(_LEAST_RESERVE_BYTES, int(_RESERVE_SHARE * total_bytes))
    return max(0, free_bytes + torch.cuda.memory_reserved() - reserve_bytes)


@contextmanager
def explaining_shortage(phase: _Phase, device: torch.device) -> Iterator[None]:
    """Turn running out of device memory into OutOfMemory in a step, and else InvalidOption."""
    try:
        yield
    except RuntimeError as error:
        # torch's allocator has a class for it. The driver's errors, from a graph's instantiation
        # or a kernel that Triton loads, have only their words.
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
            raise
        kind = OutOfMemory if phase == "running a step" else InvalidOption
        held = format_size(torch.cuda.memory_reserved(device)) if device.type == "cuda" else "none"
        raise kind(
            f"The GPU ran out of memory while {phase} (this engine holds {held} of it). "
            f"{_REMEDIES[phase]}, or stop other programs that use the GPU: nvidia-smi lists them."
            + (_UPDATES if phase in ("loading the weights", "allocating the KV cache") else "")
        ) from error
