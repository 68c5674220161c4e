"""Copies between host and device that do not wait for work queued later."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch


def staged(values: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """Return a host tensor from which `device` can copy without the host waiting."""
    host = torch.from_numpy(values)
    # torch reuses pinned memory only once the copy from it has run.
    return host.pin_memory() if device.type == "cuda" else host


def send(values: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """On the CPU the result shares the memory of `values`."""
    return staged(values, device).to(device, non_blocking=True)


class Fetch:
    """A copy to the host, queued now and awaited later."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host, self._done = tensor, None
        if tensor.is_cuda:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            self._host.copy_(tensor, non_blocking=True)
            self._done = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> npt.NDArray[Any]:
        if self._done is not None:
            self._done.synchronize()
        return np.asarray(self._host.numpy())
