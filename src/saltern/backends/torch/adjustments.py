"""Penalties, biases and masks, applied in that order to one row of logits a draw."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from saltern.backends.runner import Draw
from saltern.backends.torch.staging import send
from saltern.contracts.errors import EngineError

_LIMIT = float(np.finfo(np.float32).max) / 4


def is_adjusted(draw: Draw) -> bool:
    return draw.bias is not None or draw.mask is not None or _is_penalized(draw)


def adjust(logits: torch.Tensor, draws: Sequence[Draw]) -> None:
    """Change contiguous `logits`, [draws, vocabulary], in place."""
    _penalize(logits, draws)
    _bias(logits, draws)
    _mask(logits, draws)


def _is_penalized(draw: Draw) -> bool:
    each = draw.sampling
    return bool(each.repetition_penalty != 1 or each.presence_penalty or each.frequency_penalty)


def _penalize(logits: torch.Tensor, draws: Sequence[Draw]) -> None:
    penalized = [(row, draw) for row, draw in enumerate(draws) if _is_penalized(draw)]
    outputs = [(row, draw.tokens[draw.prompt_length : draw.length]) for row, draw in penalized]
    prompts = [(row, draw.tokens[: draw.prompt_length]) for row, draw in penalized]
    if not any(draw.length for _, draw in penalized):
        return
    flat, seen = logits.view(-1), _places(outputs + prompts, logits)
    drawn = seen[: sum(len(tokens) for _, tokens in outputs)]
    tally = torch.zeros_like(flat, dtype=torch.int32)
    counts = tally.index_add_(0, drawn, torch.ones_like(drawn, dtype=torch.int32))[seen]
    settings = [
        (each.repetition_penalty, each.presence_penalty, each.frequency_penalty)
        for each in (draw.sampling for draw in draws)
    ]
    table = send(np.array(settings, np.float32), logits.device)
    repetition, presence, frequency = table[seen // logits.shape[1]].unbind(1)
    values = flat[seen]
    values = torch.where(values > 0, values / repetition, values * repetition)
    values = torch.where(counts > 0, values - (presence + frequency * counts), values)
    flat.scatter_(0, seen, values.clamp_(-_LIMIT, _LIMIT))  # a token's repeats all write one value


def _bias(logits: torch.Tensor, draws: Sequence[Draw]) -> None:
    biases = [(row, draw.bias) for row, draw in enumerate(draws) if draw.bias is not None]
    if biases:
        places = _places([(row, bias.tokens) for row, bias in biases], logits)
        values = np.concatenate([np.asarray(bias.values) for _, bias in biases])
        logits.view(-1).index_add_(0, places, send(values, logits.device))


def _mask(logits: torch.Tensor, draws: Sequence[Draw]) -> None:
    if all(draw.mask is None for draw in draws):
        return
    vocab_size, device = logits.shape[1], logits.device
    width = -(-vocab_size // 8)
    allowed = np.full((len(draws), width), 255, np.uint8)
    for row, draw in zip(allowed, draws, strict=True):
        if draw.mask is not None:
            row[:] = np.frombuffer(draw.mask, np.uint8, width)
    bits = send(allowed, device)[..., None] & send(1 << np.arange(8, dtype=np.uint8), device)
    logits.masked_fill_(bits.flatten(1)[:, :vocab_size] == 0, -math.inf)


def _places(lists: Sequence[tuple[int, Sequence[int]]], logits: torch.Tensor) -> torch.Tensor:
    """Where the tokens of some rows lie in the flattened logits."""
    vocab_size = logits.shape[1]
    tokens = np.concatenate([np.asarray(each, np.int32) for _, each in lists])
    if tokens.size and not 0 <= tokens.min() <= tokens.max() < vocab_size:
        raise EngineError("A draw names a token that is outside the vocabulary.")
    starts = np.array([row * vocab_size for row, _ in lists], np.int64)
    return send(np.repeat(starts, [len(each) for _, each in lists]) + tokens, logits.device)
