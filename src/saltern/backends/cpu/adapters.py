"""Lays an adapter out for the kernels: a `struct update` for each call of a plan."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from saltern.backends.cpu import abi
from saltern.backends.cpu.calls import RecordedCall
from saltern.backends.cpu.pages import zeroed_pages
from saltern.backends.cpu.plan import Plan
from saltern.backends.cpu.weights import Stack
from saltern.backends.lora import MAX_RANK, Lora, Update

_LANES = 16
_ALIGNMENT = 64
_MAX_PARTS = 3  # of one product

Arrays = dict[str, npt.NDArray[Any]]  # by their fields in `struct update`
Places = Mapping[str, tuple[Update, int]]  # by part: its update, and its first row of `up`


class PackedAdapter:
    def __init__(self, lora: Lora, plan: Plan) -> None:
        products = _places(*lora.updates)
        embedding = _places(lora.embedding) if lora.embedding else {}
        places = {abi.Op.LINEAR: products, abi.Op.GLU: products, abi.Op.EMBED: embedding}
        packed = [_pack(call, places.get(call.op, {})) for call in plan.calls]
        self._memory, addresses = lay_out([each for _, parts in packed for each in parts.values()])
        unused = iter(addresses)
        updates = [
            abi.Update(ranks=ranks, **{field: next(unused) for field in parts})
            for ranks, parts in packed
        ]
        self._updates = (abi.Update * len(updates))(*updates)
        self.address = ctypes.addressof(self._updates)


def lay_out(arrays: Sequence[npt.NDArray[Any]]) -> tuple[object, list[int]]:
    """Copy arrays into one mapping. Return that, and their addresses."""
    sizes = (abi.padded(array.nbytes, _ALIGNMENT) for array in arrays)
    *starts, total_bytes = itertools.accumulate(sizes, initial=0)
    pages = zeroed_pages(total_bytes)
    for array, start in zip(arrays, starts, strict=True):
        pages.bytes[start : start + array.nbytes] = array.ravel().view(np.uint8)
    return pages, [pages.address + start for start in starts]


def _places(*updates: Update) -> Places:
    return {part: (update, first) for update in updates for part, first in update.targets}


def _pack(call: RecordedCall, places: Places) -> tuple[int, Arrays]:
    """The updates of a product's parts lie side by side, as one update with all their ranks."""
    parts = call.matrix.stack.tensors if call.matrix and places else []
    updates = list(dict.fromkeys(places[part.name][0] for part in parts if part.name in places))
    if not (call.matrix and updates):
        return 0, {}
    *firsts, ranks = itertools.accumulate((len(each.scales) for each in updates), initial=0)
    assert ranks <= _MAX_PARTS * MAX_RANK
    down = np.concatenate([update.down for update in updates])
    scales = np.concatenate([update.scales for update in updates])
    if call.op == abi.Op.EMBED:
        up = np.pad(updates[0].up, ((0, -call.out.width % abi.WIDTH_UNIT), (0, 0)))
        return ranks, {"down": down.T, "scales": scales, **_up_panels(up, np.ones(up.shape, bool))}
    spare = -ranks % _LANES
    panels = np.pad(down, ((0, spare), (0, 0))).reshape(-1, _LANES, down.shape[1])
    up, used = _stacked(call.matrix.stack, places, dict(zip(updates, firsts, strict=True)), ranks)
    return ranks, {
        "down": panels.swapaxes(1, 2),
        "scales": np.pad(scales, (0, spare)),
        **_up_panels(up, used),
    }


def _stacked(
    stack: Stack, places: Places, firsts: Mapping[Update, int], ranks: int
) -> tuple[npt.NDArray[np.float16], npt.NDArray[np.bool_]]:
    """Each part's `up` at its rows and ranks, and where those lie."""
    up, used = np.zeros((stack.rows, ranks), np.float16), np.zeros((stack.rows, ranks), bool)
    for number, side in enumerate(stack.sides):
        row = number * stack.rows // len(stack.sides)
        for part in side:
            rows = part.shape[0]
            if part.name in places:
                update, start = places[part.name]
                first = firsts[update]
                block = np.s_[row : row + rows, first : first + len(update.scales)]
                up[block], used[block] = update.up[start : start + rows], True
            row += rows
    return up, used


def _up_panels(up: npt.NDArray[np.float16], used: npt.NDArray[np.bool_]) -> Arrays:
    """A panel keeps only the ranks of its own parts. They lie in the order that strips take."""
    count, ranks = len(up) // _LANES, up.shape[1]
    turns, units = np.arange(count // 2), count // 2
    unit = turns // 2 + turns % 2 * -(-units // 2)
    order = np.stack([unit, unit + units], axis=1).reshape(-1)
    kept = used.reshape(count, _LANES, ranks)[order].max(axis=1)  # a run, since parts are in order
    lengths, begins = kept.sum(axis=1), kept.argmax(axis=1)
    panels = np.zeros(count, [("offset", "u4"), ("begin", "u2"), ("end", "u2")])
    panels["offset"][order] = lengths.cumsum() - lengths
    panels["begin"][order], panels["end"][order] = begins, begins + lengths
    return {"panels": panels, "up": up.reshape(count, _LANES, ranks).swapaxes(1, 2)[order][kept]}
