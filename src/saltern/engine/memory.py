"""Sizes the context and the KV pool, and refuses at start-up what would not fit."""

import logging
from dataclasses import dataclass, replace

from saltern.backends.runner import BLOCK_MULTIPLE, Backend, Capacity
from saltern.contracts.errors import InvalidOption
from saltern.contracts.options import EngineOptions, format_size
from saltern.engine.blocks import blocks_for

logger = logging.getLogger(__name__)

DEFAULT_KV_BYTES = 4 * 1024**3
"""The most that a default pool takes, unless one full context needs more."""

MIN_WANTED = 64
"""Rows of logits per step, however few the slots: a prompt is scored this many tokens at a time."""


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryPlan:
    capacity: Capacity  # its pool holds at least one full context
    max_num_seqs: int
    weight_bytes: int
    kv_cache_bytes: int
    scratch_bytes: int
    usable_bytes: int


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
    plan = MemoryPlan(
        capacity=capacity,
        max_num_seqs=options.max_num_seqs,
        weight_bytes=backend.footprint.weight_bytes,
        kv_cache_bytes=capacity.blocks * _block_bytes(backend, options),
        scratch_bytes=backend.scratch_bytes(capacity),
        usable_bytes=usable_bytes,
    )
    _check_fits(plan, options)
    if capacity.max_model_len < length:
        logger.warning(
            "The context is cut from the model's %d tokens to %d, to fit a KV cache of %s. "
            "Set --kv-cache-size or --max-model-len to change that.",
            length,
            capacity.max_model_len,
            format_size(plan.kv_cache_bytes),
        )
    return plan


def _given_pool(backend: Backend, options: EngineOptions, length: int, size_bytes: int) -> Capacity:
    block_bytes = _block_bytes(backend, options)
    blocks = size_bytes // block_bytes
    tokens = blocks * options.block_size
    least = options.max_model_len or options.block_size
    if tokens < least:
        needed_bytes = blocks_for(least, options.block_size) * block_bytes
        remedy = ", or lower --max-model-len" if options.max_model_len else ""
        raise InvalidOption(
            f"A KV cache of {format_size(size_bytes)} holds {tokens} tokens, "
            f"but one context of {least} needs {format_size(needed_bytes)}. "
            f"Raise --kv-cache-size to {needed_bytes}{remedy}."
        )
    return _capacity(options, min(length, tokens), blocks)


def _default_pool(
    backend: Backend, options: EngineOptions, length: int, usable_bytes: int
) -> Capacity:
    block_bytes = _block_bytes(backend, options)
    while True:
        context = blocks_for(length, options.block_size)
        blocks = min(options.max_num_seqs * context, max(DEFAULT_KV_BYTES // block_bytes, context))
        wish = _capacity(options, length, blocks)
        left_bytes = usable_bytes - backend.footprint.weight_bytes - backend.scratch_bytes(wish)
        affordable = left_bytes // 2 // block_bytes
        if affordable >= context or options.max_model_len or context == 1:
            return replace(wish, blocks=max(context, min(blocks, affordable)))
        # By half at most, since a shorter context also needs less scratch.
        length = max(affordable, context // 2) * options.block_size


def _capacity(options: EngineOptions, length: int, blocks: int) -> Capacity:
    return Capacity(
        max_model_len=length,
        max_slices=options.max_num_seqs,
        max_rows=options.max_num_batched_tokens,
        max_wanted=max(options.max_num_seqs, MIN_WANTED),
        block_size=options.block_size,
        blocks=blocks,
    )


def _check_fits(plan: MemoryPlan, options: EngineOptions) -> None:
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
    raise InvalidOption(
        f"The model needs {format_size(needed_bytes)} of memory "
        f"({format_size(plan.weight_bytes)} of weights, "
        f"{format_size(plan.scratch_bytes)} of scratch "
        f"and {format_size(plan.kv_cache_bytes)} of KV cache), "
        f"but there is only {format_size(plan.usable_bytes)}. {remedy}, or allow more memory."
    )


def _block_bytes(backend: Backend, options: EngineOptions) -> int:
    return backend.footprint.kv_bytes_per_token * options.block_size
