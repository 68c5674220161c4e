"""Reads the timestamps in the tokens of one window."""

from collections.abc import Sequence
from dataclasses import dataclass

from saltern.text.speech.mel import HOP

_TICK = 2 * HOP  # the samples from one timestamp to the next


@dataclass(frozen=True, slots=True)
class Span:
    tokens: slice  # with its timestamps
    start: int  # in samples from the window's start, like the next
    stop: int


def read_spans(tokens: Sequence[int], first_timestamp: int, length: int) -> tuple[list[Span], int]:
    """The segments of a window of `length` samples, and how many of the samples they account for.

    Two timestamps in a row end one segment and begin the next. If the last to begin never ends,
    the model wants to hear more of it, so it is left to the next window.
    """

    def time(index: int) -> int:
        return min((tokens[index] - first_timestamp) * _TICK, length)

    stamped = [token >= first_timestamp for token in tokens]
    if not any(stamped):
        return [Span(slice(0, len(tokens)), 0, length)], length
    begins = [0, *(i for i in range(2, len(tokens)) if stamped[i - 1] and stamped[i])]
    spans = [
        Span(slice(begin, end), time(begin), time(end - 1))
        for begin, end in zip(begins, [*begins[1:], len(tokens)], strict=True)
        if end - begin > 1 and stamped[end - 1]
    ]
    if not spans:
        return [Span(slice(0, len(tokens)), time(0), length)], length
    return spans, length if spans[-1].tokens.stop == len(tokens) else spans[-1].stop
