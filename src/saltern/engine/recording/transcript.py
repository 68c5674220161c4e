"""The tokens that may come next in a transcript, by Whisper's rules.

They follow from the tokens so far and from one row of logits. There is no state to lose, so they
hold across drafts, preemption and a resumed request.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from saltern.backends.runner import Draw, Runner
from saltern.contracts.request import TranscriptRules

_TOO_CLOSE = 1e-9  # far more than two CPUs' exponentials and sums can differ by


def restrict(draw: Draw, rules: TranscriptRules, runner: Runner) -> None:
    """Take the tokens that the rules forbid out of the draw's mask."""
    logits = runner.logits(draw.row)
    allowed = allowed_after(draw.tokens[draw.prompt_length : draw.length], rules, logits)
    words = np.zeros(-(-len(allowed) // 32), np.uint32)
    bits = np.packbits(allowed, bitorder="little")
    words.view(np.uint8)[: len(bits)] = bits
    if draw.mask is not None:
        words &= np.asarray(draw.mask)
    draw.mask = array("I", words.tobytes())


def allowed_after(
    output: Sequence[int], rules: TranscriptRules, logits: NDArray[np.float32]
) -> NDArray[np.bool_]:
    allowed = np.ones(len(logits), np.bool_)
    first = rules.first_timestamp
    allowed[list(rules.suppressed)] = False
    if not output:
        allowed[list(rules.suppressed_first)] = False
    if not rules.timestamps:
        allowed[rules.end + 1 :] = False
        return allowed
    allowed[rules.end + 1 : first] = False
    if not output:
        allowed[:first] = False
        if rules.latest_start is not None:
            allowed[first + rules.latest_start + 1 :] = False
        return allowed
    latest = max(output)  # timestamps never go back, and they have the highest ids
    if output[-1] < first:  # within a segment, which cannot end where it began
        allowed[first : latest + 1] = False
    elif len(output) == 1 or output[-2] >= first:  # a segment has begun, and needs text
        allowed[first:] = False
    else:  # a segment has ended
        allowed[: rules.end] = False
        allowed[first:latest] = False
    times = logits[first:][allowed[first:]]
    if len(times) and _outweigh(times, np.where(allowed[:first], logits[:first], -np.inf).max()):
        allowed[:first] = False
    return allowed


def _outweigh(logits: NDArray[np.float32], rival: float) -> bool:
    """Whether these tokens together are likelier than a rival."""
    if not logits.max() <= rival < np.inf:  # also if any is not finite, which fails the draw
        return True
    gaps = logits.astype(np.float64) - rival
    total = float(np.exp(gaps).sum())
    if abs(total - 1) < _TOO_CLOSE:
        return sum(Decimal(gap).exp() for gap in gaps.tolist()) > 1
    return total > 1
