"""Logprobs as chat, completions, vLLM and LMDeploy each spell them."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from saltern.contracts.request import Sampling
from saltern.formats.vocabulary import Vocabulary
from saltern.frontends.http.dialects.fields import GenerationFields
from saltern.frontends.http.dialects.generation import Part
from saltern.frontends.outputs import Logprob

Scores = dict[int, Logprob]  # at one position: the actual token first, then the alternatives


@dataclass(frozen=True, slots=True)
class LogprobWriter:
    vocabulary: Vocabulary
    sampling: Sampling
    count: int  # of alternatives
    as_ids: bool

    def chat(self, part: Part) -> dict[str, Any]:
        content = []
        for scores, shown in zip(part.logprobs or (), self.shown_bytes(part), strict=True):
            token = next(iter(scores))
            entry = self._chat_entry(token, scores[token], shown)
            entry["top_logprobs"] = [
                self._chat_entry(other, score, self.vocabulary.pieces[other])
                for other, score in _best_first(scores)
                if score.rank <= self.count
            ]
            content.append(entry)
        return {"content": content, "refusal": None}

    def legacy(
        self, tokens: Sequence[int], scores: Sequence[Scores | None], offsets: list[int]
    ) -> dict[str, list[Any]]:
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [at and next(iter(at.values())).logprob for at in scores],
            "top_logprobs": [at and self._legacy_top(at) for at in scores],
            "text_offset": offsets,
        }

    def shown_bytes(self, part: Part) -> list[bytes]:
        """What each token added to the text: nothing if it was skipped, or cut at a stop."""
        shown = self._unskipped(part.tokens)
        if part.choice.finish_reason not in ("stop", "tool_calls") or not shown:
            return shown
        keep_stop = self.sampling.include_stop_str_in_output
        text = b"".join(self._unskipped(part.choice.token_ids))
        if part.choice.stop_reason is None and text.decode(errors="replace") == part.choice.text:
            return shown  # it may have ended on an ordinary token, as one that repeats itself does
        if not isinstance(part.choice.stop_reason, str):
            return shown if keep_stop else [*shown[:-1], b""]
        # The match ends inside the last token, but may begin before this part.
        stop = part.choice.stop_reason.encode()
        start = text.find(stop, max(0, len(text) - len(shown[-1]) - len(stop) + 1))
        cut = start + len(stop) if keep_stop else start
        room = sum(map(len, shown)) - (len(text) - cut)
        for position, piece in enumerate(shown):
            shown[position] = piece[: max(0, room)]
            room -= len(piece)
        return shown

    def _unskipped(self, tokens: Sequence[int]) -> list[bytes]:
        pieces, special = self.vocabulary.pieces, self.vocabulary.special
        skip = self.sampling.skip_special_tokens
        return [b"" if skip and token in special else pieces[token] for token in tokens]

    def _chat_entry(self, token: int, score: Logprob, data: bytes) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": score.logprob, "bytes": list(data)}

    def _legacy_top(self, scores: Scores) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, score in _best_first(_within(scores, self.count)):
            top.setdefault(self._name(token), score.logprob)  # two ids may share one spelling
        return top

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self.as_ids else token_name(self.vocabulary.pieces[token])


def token_fields(body: GenerationFields, part: Part) -> dict[str, Any]:
    """What vLLM's and LMDeploy's switches add to an element of `choices`."""
    fields: dict[str, Any] = {}
    if body.return_token_ids:
        fields["token_ids"] = fields["output_ids"] = part.tokens
    if body.return_logprob:
        fields["output_token_logprobs"] = chosen_pairs(part)
    return fields


def chosen_pairs(part: Part) -> list[tuple[float, int]]:
    scored = zip(part.tokens, part.logprobs or (), strict=True)
    return [(scores[token].logprob, token) for token, scores in scored]


def top_pairs(part: Part, count: int) -> list[list[tuple[float, int]]]:
    return [
        [(score.logprob, token) for token, score in _best_first(scores) if score.rank <= count]
        for scores in part.logprobs or ()
    ]


def token_name(piece: bytes) -> str:
    """Part of a character is spelled as OpenAI spells it, so that such tokens stay distinct."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class TextCursor:
    """Finds the character at which each token of a growing text begins."""

    def __init__(self, start: int = 0) -> None:
        self._offset = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, pieces: Iterable[bytes]) -> list[int]:
        offsets = []
        for piece in pieces:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(piece))
        return offsets


def prompt_logprobs(scores: Sequence[Scores | None] | None, count: int) -> list[Scores | None]:
    """vLLM's form is our own, which msgspec encodes as it is."""
    return [at and _within(at, count) for at in scores or ()]


def _within(scores: Scores, count: int) -> Scores:
    """The actual token and the `count` likeliest. Echo may have had the engine score more."""
    actual = next(iter(scores))
    return {t: score for t, score in scores.items() if t == actual or score.rank <= count}


def _best_first(scores: Scores) -> list[tuple[int, Logprob]]:
    return sorted(scores.items(), key=lambda item: item[1].rank)
