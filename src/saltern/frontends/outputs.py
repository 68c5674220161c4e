"""What a request gives back. While it streams, these objects grow in place."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from saltern.contracts.handoff import KvSession
from saltern.contracts.request import FinishReason, SpecDecCounters
from saltern.text.parsers.events import CallArguments, CallStart, Event, Reasoning, Text, merged


@dataclass(frozen=True, slots=True)
class Logprob:
    """One token under the model's own distribution, before penalties and temperature."""

    logprob: float
    rank: int  # 1 is the likeliest
    decoded_token: str  # part of a character shows as U+FFFD


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # the text of a JSON object, unfinished if the reply was cut inside it


@dataclass(slots=True, kw_only=True, repr=False, eq=False)
class CompletionOutput:
    """One choice. The `_diff` fields hold what the request's latest update added to it."""

    index: int
    token_ids: list[int] = field(default_factory=list)
    # One entry per token: the chosen token first, then the alternatives, best first.
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    # "tool_calls" replaces "stop" if the reply holds a call, and did not end inside one.
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_reason: str | int | None = None  # the caller's stop string or stop token that matched
    text_diff: str = ""
    text_diff_offset: int = 0  # where text_diff starts in text, in characters
    token_ids_diff: list[int] = field(default_factory=list)
    logprobs_diff: list[dict[int, Logprob]] | None = None
    spec_dec_counters: SpecDecCounters | None = None  # None until a token has been drafted
    reasoning_tokens: int = 0
    # Joined on demand: appending to one string would copy all of it for every token.
    _text_parts: list[str] = field(default_factory=list, init=False)
    _events: list[Event] | None = field(default=None, init=False)  # None if it is all text
    _events_diff: Sequence[Event] = field(default=(), init=False)

    @property
    def text(self) -> str:
        if (count := len(self._text_parts)) > 1:
            self._text_parts[:count] = ["".join(self._text_parts[:count])]
        return "".join(self._text_parts)

    @property
    def events(self) -> list[Event]:
        """`text`, parsed: the runs of text and of reasoning, and the calls, in order."""
        if self._events is None:
            return [Text(text)] if (text := self.text) else []
        return merged(self._events)

    @property
    def events_diff(self) -> Sequence[Event]:
        if self._events is None:
            return [Text(self.text_diff)] if self.text_diff else []
        return self._events_diff

    @property
    def content(self) -> str:
        """`text` without the reasoning and the calls."""
        return "".join(event.text for event in self.events if isinstance(event, Text))

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Reasoning))

    @property
    def tool_calls(self) -> list[ToolCall]:
        events = self.events
        arguments = {e.index: e.text for e in events if isinstance(e, CallArguments)}
        starts = (event for event in events if isinstance(event, CallStart))
        return [ToolCall(start.id, start.name, arguments.get(start.index, "")) for start in starts]

    def extend(
        self,
        text: str,
        token_ids: list[int],
        logprobs: list[dict[int, Logprob]] | None,
        events: Sequence[Event] | None = None,
    ) -> None:
        """Add one update, which becomes the diff. `events` is None for a reply with no parser."""
        self._events_diff = events or ()
        if events is not None:
            self._events = self._events or []
            self._events += events
        self.text_diff_offset += len(self.text_diff)
        self.text_diff = text
        self.token_ids_diff = token_ids
        self.token_ids += token_ids
        if text:
            self._text_parts.append(text)
        if self.logprobs is not None:
            self.logprobs_diff = logprobs or []
            self.logprobs += self.logprobs_diff

    def __repr__(self) -> str:
        return (
            f"CompletionOutput(index={self.index}, text={self.text!r}, token_ids={self.token_ids}, "
            f"finish_reason={self.finish_reason!r}, stop_reason={self.stop_reason!r})"
        )


@dataclass(slots=True, kw_only=True, eq=False)
class RequestOutput:
    """One prompt and its choices."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    # One entry per prompt token. The first is None, since nothing predicts it.
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    cached_tokens: int = 0
    completion_tokens: int = 0  # of every choice, those that best_of discarded too
    reasoning_tokens: int = 0  # those among them that are reasoning
    accepted_prediction_tokens: int = 0  # drafted tokens, summed in the same way
    rejected_prediction_tokens: int = 0
    finished: bool = False
    kv_session: KvSession | None = None  # under which a prefill engine holds the prompt's blocks
