"""What a reply is made of, in the order that the model wrote it. No event's text is empty."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """All of a call's arguments follow it at once, with no other kind of event between."""

    index: int  # among the calls of its choice, from 0
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """A piece of a JSON object's text, which is unfinished if the reply was cut inside it."""

    index: int
    text: str


Event = Text | Reasoning | CallStart | CallArguments


def merged(events: Iterable[Event]) -> list[Event]:
    """Join each run of one kind, so that how the reply was split into updates no longer shows."""
    result: list[Event] = []
    for _, group in groupby(events, key=type):
        run = list(group)
        if isinstance(run[0], CallStart):
            result += run
        else:
            texts = (event.text for event in run if not isinstance(event, CallStart))
            result.append(replace(run[0], text="".join(texts)))
    return result
