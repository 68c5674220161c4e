"""Sizes the context and the KV pool, and refuses at start-up what would not fit."""

import logging
from bisect import bisect_right
from dataclasses import dataclass, replace

from saltern.backends.runner import BLOCK_MULTIPLE, Backend, Capacity
from saltern.contracts.errors import InvalidOption
from saltern.contracts.limits import MAX_OPEN_TILE_BYTES
from saltern.contracts.option_kinds import format_size
from saltern.contracts.options import EngineOptions
from saltern.engine.kv.blocks import blocks_for
from saltern.engine.kv.windows import span

logger = logging.getLogger(__name__)

DEFAULT_KV_BYTES = 4 * 1024**3
"""The most that a default pool takes on the CPU, unless one full context needs more."""

MIN_WANTED = 64
"""Rows of logits per step, however few the slots: a prompt is scored this many tokens at a time."""

RECENT_BYTES = 16 * 2**20
"""For the rows of media's last tiles, which every new question needs, and as much for others."""

_LEAST_TILE_BYTES = 64 * 2**20
_FREE_THE_GPU = "stop other programs that use the GPU, or use --device cpu"


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryPlan:
    capacity: Capacity  # its pools hold at least one full context
    max_num_seqs: int
    weight_bytes: int
    kv_cache_bytes: int
    scratch_bytes: int
    usable_bytes: int

    @property
    def left_bytes(self) -> int:
        return self.usable_bytes - self.weight_bytes - self.scratch_bytes - self.kv_cache_bytes

    @property
    def max_tile_bytes(self) -> int:
        """Of the open requests. The scratch of a model with media includes the least.

        Adapters take half of what is left, frontends keep a copy, and tenants may double the total.
        """
        return min(MAX_OPEN_TILE_BYTES, _LEAST_TILE_BYTES + self.left_bytes // 8)


def plan_memory(
    backend: Backend, options: EngineOptions, *, max_positions: int, usable_bytes: int
) -> MemoryPlan:
    """Fill in the defaults. Raises InvalidOption, with the numbers and the remedy."""
    if options.block_size % BLOCK_MULTIPLE:
        raise InvalidOption(
            f"--block-size must be a multiple of {BLOCK_MULTIPLE}, got {options.block_size}."
        )
    length = options.max_model_len or max_positions
    if length > max_positions:
        raise InvalidOption(
            f"--max-model-len is {length}, but the model has only {max_positions} positions. "
            "Lower it, or leave it unset."
        )
    if options.kv_cache_size is None:
        capacity = _default_pool(backend, options, length, usable_bytes)
    else:
        capacity = _given_pool(backend, options, length, options.kv_cache_size)
    if (
        (media := backend.footprint.media)
        and media.leads
        and capacity.max_model_len < max_positions
    ):
        raise _whole_context_needed(backend, options, max_positions)
    plan = MemoryPlan(
        capacity=capacity,
        max_num_seqs=options.max_num_seqs,
        weight_bytes=backend.footprint.weight_bytes,
        kv_cache_bytes=_Prices(backend, options).pool_bytes(
            capacity.blocks, capacity.window_blocks
        ),
        scratch_bytes=_scratch_bytes(backend, capacity),
        usable_bytes=usable_bytes,
    )
    _check_fits(plan, options, on_host=backend.footprint.device == "cpu")
    if capacity.max_model_len < length:
        logger.warning(
            "The context is cut from the model's %d tokens to %d, to fit a KV cache of %s. "
            "Set --kv-cache-size or --max-model-len to change that.",
            length,
            capacity.max_model_len,
            format_size(plan.kv_cache_bytes),
        )
    return plan


def _scratch_bytes(backend: Backend, capacity: Capacity) -> int:
    media_bytes = 2 * RECENT_BYTES + _LEAST_TILE_BYTES if backend.footprint.media else 0
    return backend.scratch_bytes(capacity) + media_bytes


def _whole_context_needed(backend: Backend, options: EngineOptions, length: int) -> InvalidOption:
    needed_bytes = _Prices(backend, options).context_bytes(blocks_for(length, options.block_size))
    if options.max_model_len:
        remedy = "Leave --max-model-len unset"
    elif options.kv_cache_size is not None:
        remedy = f"Raise --kv-cache-size to {needed_bytes}"
    else:
        remedy = "Allow more memory, or use a smaller model"
    return InvalidOption(
        f"A speech recognition model needs its whole context of {length} tokens, which is one "
        f"window of audio and its text, in {format_size(needed_bytes)} of KV cache. {remedy}."
    )


def _given_pool(backend: Backend, options: EngineOptions, length: int, size_bytes: int) -> Capacity:
    prices = _Prices(backend, options)
    tokens = prices.longest(size_bytes, blocks_for(length, options.block_size)) * options.block_size
    least = options.max_model_len or min(length, options.block_size)
    if tokens < least:
        needed_bytes = prices.context_bytes(blocks_for(least, options.block_size))
        remedy = ", or lower --max-model-len" if options.max_model_len else ""
        raise InvalidOption(
            f"A KV cache of {format_size(size_bytes)} holds {tokens} tokens, "
            f"but one context of {least} needs {format_size(needed_bytes)}. "
            f"Raise --kv-cache-size to {needed_bytes}{remedy}."
        )
    return prices.capacity(min(length, tokens), size_bytes)


def _default_pool(
    backend: Backend, options: EngineOptions, length: int, usable_bytes: int
) -> Capacity:
    """On a GPU it takes all that is left. The host's memory is shared, so there it takes half."""
    prices, on_host = _Prices(backend, options), backend.footprint.device == "cpu"
    most_bytes, shares = (DEFAULT_KV_BYTES, 2) if on_host else (usable_bytes, 1)
    while True:
        context = blocks_for(length, options.block_size)
        least_bytes = prices.context_bytes(context)
        wish_bytes = min(options.max_num_seqs * least_bytes, max(most_bytes, least_bytes))
        scratch_bytes = _scratch_bytes(backend, prices.capacity(length, wish_bytes))
        room_bytes = (usable_bytes - backend.footprint.weight_bytes - scratch_bytes) // shares
        if room_bytes >= least_bytes or options.max_model_len or context == 1:
            return prices.capacity(length, max(least_bytes, min(wish_bytes, room_bytes)))
        # By half at most, since a shorter context also needs less scratch.
        length = max(prices.longest(room_bytes, context), context // 2) * options.block_size


class _Prices:
    """What contexts take of the two pools. Lengths in blocks are called contexts here."""

    def __init__(self, backend: Backend, options: EngineOptions) -> None:
        footprint, size = backend.footprint, options.block_size
        self._block_bytes = footprint.kv_bytes_per_token * size
        self._window_bytes = footprint.window_bytes_per_token * size
        self._empty = Capacity(
            max_model_len=0,
            max_slices=options.max_num_seqs,
            max_rows=options.max_num_batched_tokens,
            max_wanted=max(options.max_num_seqs, MIN_WANTED),
            block_size=size,
            blocks=0,
            window=footprint.window,
        )
        self._span = span(self._empty)

    def pool_bytes(self, blocks: int, window_blocks: int) -> int:
        return blocks * self._block_bytes + window_blocks * self._window_bytes

    def context_bytes(self, context: int) -> int:
        return self.pool_bytes(context, min(context, self._span))

    def longest(self, size_bytes: int, most: int) -> int:
        return bisect_right(range(1, most + 1), size_bytes, key=self.context_bytes)

    def capacity(self, length: int, size_bytes: int) -> Capacity:
        """Divide a size that holds one context between the pools.

        The window pool is halfway between the best for short sequences and the best for full
        contexts, so either kind gets at least half of the room that its own division would give.
        """
        context, slots = blocks_for(length, self._empty.block_size), self._empty.max_slices
        window_blocks = run = min(context, self._span)
        if run:
            for_short = size_bytes // self.context_bytes(1)
            for_long = size_bytes * run // self.context_bytes(context)
            # A size that holds a context for every slot suits both, if it is divided that way.
            sure = slots if size_bytes >= slots * self.context_bytes(context) else 1
            most = (size_bytes - self.pool_bytes(sure * context, 0)) // self._window_bytes
            window_blocks = min((for_short + for_long) // 2, most)
        if self._block_bytes:
            blocks = (size_bytes - self.pool_bytes(0, window_blocks)) // self._block_bytes
        else:  # every layer slides, so these only name prefixes
            blocks = min(window_blocks * context // run, slots * context)
            blocks = max(blocks, window_blocks)
        return replace(
            self._empty, max_model_len=length, blocks=blocks, window_blocks=window_blocks
        )


def _check_fits(plan: MemoryPlan, options: EngineOptions, *, on_host: bool) -> None:
    needed_bytes = plan.weight_bytes + plan.scratch_bytes + plan.kv_cache_bytes
    if needed_bytes <= plan.usable_bytes:
        return
    if plan.weight_bytes >= plan.usable_bytes:
        remedy = "Use a smaller model"
    elif plan.weight_bytes + plan.scratch_bytes >= plan.usable_bytes:
        remedy = "Lower --max-num-batched-tokens, --max-num-seqs or --max-model-len"
    elif options.kv_cache_size is not None:
        remedy = "Lower --kv-cache-size"
    else:
        remedy = "Lower --max-model-len"
    memory, more = ("memory", "allow more memory") if on_host else ("GPU memory", _FREE_THE_GPU)
    raise InvalidOption(
        f"The model needs {format_size(needed_bytes)} of {memory} "
        f"({format_size(plan.weight_bytes)} of weights, "
        f"{format_size(plan.scratch_bytes)} of scratch "
        f"and {format_size(plan.kv_cache_bytes)} of KV cache), "
        f"but there is only {format_size(plan.usable_bytes)}. {remedy}, or {more}."
    )
