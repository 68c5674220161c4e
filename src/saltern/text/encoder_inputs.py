"""An encoder's inputs: texts, token ids or pairs of texts, cut if asked and laid end to end."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from saltern.contracts.encoding import EncodeLimits
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.sampling_checks import check_token_ids
from saltern.text.tokenizer import Tokenizer

_ADVICE = ". Shorten it, or set truncate_prompt_tokens to -1 to have it cut"
_TEXTS_AT_ONCE = 128  # so that a bad input is refused before all the others are tokenized
_UNSETTLED_TOKENS = 128  # the most that cutting a text changes: WordPiece's longest word has 100
_CHARACTERS_PER_TOKEN = (8, 32, 128, 512)  # ever longer parts of a long text are tried
_COUNTED_CHARACTERS = 1 << 16  # a longer text is refused without counting its tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Cut:
    """The shortening that a caller has asked for. Special tokens always stay."""

    tokens: int | None = None  # of a whole input; -1 is the model's limit
    side: Literal["left", "right"] = "right"  # what is dropped
    query_tokens: int | None = None  # of the first text of a pair
    document_tokens: int | None = None  # of the second

    def __post_init__(self) -> None:
        if self.tokens is not None and not (
            type(self.tokens) is int and (self.tokens == -1 or 1 <= self.tokens < 2**31)
        ):
            message = "truncate_prompt_tokens must be -1, or a whole number from 1 to 2**31 - 1"
            raise InvalidRequest(message, param="truncate_prompt_tokens")
        if self.side not in ("left", "right"):
            raise InvalidRequest("truncation_side must be left or right", param="truncation_side")

    def keep(self, items: Any, count: int | None) -> Any:
        """The part of a text or a list that stays."""
        if count is None or len(items) <= count:
            return items
        return items[:count] if self.side == "right" else items[len(items) - count :]


@dataclass(slots=True)
class Packed:
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    lengths: list[int] = field(default_factory=list)
    types: bytearray = field(default_factory=bytearray)  # of pairs only


class Packer:
    """Packs the inputs of one call. Every refusal names the input at fault."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        limits: EncodeLimits,
        cut: Cut,
        *,
        prompt: str = "",
        add_special_tokens: bool = True,
    ) -> None:
        """`prompt` goes before each text, or before the first of a pair."""
        self.packed = Packed()
        self._tokenizer = tokenizer
        self._limits = limits
        self._cut = cut
        self._prompt = prompt
        self._add_special_tokens = add_special_tokens

    def add_texts(self, texts: Sequence[str], param: str, *, most: int | None = None) -> None:
        frame = self._tokenizer.frame(pair=False)
        opening, closing = frame.runs if self._add_special_tokens else ((), ())
        room = _least(self._room(len(opening) + len(closing)), most)
        for index, body in enumerate(self._tokenize(texts, param, room, self._prompt)):
            self._add([*opening, *body, *closing], param, index)

    def add_token_ids(self, inputs: Sequence[Sequence[int]], param: str) -> None:
        """No special token is added. A cut keeps those that an input begins and ends with."""
        opening, closing = self._tokenizer.frame(pair=False).runs
        vocab_size = len(self._tokenizer.vocabulary.pieces)
        for index, given in enumerate(inputs):
            start = len(opening) if list(given[: len(opening)]) == opening else 0
            stop = len(given) - len(closing)
            if stop < start or list(given[stop:]) != closing:
                stop = len(given)
            room = self._room(len(given) - (stop - start))
            tokens = given
            if room is not None:
                tokens = [*given[:start], *self._cut.keep(given[start:stop], room), *given[stop:]]
            self._check(len(tokens), param, index)  # before a walk over millions
            self._add(check_token_ids(tokens, vocab_size, param=param), param, index)

    def add_pairs(
        self, queries: Sequence[str], documents: Sequence[str], params: tuple[str, str]
    ) -> None:
        """There is one query for all the documents, or one for each."""
        frame, cut = self._tokenizer.frame(pair=True), self._cut
        (opening, between, closing), marks = frame.runs, frame.run_types
        room = self._room(frame.size)
        firsts = self._tokenize(queries, params[0], cut.query_tokens, self._prompt)
        seconds = self._tokenize(documents, params[1], cut.document_tokens, "")
        for index, second in enumerate(seconds):
            if index < len(queries):
                query = next(firsts)
            first = query
            if room is not None:
                shares = _share(len(first), len(second), room)
                first, second = cut.keep(first, shares[0]), cut.keep(second, shares[1])
            tokens = [*opening, *first, *between, *second, *closing]
            self._add(tokens, params[1], index, " with its query")
            first_type, second_type = frame.text_types
            self.packed.types += b"".join(
                (marks[0], first_type * len(first), marks[1], second_type * len(second), marks[2])
            )

    def _room(self, special: int) -> int | None:
        """The tokens of text that the cut leaves beside this many special ones."""
        asked = self._cut.tokens
        if asked is None:
            return None
        most = self._limits.max_seq_len if asked == -1 else asked
        if most <= special:
            raise InvalidRequest(
                f"truncate_prompt_tokens must be above {special}, since that many special tokens "
                f"always stay, got {most}",
                param="truncate_prompt_tokens",
            )
        return most - special

    def _tokenize(
        self, texts: Sequence[str], param: str, most: int | None, prompt: str
    ) -> Iterator[list[int]]:
        """Each text's tokens, cut to `most`. Of a text far past the limit, only a part is read."""
        enough = self._limits.max_seq_len + _UNSETTLED_TOKENS
        short = enough * _CHARACTERS_PER_TOKEN[0]
        cut_to = _least(most, self._cut.tokens)
        shortened = cut_to is not None and cut_to <= self._limits.max_seq_len
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = []
            for index, text in enumerate(texts[start : start + _TEXTS_AT_ONCE], start):
                if not text:
                    raise InvalidRequest(f"{param}[{index}] must not be empty", param=param)
                whole = part = prompt + text
                if len(whole) > short:
                    part = self._clip(whole, enough)
                if len(part) < len(whole) and not shortened:
                    raise self._too_long(whole, param, index)
                some.append(part)
            for tokens in self._tokenizer.encode_many(some):
                yield self._cut.keep(tokens, most)

    def _clip(self, text: str, tokens: int) -> str:
        """A part with this many tokens, at a cost that their number bounds, or else all of it."""
        for characters in _CHARACTERS_PER_TOKEN:
            part: str = self._cut.keep(text, tokens * characters)
            if len(part) == len(text) or len(self._tokenizer.encode_many([part])[0]) >= tokens:
                break
        return part

    def _too_long(self, text: str, param: str, index: int) -> InvalidRequest:
        size = f"{len(text)} characters"
        if len(text) <= _COUNTED_CHARACTERS:
            tokens = self._tokenizer.encode(text, add_special_tokens=self._add_special_tokens)
            size = f"{len(tokens)} tokens"
        return self._limits.refusal(size, name=f"{param}[{index}]", param=param, advice=_ADVICE)

    def _check(self, length: int, param: str, index: int, suffix: str = "") -> None:
        self._limits.check(length, name=f"{param}[{index}]{suffix}", param=param, advice=_ADVICE)

    def _add(self, tokens: list[int], param: str, index: int, suffix: str = "") -> None:
        self._check(len(tokens), param, index, suffix)
        self.packed.tokens.fromlist(tokens)
        self.packed.lengths.append(len(tokens))


def _least(*counts: int | None) -> int | None:
    return min((count for count in counts if count is not None), default=None)


def _share(first: int, second: int, room: int) -> tuple[int, int]:
    """The tokens that each text of a pair keeps: the longer gives way, as in transformers."""
    if first > second:
        kept = min(second, room // 2)
        return room - kept, kept
    kept = min(first, room // 2)
    return kept, room - kept
