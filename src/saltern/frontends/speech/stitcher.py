"""Adds the phrases of each window to a transcript, and joins windows that overlap."""

import math
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from saltern.frontends.outputs import Logprob
from saltern.frontends.speech.attempts import Attempt
from saltern.text.speech.mel import HOP, SAMPLE_RATE
from saltern.text.speech.segments import Span
from saltern.text.speech.transcript import Segment, Transcript
from saltern.text.speech.whisper import Whisper

OVERLAP = 4 * SAMPLE_RATE
_OVERLAP_TOKENS = 40  # more than anyone says in that time
_LEAST_MATCH = 3
_UNSPOKEN = (string.punctuation + string.whitespace).encode()


@dataclass(frozen=True, slots=True, kw_only=True)
class Phrase:
    attempt: Attempt
    span: Span
    seek: int  # its window's first sample
    no_speech_prob: float | None

    def part(self, start: int, stop: int) -> "Phrase":
        """Those of its tokens that lie between these places in the attempt."""
        own = self.span.tokens
        tokens = slice(max(start, own.start), min(stop, own.stop))
        return replace(self, span=replace(self.span, tokens=tokens))


@dataclass(frozen=True, slots=True, kw_only=True)
class Piece:
    """A segment as it is added, for a caller that streams."""

    segment: Segment
    text: str  # what the transcript's text gains
    token_ids: list[int]  # without timestamps
    logprobs: list[dict[int, Logprob]]


class Stitcher:
    def __init__(self, whisper: Whisper, transcript: Transcript, max_tokens: int | None) -> None:
        self._whisper, self._transcript = whisper, transcript
        self._tokens_left = math.inf if max_tokens is None else max_tokens

    @property
    def full(self) -> bool:
        return self._tokens_left == 0

    def joined(self, before: Phrase, after: Sequence[Phrase]) -> list[Phrase] | None:
        """Change over amid words that both windows heard. None if they agree on too few."""
        ours = self._spoken(before)[-_OVERLAP_TOKENS:]
        theirs = [each for phrase in after for each in self._spoken(phrase)][:_OVERLAP_TOKENS]
        match = SequenceMatcher(
            None, [word for _, word in ours], [word for _, word in theirs], autojunk=False
        ).find_longest_match()
        if match.size < _LEAST_MATCH:
            return None
        pieces = self._whisper.tokenizer.vocabulary.pieces

        def merit(offset: int) -> tuple[bool, bool, float]:
            first = pieces[after[0].attempt.tokens[theirs[match.b + offset][0]]][0]
            return first == ord(" "), first >> 6 != 0b10, -abs(offset - match.size / 2)

        offset = max(range(match.size), key=merit)  # between words, or at least characters
        stop, start = ours[match.a + offset][0], theirs[match.b + offset][0]
        middle = after[0].seek + OVERLAP // 2 - before.seek  # the best guess at when that is
        span = replace(before.span, stop=max(middle, (before.span.start + before.span.stop) // 2))
        before = replace(before, span=span)
        return [before.part(0, stop), *(each.part(start, each.span.tokens.stop) for each in after)]

    def write(self, phrases: Sequence[Phrase]) -> Iterator[Piece]:
        """Each is added as it is yielded."""
        for phrase in phrases:
            places = self._text_places(phrase)
            if len(places) > self._tokens_left:
                kept = int(self._tokens_left)
                phrase, places = phrase.part(0, places[kept]), places[:kept]
                self._tokens_left = 0
            else:
                self._tokens_left -= len(places)
            if text := self._whisper.text(phrase.attempt.tokens[phrase.span.tokens]).rstrip():
                yield self._add(phrase, places, text)

    def _add(self, phrase: Phrase, places: list[int], text: str) -> Piece:
        transcript, attempt, span = self._transcript, phrase.attempt, phrase.span
        earliest_s = transcript.segments[-1].end if transcript.segments else 0.0
        start_s, end_s = (
            max(earliest_s, round((phrase.seek + at) / SAMPLE_RATE, 3))
            for at in (span.start, span.stop)
        )
        segment = Segment(
            id=len(transcript.segments),
            seek=phrase.seek // HOP,
            start=start_s,
            end=end_s,
            text=text,
            tokens=attempt.tokens[span.tokens],
            temperature=attempt.temperature,
            avg_logprob=attempt.avg_logprob,
            compression_ratio=attempt.compression_ratio,
            no_speech_prob=phrase.no_speech_prob,
        )
        tokens, scores = [attempt.tokens[i] for i in places], [attempt.logprobs[i] for i in places]
        transcript.segments.append(segment)
        transcript.token_ids += tokens
        transcript.logprobs += (e[token].logprob for token, e in zip(tokens, scores, strict=True))
        gained = text if segment.id else text.lstrip()
        return Piece(segment=segment, text=gained, token_ids=tokens, logprobs=scores)

    def _text_places(self, phrase: Phrase) -> list[int]:
        tokens = phrase.attempt.tokens
        return [i for i in range(len(tokens))[phrase.span.tokens] if tokens[i] < self._whisper.end]

    def _spoken(self, phrase: Phrase) -> list[tuple[int, bytes]]:
        """The place and the letters of each token that has any."""
        pieces, tokens = self._whisper.tokenizer.vocabulary.pieces, phrase.attempt.tokens
        words = ((i, pieces[tokens[i]].strip(_UNSPOKEN).lower()) for i in self._text_places(phrase))
        return [(place, word) for place, word in words if word]
