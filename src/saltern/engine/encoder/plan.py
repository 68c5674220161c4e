"""Sets an encoder's limits, and refuses at start-up what would not fit."""

import logging
from dataclasses import dataclass

from saltern.backends.encoding import EncoderBackend, EncoderCapacity
from saltern.contracts.encoding import EncodeLimits
from saltern.contracts.errors import InvalidOption
from saltern.contracts.option_kinds import format_size
from saltern.contracts.options import EngineOptions
from saltern.models.encoder import Encoder

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderPlan:
    limits: EncodeLimits
    capacity: EncoderCapacity
    weight_bytes: int
    scratch_bytes: int


def plan_encoder(
    backend: EncoderBackend, model: Encoder, options: EngineOptions, *, usable_bytes: int
) -> EncoderPlan:
    """Raises InvalidOption, with the numbers and the remedy."""
    limits = _limits(model, options)
    capacity = EncoderCapacity(max_inputs=limits.max_batch_size, max_rows=limits.max_num_tokens)
    weight_bytes, scratch_bytes = backend.footprint.weight_bytes, backend.scratch_bytes(capacity)
    if weight_bytes + scratch_bytes > usable_bytes:
        remedy = "Lower --max-num-batched-tokens, --max-num-seqs or --max-model-len"
        raise InvalidOption(
            f"The model needs {format_size(weight_bytes + scratch_bytes)} of memory "
            f"({format_size(weight_bytes)} of weights and {format_size(scratch_bytes)} of "
            f"scratch), but there is only {format_size(usable_bytes)}. "
            f"{remedy if weight_bytes < usable_bytes else 'Use a smaller model'}, "
            "or allow more memory."
        )
    return EncoderPlan(
        limits=limits, capacity=capacity, weight_bytes=weight_bytes, scratch_bytes=scratch_bytes
    )


def _limits(model: Encoder, options: EngineOptions) -> EncodeLimits:
    """An input is computed whole, so a step must hold the longest."""
    length, tokens = options.max_model_len or model.max_seq_length, options.max_num_batched_tokens
    if length > model.max_positions:
        raise InvalidOption(
            f"--max-model-len is {length}, but the model has only {model.max_positions} "
            "positions. Lower it, or leave it unset."
        )
    if tokens == EngineOptions().max_num_batched_tokens:
        tokens = max(tokens, length)
    elif tokens < length and options.max_model_len:
        raise InvalidOption(
            f"--max-num-batched-tokens is {tokens}, but an encoder computes each input whole, and "
            f"--max-model-len is {length}. Raise the first, or lower the second."
        )
    elif tokens < length:
        logger.warning(
            "The longest input is cut from the model's %d tokens to %d, to fit one step. "
            "Set --max-num-batched-tokens or --max-model-len to change that.",
            length,
            tokens,
        )
        length = tokens
    return EncodeLimits(
        max_batch_size=options.max_num_seqs, max_num_tokens=tokens, max_seq_len=length
    )
