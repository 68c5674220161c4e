"""What a request gives back. While it streams, these objects grow in place."""

from dataclasses import dataclass, field

from saltern.contracts.request import FinishReason, SpecDecCounters


@dataclass(frozen=True, slots=True)
class Logprob:
    """One token under the model's own distribution, before penalties and temperature."""

    logprob: float
    rank: int  # 1 is the likeliest
    decoded_token: str  # part of a character shows as U+FFFD


@dataclass(slots=True, kw_only=True, repr=False, eq=False)
class CompletionOutput:
    """One choice. The `_diff` fields hold what the request's latest update added to it."""

    index: int
    token_ids: list[int] = field(default_factory=list)
    # One entry per token: the chosen token first, then the alternatives, best first.
    logprobs: list[dict[int, Logprob]] | None = None
    cumulative_logprob: float | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the caller's stop string or stop token that matched
    text_diff: str = ""
    text_diff_offset: int = 0  # where text_diff starts in text, in characters
    token_ids_diff: list[int] = field(default_factory=list)
    logprobs_diff: list[dict[int, Logprob]] | None = None
    spec_dec_counters: SpecDecCounters | None = None  # None until a token has been drafted
    # Joined on demand: appending to one string would copy all of it for every token.
    _text_parts: list[str] = field(default_factory=list, init=False)

    @property
    def text(self) -> str:
        if (count := len(self._text_parts)) > 1:
            self._text_parts[:count] = ["".join(self._text_parts[:count])]
        return "".join(self._text_parts)

    def extend(
        self, text: str, token_ids: list[int], logprobs: list[dict[int, Logprob]] | None
    ) -> None:
        """Add one update, which becomes the diff."""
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
    accepted_prediction_tokens: int = 0  # drafted tokens, summed in the same way
    rejected_prediction_tokens: int = 0
    finished: bool = False
