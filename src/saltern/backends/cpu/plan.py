"""Gives recorded calls their places in memory."""

import ctypes
import hashlib
import itertools
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from saltern.backends.cpu import abi
from saltern.backends.cpu.calls import Buffer
from saltern.backends.cpu.recorder import Recorder
from saltern.backends.cpu.weights import Weight
from saltern.backends.ops import Gather, Rope
from saltern.backends.runner import Capacity

_OVERREAD_BYTES = 64  # a kernel may load, then mask, one vector past a buffer's end


@dataclass(frozen=True, slots=True)
class BufferLayout:
    offsets: Mapping[Buffer, int]
    size_bytes: int


class Plan:
    def __init__(self, recorder: Recorder, kernels: ctypes.CDLL) -> None:
        self.calls = recorder.calls
        self._layers = recorder.layers
        self._vocab_size, self._token_types = recorder.vocab_size, recorder.token_types
        self._positions, self._routing = recorder.positions, recorder.routing
        self._memory, self._tier = recorder.memory, recorder.precision.tier
        self.weights = list(dict.fromkeys(w for call in self.calls for w in call.weights))
        sizes = (weight.size_bytes(kernels) for weight in self.weights)
        *offsets, self.weight_bytes = itertools.accumulate(sizes, initial=0)
        self._weight_offsets: dict[Weight, int] = dict(zip(self.weights, offsets, strict=True))
        self._frequencies = {
            rope: (ctypes.c_float * len(rope.frequencies))(*rope.frequencies)
            for rope in dict.fromkeys(layer.rope for layer in self._layers if layer.rope)
        }
        gathers = (call.vector for call in self.calls if isinstance(call.vector, Gather))
        self._taps = {each: array("i", itertools.chain(*each.taps)) for each in gathers}

    def shape(self, threads: int, capacity: Capacity | None = None) -> abi.Shape:
        attention, positions = self._layers[0], self._positions
        windows = [call.window for call in self.calls if call.window]
        shape = abi.Shape(
            threads=threads,
            vocab_size=self._vocab_size,
            max_inputs=max(call.matrix.inputs for call in self.calls if call.matrix),
            layers=len(self._layers) - len(windows) if attention.causal else 0,  # of the KV cache
            window_layers=len(windows),
            window=max(windows, default=0),
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_dim=attention.head_dim,
            bidirectional=not attention.causal,
            token_types=self._token_types,
            learned_positions=positions.table.shape[0] if positions else 0,
            first_position=positions.first if positions else 0,
            tower=self.calls[0].op == abi.Op.INPUT,
        )
        if self._routing:
            shape.experts, shape.chosen, shape.renormalize = self._routing
        if self._memory:
            shape.memory_positions, shape.memory_rows = self._memory.positions, self._memory.rows
        if capacity:
            shape.max_slices, shape.max_rows = capacity.max_slices, capacity.max_rows
            shape.max_wanted = capacity.max_wanted
            shape.block_size, shape.blocks = capacity.block_size, capacity.blocks
            shape.window_blocks = capacity.window_blocks
        return shape

    def buffers(self, capacity: Capacity) -> BufferLayout:
        """A buffer's memory passes to a later one of the same size, once its last reader ran."""
        last_reader = {read: call for call in self.calls for read in (call.source, call.add)}
        free: defaultdict[int, list[int]] = defaultdict(list)
        offsets: dict[Buffer, int] = {}
        sizes: dict[Buffer, int] = {}
        total_bytes = 0

        for call in self.calls:
            out = call.out
            rows = call.rows or (capacity.max_wanted if out.wanted_only else capacity.max_rows)
            size = sizes[out] = 4 * rows * out.fan * abi.padded(out.width)
            if not free[size]:
                free[size].append(total_bytes)
                total_bytes += size
            offsets[call.out] = free[size].pop()
            for read in dict.fromkeys((call.source, call.add)):
                if read and last_reader[read] is call:
                    free[sizes[read]].append(offsets[read])
        return BufferLayout(offsets, total_bytes + _OVERREAD_BYTES)

    def bind(self, layout: BufferLayout, buffers: int, weights: int) -> ctypes.Array[abi.Call]:
        """Make the native calls, given two base addresses. They borrow memory from this plan."""

        def address(part: Buffer | Weight | Rope | Gather | None) -> int | None:
            if isinstance(part, Buffer):
                return buffers + layout.offsets[part]
            if isinstance(part, Rope):
                return ctypes.addressof(self._frequencies[part])
            if isinstance(part, Gather):
                return self._taps[part].buffer_info()[0]
            return None if part is None else weights + self._weight_offsets[part]

        calls = [
            abi.Call(
                *map(address, (call.out, call.source, call.add, call.matrix, call.vector)),
                *map(address, (call.query_norm, call.key_norm)),
                op=call.op,
                format=call.matrix.format if call.matrix else 0,
                in_width=call.source.width if call.source else 0,
                out_width=call.out.width,
                add_width=call.add.width if call.add else 0,
                wanted_only=call.out.wanted_only,
                layer=call.layer,
                window=call.window,
                variant=call.variant,
                rows=call.rows,
                epsilon=call.epsilon,
                scale=call.scale,
                limit=call.limit,
            )
            for call in self.calls
        ]
        return (abi.Call * len(calls))(*calls)

    def fingerprint(self, weights_digest: bytes) -> str:
        """Covers all that decides a result's bits, and nothing that does not."""
        numbers = {call.out: number for number, call in enumerate(self.calls)}
        structure = [
            (
                (int(call.op), call.out.width, call.window, call.epsilon)
                + ((call.variant,) if call.variant else ())
                + ((call.scale, call.limit) if (call.scale, call.limit) != (1, 0) else ()),
                [numbers[read] for read in (call.source, call.add) if read],
                [self._weight_offsets[weight] for weight in call.weights],
                int(call.matrix.format) if call.matrix else None,
            )
            for call in self.calls
        ]
        frequencies = [bytes(values) for values in self._frequencies.values()]
        facts: tuple[object, ...] = (abi.ARITHMETIC_VERSION, weights_digest, structure, frequencies)
        head_dim = self._layers[0].head_dim
        if self._positions:
            facts += (head_dim, self._positions.first)
        elif all(2 * len(rope.frequencies) != head_dim for rope in self._frequencies):
            facts += (head_dim, "unrotated")  # since no frequencies imply the size of a head
        facts += self._routing or ()
        if rows := self.calls[0].rows:
            facts += (rows, list(self._taps))
        formats = {call.matrix.format for call in self.calls if call.matrix}
        if self._tier == "amx" and abi.Format.BF16_DOT in formats:
            facts += (self._tier,)  # whose tiles round otherwise than the vector instruction
        return "fp_" + hashlib.sha256(repr(facts).encode()).hexdigest()[:20]
