"""The normal ending that a request gets when an operator aborts it."""

from dataclasses import replace

from saltern.contracts.request import Delta, PromptReport
from saltern.engine.sequence import Group


def last_deltas(group: Group) -> list[Delta]:
    """One for each open choice, with the tokens that it held back for a stop string."""
    request = group.request
    deltas = [sequence.output.finish("abort") for sequence in (*group.running, *group.waiting)]
    if not group.forked:  # the others would have begun as copies of the first
        deltas = [replace(deltas[0], choice=choice) for choice in range(request.n)]
    if not group.reported:
        deltas[0] = replace(deltas[0], prompt=PromptReport(group.cached_tokens or 0))
    return deltas
