"""Turns a recording of any length into text, one window at a time.

Every question about a window is an ordinary request. So the windows of many recordings share the
engine's steps, and each survives a lost engine.
"""

import asyncio
import math
import zlib
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.request import Sampling
from saltern.contracts.sampling import SamplingParams
from saltern.contracts.tenancy import Tenant
from saltern.frontends.hearing import Window, hear, placeholders
from saltern.frontends.outputs import CompletionOutput, Logprob
from saltern.frontends.served import Job, ServedModel
from saltern.text.speech import pauses
from saltern.text.speech.mel import HOP, SAMPLE_RATE, WINDOW, Samples
from saltern.text.speech.segments import Span, read_spans
from saltern.text.speech.transcript import Segment, Transcript
from saltern.text.speech.whisper import Opening

# Whisper's own thresholds.
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_DOUBTFUL_LOGPROB = -1.0
_REPETITIVE_RATIO = 2.4
_NO_SPEECH_PROB = 0.6

_FASTEST_TOKENS_PER_S = 10  # a chorus repeats too, but a loop is also faster than any speaker
_LEAST_ADVANCE = SAMPLE_RATE
_HONOURED = {
    *("temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "logprobs", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}
_NEUTRAL = {
    **dict.fromkeys(("n", "best_of", "skip_special_tokens"), 1),
    **dict.fromkeys(("min_tokens", "ignore_eos", "include_stop_str_in_output"), 0),
    **dict.fromkeys(("stop", "stop_token_ids"), ()),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Piece:
    """A segment as it is added, for a caller that streams."""

    segment: Segment
    text: str  # what the transcript's text gains
    token_ids: list[int]  # without timestamps
    logprobs: list[dict[int, Logprob]]


@dataclass(frozen=True, slots=True)
class _Attempt:
    tokens: list[int]  # without the ending
    logprobs: list[dict[int, Logprob]]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    loops: bool
    cut_short: bool  # by the caller's max_tokens

    @property
    def doubtful(self) -> bool:
        return self.avg_logprob < _DOUBTFUL_LOGPROB


class _Aborted(Exception):
    pass


class Transcription:
    """One recording. Making it checks the settings, and starts nothing."""

    def __init__(
        self,
        model: ServedModel,
        opening: Opening,
        params: SamplingParams,
        *,
        request_id: str,
        languages: Sequence[str] = (),  # among which to detect; none means all
        fallback: bool = True,
        uuid: str | None = None,
        cache_salt: str | None = None,
        tenant: Tenant | None = None,
        priority: int = 0,
    ) -> None:
        self._model, self._whisper = model, model.require_speech()
        if not self._whisper.languages:
            if opening.task == "translate":
                message = f"{model.name} knows only English, so it cannot translate"
                raise InvalidRequest(message, param="model")
            opening = replace(opening, language="en")
        _check_honoured(params)
        # What every request of it has in common. A frontend may add to it before `run`.
        self.job = model.prepare(
            [*placeholders(model), self._whisper.start],
            replace(params, max_tokens=None, temperature=params.temperature or 0),
            request_id=request_id,
            cache_salt=cache_salt,
            tenant=tenant,
            priority=priority,
        )
        self.transcript = Transcript(duration=0.0, language=opening.language)
        self._opening = opening
        self._languages = tuple(dict.fromkeys(languages or self._whisper.languages))
        self._retries = _RETRY_TEMPERATURES if fallback and not params.temperature else ()
        self._retry_seed = 0 if params.seed is None else self.job.request.sampling.seed
        self._tokens_left = math.inf if params.max_tokens is None else params.max_tokens
        self._uuid = uuid

    async def run(self, samples: Samples) -> AsyncGenerator[Piece | None, None]:
        """None says that it is accepted, unless Overloaded is raised instead. Closing aborts it."""
        transcript, start = self.transcript, 0
        transcript.duration = len(samples) / SAMPLE_RATE
        # Only by timestamps does the model tell how much of a window it has dealt with.
        timestamps = self._opening.timestamps or len(samples) > WINDOW
        try:
            while start < len(samples) and self._tokens_left > 0:
                stop, window = await asyncio.to_thread(self._cut, samples, start)
                if window is None:
                    start = stop
                    continue
                async with aclosing(self._transcribe(window, start, timestamps)) as progress:
                    async for item in progress:
                        if isinstance(item, int):
                            used = item
                        else:
                            yield item
                if used < window.length:
                    gap = pauses.gap_near(samples, start + used)
                    stop = min(stop, max(gap, start + _LEAST_ADVANCE))
                start = stop
        except _Aborted:
            transcript.finish_reason = "abort"
        else:
            transcript.finish_reason = "stop" if self._tokens_left > 0 else "length"
        if not self.job.request.admitted:
            yield None

    async def complete(self, samples: Samples) -> Transcript:
        async with aclosing(self.run(samples)) as pieces:
            async for _ in pieces:
                pass
        return self.transcript

    def _cut(self, samples: Samples, start: int) -> tuple[int, Window | None]:
        """The model makes up words for perfect silence, so it is given none."""
        stop = pauses.window_end(samples, start)
        sound = samples[start:stop]
        return stop, None if pauses.is_silent(sound) else hear(self._model, sound, self._uuid)

    async def _transcribe(
        self, window: Window, start: int, timestamps: bool
    ) -> AsyncGenerator[Piece | int | None, None]:
        """What `run` yields, and last how many of the window's samples are dealt with."""
        whisper, transcript = self._whisper, self.transcript
        opening = replace(self._opening, language=transcript.language, timestamps=timestamps)
        sampling = self.job.request.sampling
        if opening.language is None:
            codes = {whisper.languages[code]: code for code in self._languages}
            first = window.job(self.job.request, [whisper.start], _one_of(*codes))
        else:
            first = self._decoding(window, opening, sampling)
        async with aclosing(self._model.run(first)) as updates:
            result, _ = await anext(updates)
            if not self.job.request.admitted:  # the rest of it is never refused
                self.job = replace(self.job, request=replace(self.job.request, admitted=True))
                yield None
            async for _ in updates:
                pass
        transcript.cached_tokens += result.cached_tokens
        choice = _unless_aborted(result.outputs[0])
        if opening.language is None:
            opening = replace(opening, language=codes[choice.token_ids[0]])
            choice = await self._ask(self._decoding(window, opening, sampling))
        transcript.prompt_tokens += len(window.placeholders) + len(whisper.prompt(opening))

        attempt = self._judged(choice, window, opening, sampling.temperature)
        no_speech_prob = None
        suspect = attempt.doubtful or window.steady  # of hiss, it often is sure of what it makes up
        if suspect or self._opening.timestamps:
            asked = window.job(self.job.request, whisper.lead(opening), _one_of(whisper.no_speech))
            no_speech_prob = math.exp((await self._ask(asked)).cumulative_logprob or 0)
            if suspect and no_speech_prob > _NO_SPEECH_PROB:
                yield window.length
                return
        attempt = await self._improved(attempt, window, opening)
        spans, used = read_spans(attempt.tokens, whisper.no_timestamps + 1, window.length)
        if attempt.cut_short:
            rest = slice(spans[-1].tokens.stop, len(attempt.tokens))
            spans.append(Span(rest, spans[-1].stop, window.length))
            self._tokens_left = 0
        for span in spans:
            shown_prob = no_speech_prob if self._opening.timestamps else None
            if piece := self._add(span, attempt, start, shown_prob):
                transcript.language = opening.language
                yield piece
        yield used

    async def _improved(self, attempt: _Attempt, window: Window, opening: Opening) -> _Attempt:
        """Draw again, ever hotter, until an answer is sound. If none is, keep the likeliest."""
        attempts = [attempt]
        for temperature in self._retries:
            if attempt.cut_short or not (attempt.loops or attempt.doubtful):
                return attempt
            sampling = replace(
                self.job.request.sampling, temperature=temperature, seed=self._retry_seed
            )
            choice = await self._ask(self._decoding(window, opening, sampling))
            attempts.append(attempt := self._judged(choice, window, opening, temperature))
        return max(attempts, key=lambda each: (not each.loops, each.avg_logprob))

    def _decoding(self, window: Window, opening: Opening, sampling: Sampling) -> Job:
        sampling = replace(
            sampling,
            max_tokens=int(min(self._room(window, opening), self._tokens_left)),
            logprobs=sampling.logprobs or 0,
            transcript=self._whisper.rules(timestamps=opening.timestamps),
        )
        return window.job(self.job.request, self._whisper.prompt(opening), sampling)

    def _room(self, window: Window, opening: Opening) -> int:
        used = len(window.placeholders) + len(self._whisper.prompt(opening))
        return self._model.info.max_model_len - used

    async def _ask(self, job: Job) -> CompletionOutput:
        async with aclosing(self._model.run(job)) as updates:
            result, _ = await anext(updates)
            async for _ in updates:
                pass
        return _unless_aborted(result.outputs[0])

    def _judged(
        self, choice: CompletionOutput, window: Window, opening: Opening, temperature: float
    ) -> _Attempt:
        assert choice.logprobs is not None
        scores = [
            e[token].logprob for token, e in zip(choice.token_ids, choice.logprobs, strict=True)
        ]
        # The first timestamp's low score says only that <|notimestamps|> could have come instead.
        scores = scores[opening.timestamps :] or scores
        ended = choice.finish_reason == "stop"
        tokens = choice.token_ids[: -1 if ended else None]
        text = self._text(tokens).encode()
        ratio = len(text) / len(zlib.compress(text))
        too_fast = len(tokens) > _FASTEST_TOKENS_PER_S * window.length / SAMPLE_RATE
        return _Attempt(
            tokens=tokens,
            logprobs=choice.logprobs,
            temperature=temperature,
            avg_logprob=sum(scores) / len(scores),
            compression_ratio=ratio,
            loops=ratio > _REPETITIVE_RATIO and (too_fast or not ended),
            cut_short=not ended and len(tokens) == self._tokens_left,
        )

    def _add(
        self, span: Span, attempt: _Attempt, start: int, no_speech_prob: float | None
    ) -> Piece | None:
        transcript, tokens = self.transcript, attempt.tokens[span.tokens]
        if not (text := self._text(tokens).rstrip()):
            return None
        earliest_s = transcript.segments[-1].end if transcript.segments else 0.0
        start_s, end_s = (round((start + at) / SAMPLE_RATE, 3) for at in (span.start, span.stop))
        segment = Segment(
            id=len(transcript.segments),
            seek=start // HOP,
            start=max(start_s, earliest_s),
            end=max(end_s, earliest_s),
            text=text,
            tokens=tokens,
            temperature=attempt.temperature,
            avg_logprob=attempt.avg_logprob,
            compression_ratio=attempt.compression_ratio,
            no_speech_prob=no_speech_prob,
        )
        scored = zip(tokens, attempt.logprobs[span.tokens], strict=True)
        words = [(token, entry) for token, entry in scored if token < self._whisper.end]
        transcript.segments.append(segment)
        transcript.token_ids += (token for token, _ in words)
        transcript.logprobs += (entry[token].logprob for token, entry in words)
        self._tokens_left -= len(words)
        return Piece(
            segment=segment,
            text=text if segment.id else text.lstrip(),
            token_ids=[token for token, _ in words],
            logprobs=[entry for _, entry in words],
        )

    def _text(self, tokens: Sequence[int]) -> str:
        return self._model.tokenizer.decode([t for t in tokens if t < self._whisper.end])


def _one_of(*tokens: int) -> Sampling:
    """The likeliest of these tokens, with its logprob."""
    return Sampling(max_tokens=1, temperature=0.0, allowed_token_ids=tokens, logprobs=0)


def _unless_aborted(choice: CompletionOutput) -> CompletionOutput:
    if choice.finish_reason == "abort":
        raise _Aborted
    return choice


def _check_honoured(params: SamplingParams) -> None:
    for name in SamplingParams.__dataclass_fields__:
        value = getattr(params, name)
        if name not in _HONOURED and value not in (None, _NEUTRAL.get(name)):
            message = (
                f"{name} cannot be applied to a recording that is transcribed window by window"
            )
            raise InvalidRequest(message, param=name)
