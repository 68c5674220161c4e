"""Whoever answers in a chat, and a server in that part."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from saltern.contracts.errors import InvalidOption
from saltern.launch.commands.api_client import ServerError, Target, listed_models, streaming

Messages = Sequence[Mapping[str, str]]
Settings = Mapping[str, Any]  # sampling fields, under the names that the API gives them


@dataclass(frozen=True, slots=True)
class Piece:
    text: str
    reasoning: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Ending:
    tokens: int | None  # unknown if a server gives no usage
    cut: bool  # by `max_tokens` or by the context's end


class Speaker(Protocol):
    @property
    def name(self) -> str: ...

    def answer(self, messages: Messages) -> Generator[Piece | Ending, None, None]:
        """The ending comes last. Closing the generator, or Ctrl-C inside it, aborts the request."""


class RemoteSpeaker:
    def __init__(self, target: Target, settings: Settings) -> None:
        listed = listed_models(target)  # so a wrong URL or key is told before anything is typed
        if target.model is None and not listed:
            raise InvalidOption(f"{target.url} lists no model. Check the URL, or give MODEL.")
        self.name = target.model or listed[0]
        self._target = replace(target, model=self.name)
        self._settings = settings

    def answer(self, messages: Messages) -> Generator[Piece | Ending, None, None]:
        reason = tokens = None
        body = {"messages": messages, **self._settings}
        with streaming(self._target, "/v1/chat/completions", body) as events:
            for event in events:
                if usage := event.get("usage"):
                    tokens = int(usage["completion_tokens"])
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                        yield Piece(str(thought), reasoning=True)
                    if text := delta.get("content"):
                        yield Piece(str(text))
                    reason = choice.get("finish_reason") or reason
        if reason in (None, "abort"):
            raise ServerError("the server broke off its answer")
        yield Ending(tokens=tokens, cut=reason == "length")
