"""Where a choice ends, and how much of it is safe to send before then."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence

from saltern.contracts.limits import MAX_STOP_BYTES
from saltern.contracts.request import Delta, FinishReason, Sampling, SpecDecCounters, TokenScore
from saltern.engine.recording.repeats import Repeats
from saltern.formats.vocabulary import Vocabulary


class StopStrings:
    """A request's stop strings, as bytes. Sorting them is all the set-up that matching needs."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._sorted = tuple(sorted(stop.encode() for stop in stops))

    def first_match(self, text: bytes, seen: int) -> tuple[bytes, int] | None:
        """Find the stop that ends first after `seen` bytes (the longest on a tie), and its end."""
        for end in range(seen + 1, len(text) + 1):
            if text.endswith(self._sorted, 0, end):
                return max((s for s in self._sorted if text.endswith(s, 0, end)), key=len), end
        return None

    def open_suffix(self, text: bytes) -> bytes:
        """Return the longest suffix that more bytes could turn into a stop.

        A byte that is passed over here is never offered again, so the cost per byte is constant.
        """
        for start in range(len(text)):
            suffix = text[start:]
            after = bisect_right(self._sorted, suffix)
            if after < len(self._sorted) and self._sorted[after].startswith(suffix):
                return suffix
        return b""


class StopRules:
    """The strings and tokens that end a choice, and the text that each token adds."""

    def __init__(
        self, sampling: Sampling, vocabulary: Vocabulary, eos_token_ids: frozenset[int]
    ) -> None:
        self._vocabulary = vocabulary
        self._show_ending = sampling.include_stop_str_in_output
        self._hidden = vocabulary.special if sampling.skip_special_tokens else frozenset()
        self.strings = StopStrings(sampling.stop) if sampling.stop else None
        # The tokens that end a choice, each with its stop_reason.
        self.tokens: dict[int, int | None] = {token: token for token in sampling.stop_token_ids}
        if not sampling.ignore_eos:
            self.tokens.update(dict.fromkeys(eos_token_ids))

    def piece(self, token: int) -> bytes:
        if token in self._hidden or (token in self.tokens and not self._show_ending):
            return b""
        return self._vocabulary.pieces[token]


class Output:
    """Turns one choice's tokens into deltas, holding back those that may begin a stop string."""

    def __init__(self, rules: StopRules, sampling: Sampling, choice: int) -> None:
        self.length = 0
        self.counters: SpecDecCounters | None = None
        self._rules = rules
        self._sampling = sampling
        self._choice = choice
        self._open = b""  # the end of the text, as far as it begins a stop string
        self._held: deque[tuple[int, bytes, TokenScore | None]] = deque()
        self._held_bytes = 0
        size, threshold = sampling.repetition_ngram_size, sampling.repetition_ngram_threshold
        self._repeats = Repeats(size, threshold) if size > 0 and threshold > 0 else None
        self._plain = rules.strings is None and self._repeats is None  # nothing is ever held back

    def skip(self, tokens: Sequence[int]) -> None:
        """Start after tokens that were sent already. Those that were held back are drawn again."""
        self.length = len(tokens)
        if self._repeats is not None:
            self._repeats.skip(tokens)
        if self._rules.strings is not None:
            text = b"".join(map(self._rules.piece, tokens))
            self._open = self._rules.strings.open_suffix(text[-MAX_STOP_BYTES:])

    def count_drafts(self, *, accepted: int = 0, rejected: int = 0) -> None:
        before = self.counters or SpecDecCounters()
        self.counters = SpecDecCounters(before.accepted + accepted, before.rejected + rejected)

    def push(self, token: int, score: TokenScore | None) -> Delta | None:
        rules, sampling = self._rules, self._sampling
        piece = rules.piece(token)
        self.length += 1
        if self._plain and self.length != sampling.max_tokens and token not in rules.tokens:
            scores = None if score is None else (score,)
            return self._delta((token,), piece, scores)
        self._held.append((token, piece, score))
        self._held_bytes += len(piece)
        if token in rules.tokens:
            return self.finish("stop", rules.tokens[token])
        if rules.strings is not None:
            text = self._open + piece
            match = rules.strings.first_match(text, len(self._open))
            if match is not None and self.length > sampling.min_tokens:
                stop, end = match
                cut = end if sampling.include_stop_str_in_output else end - len(stop)
                return self.finish("stop", stop.decode(), drop_bytes=len(text) - cut)
            self._open = rules.strings.open_suffix(text)
        if self.length == sampling.max_tokens:
            return self.finish("length")
        repeated = self._repeats is not None and self._repeats.push(token)
        if repeated and self.length >= sampling.min_tokens:
            return self.finish("stop")
        return self._release(0 if sampling.include_stop_str_in_output else len(self._open))

    def finish(
        self, reason: FinishReason, stop_reason: str | int | None = None, drop_bytes: int = 0
    ) -> Delta:
        tokens, text, scores = self._take(0)
        return Delta(
            choice=self._choice,
            tokens=tokens,
            text=text[: max(0, len(text) - drop_bytes)],
            scores=scores,
            finish_reason=reason,
            stop_reason=stop_reason,
            spec_dec_counters=self.counters,
        )

    def _release(self, keep_bytes: int) -> Delta | None:
        tokens, text, scores = self._take(keep_bytes)
        return self._delta(tokens, text, scores) if tokens else None

    def _delta(
        self, tokens: tuple[int, ...], text: bytes, scores: tuple[TokenScore, ...] | None
    ) -> Delta:
        return Delta(
            choice=self._choice,
            tokens=tokens,
            text=text,
            scores=scores,
            spec_dec_counters=self.counters,
        )

    def _take(
        self, keep_bytes: int
    ) -> tuple[tuple[int, ...], bytes, tuple[TokenScore, ...] | None]:
        """Remove the held tokens that lie wholly before the last `keep_bytes` bytes."""
        tokens, pieces, scores = [], [], []
        while self._held and self._held_bytes - len(self._held[0][1]) >= keep_bytes:
            token, piece, score = self._held.popleft()
            self._held_bytes -= len(piece)
            tokens.append(token)
            pieces.append(piece)
            if score is not None:
                scores.append(score)
        scored = self._sampling.logprobs is not None
        return tuple(tokens), b"".join(pieces), tuple(scores) if scored else None
