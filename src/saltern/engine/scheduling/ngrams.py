"""Guesses that a sequence will go on as it did at some earlier place, and how likely that is."""

from __future__ import annotations

from array import array

_LONG, _SHORT = 4, 2  # the lengths of the phrases that are indexed
_INDEXED_AT_ONCE = 512  # tokens per choice and step; spreads a long prompt over many steps
_FOLLOWED_AT_ONCE = 32
_SURE = 6  # a match this long that breaks was probably edited
_EDIT = 16  # the most tokens that an edit adds or removes

# Guesses are ranked by the length of their match. Each rank has a rate of success, which starts
# from these values: for a match found anywhere, and for one that resumes after an edit.
_RANKS = (0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6, 6, 6, 6, 6, 7)
_LONGEST = len(_RANKS) - 1
_FOUND = (0.0, 0.0, 0.25, 0.4, 0.55, 0.7, 0.8, 0.92)
_RESUMED = (0.4, 0.7, 0.8, 0.85, 0.9, 0.92, 0.92, 0.92)
_FIRST_WEIGHT, _MEMORY = 4, 40  # in guesses


class Phrases:
    """Where each phrase last ended, of those that end after position `start`."""

    __slots__ = ("ends", "indexed")

    def __init__(self, start: int) -> None:
        self.ends: dict[bytes, int] = {}
        self.indexed = max(start, _SHORT - 1)

    def extend(self, tokens: array[int], stop: int) -> None:
        """Index some more of `tokens[:stop]`."""
        for end in range(self.indexed + 1, min(stop, self.indexed + _INDEXED_AT_ONCE) + 1):
            self.ends[tokens[end - _SHORT : end].tobytes()] = end
            if end >= _LONG:
                self.ends[tokens[end - _LONG : end].tobytes()] = end
            self.indexed = end


class Guesser:
    """Follows one sequence. It checks a guess at every token, whether or not that was drafted."""

    def __init__(self, prompt: Phrases, prompt_length: int) -> None:
        self.source: int | None = None  # the next token is guessed to repeat the one here
        self._matched = 0  # how many tokens before `source` equal the latest ones
        self._resumed = False
        self._broke_at = 0  # where the source stood when a sure match last broke
        self._edit_ends = 0  # the position up to which that match may resume
        self._prompt = prompt  # shared by all of a request's choices
        self._prompt_length = self._followed = prompt_length
        self._output = Phrases(prompt_length)
        self._rates = [*_FOUND, *_RESUMED]
        self._weights = [_FIRST_WEIGHT] * len(self._rates)

    def chance(self, ahead: int) -> float:
        """How likely `source + ahead` is a right guess, if those before it are."""
        return self._rates[self._rank(ahead)]

    def follow(self, tokens: array[int]) -> None:
        """Catch up with the tokens that are new since the last call."""
        if self._prompt.indexed < self._prompt_length:
            self._prompt.extend(tokens, self._prompt_length)
        if len(tokens) - self._followed > _FOLLOWED_AT_ONCE:
            self._followed = len(tokens) - _FOLLOWED_AT_ONCE
            self._move(None, 0)
        for position in range(self._followed, len(tokens)):
            if self.source is not None:
                self._check(self.source, tokens[self.source] == tokens[position], position)
            if self._matched < _LONG:
                if position < self._edit_ends and not self._resumed:
                    self._resume(tokens, position + 1)
                self._look_up(tokens, position + 1)
        self._followed = len(tokens)

    def _rank(self, ahead: int) -> int:
        return _RANKS[min(self._matched + ahead, _LONGEST)] + self._resumed * len(_FOUND)

    def _move(self, source: int | None, matched: int, *, resumed: bool = False) -> None:
        self.source, self._matched, self._resumed = source, matched, resumed

    def _check(self, source: int, right: bool, position: int) -> None:
        rank = self._rank(0)
        self._weights[rank] = weight = min(self._weights[rank] + 1, _MEMORY)
        self._rates[rank] += (right - self._rates[rank]) / weight
        if right:
            self.source, self._matched = source + 1, self._matched + 1
            return
        if self._matched >= (_SHORT if self._resumed else _SURE):
            self._broke_at, self._edit_ends = source, position + _EDIT
        self._move(None, 0)

    def _resume(self, tokens: array[int], end: int) -> None:
        """Look for the latest token just past the place where the match broke."""
        if end - 1 + _EDIT == self._edit_ends:  # it broke just now: guess one token was replaced
            self._move(self._broke_at + 1, 0, resumed=True)
        for source in range(self._broke_at + 1, min(self._broke_at + 1 + _EDIT, end)):
            if tokens[source - 1] == tokens[end - 1]:
                matched = _match_length(tokens, source, end)
                if matched > self._matched or (matched == self._matched and not self._resumed):
                    self._move(source, matched, resumed=True)

    def _look_up(self, tokens: array[int], end: int) -> None:
        self._output.extend(tokens, end - 1)
        for length in (_LONG,) if self._resumed else (_LONG, _SHORT):
            phrase = tokens[max(0, end - length) : end].tobytes()
            for phrases in (self._output, self._prompt):
                if (source := phrases.ends.get(phrase)) is not None:
                    matched = _match_length(tokens, source, end)
                    if matched > self._matched:
                        self._move(source, matched)


def _match_length(tokens: array[int], source: int, end: int) -> int:
    length, most = 0, min(source, _LONGEST)
    while length < most and tokens[source - 1 - length] == tokens[end - 1 - length]:
        length += 1
    return length
