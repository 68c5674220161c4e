"""Adds guessed tokens to a scheduled step, as far as they are expected to pay for their rows."""

from heapq import heapify, heappop, heappush

from saltern.engine.kv.cache import KvCache
from saltern.engine.scheduling.ngrams import Guesser
from saltern.engine.scheduling.step import Step
from saltern.engine.scheduling.timing import FEW_ROWS, StepCost
from saltern.engine.sequence import Sequence

_MARGIN = 0.05  # tokens that a row must be expected to gain, since chances and costs are estimates


def add_drafts(step: Step, cache: KvCache, cost: StepCost) -> None:
    """Add the likeliest guess, again and again, while that raises the expected tokens per second.

    Drafts get only the rows and blocks that the scheduler left over, and only for this step.
    """
    work = step.work
    if work.prompt_rows or work.stream_rows >= FEW_ROWS:
        return
    guessers = [_guesser(sequence) for sequence in step.sequences]
    # For each sequence: minus the chance that its next guess is accepted, and that guess's place.
    offers = [(-g.chance(0), i, g.source) for i, g in enumerate(guessers) if g.source is not None]
    heapify(offers)
    tokens, time = float(work.stream_rows), cost.of(work)
    while offers and work.stream_rows < FEW_ROWS and step.has_room:
        minus_chance, index, source = heappop(offers)
        chance, sequence = -minus_chance, step.sequences[index]
        row_time = cost.draft_row(len(sequence.tokens))
        if chance > row_time * tokens / time + _MARGIN and _draft(sequence, source, cache):
            step.add_draft(index)
            tokens, time = tokens + chance, time + row_time
            chance *= guessers[index].chance(sequence.drafted)
            heappush(offers, (-chance, index, source + 1))


def _guesser(sequence: Sequence) -> Guesser:
    if sequence.guesser is None:
        sequence.guesser = Guesser(sequence.group.phrases, len(sequence.group.request.prompt))
    sequence.guesser.follow(sequence.tokens)
    return sequence.guesser


def _draft(sequence: Sequence, source: int, cache: KvCache) -> bool:
    # The step draws one token past the draft. Within max_tokens, the draft is within the context.
    if sequence.output.length + sequence.drafted + 1 >= sequence.group.request.sampling.max_tokens:
        return False
    if sequence.cursor is not None and sequence.cursor.wary:  # each guess would cost a slow mask
        return False
    if not cache.lend(sequence):
        return False
    sequence.tokens.append(sequence.tokens[source])  # in a short loop, itself a guess
    sequence.drafted += 1
    return True
