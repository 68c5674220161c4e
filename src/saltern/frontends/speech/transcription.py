"""Turns a recording of any length into text, one window at a time.

Every question about a window is an ordinary request. So the windows of many recordings share the
engine's steps, and each survives a lost engine.
"""

import asyncio
import math
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.request import Sampling
from saltern.contracts.sampling import SamplingParams
from saltern.contracts.tenancy import Tenant
from saltern.frontends.outputs import CompletionOutput
from saltern.frontends.served import Job, ServedModel
from saltern.frontends.speech.attempts import NO_SPEECH_PROB, RETRY_TEMPERATURES, Attempt, judge
from saltern.frontends.speech.stitcher import OVERLAP, Phrase, Piece, Stitcher
from saltern.frontends.speech.window import Window, hear, placeholders
from saltern.text.speech import pauses
from saltern.text.speech.mel import SAMPLE_RATE, WINDOW, Samples
from saltern.text.speech.segments import read_spans
from saltern.text.speech.transcript import Transcript
from saltern.text.speech.whisper import Opening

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


@dataclass(frozen=True, slots=True)
class _Heard:
    phrases: list[Phrase]
    used: int  # of the window's samples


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
        self._retries = RETRY_TEMPERATURES if fallback and not params.temperature else ()
        self._retry_seed = 0 if params.seed is None else self.job.request.sampling.seed
        self._stitcher = Stitcher(self._whisper, self.transcript, params.max_tokens)
        self._uuid = uuid

    async def run(self, samples: Samples) -> AsyncGenerator[Piece | None, None]:
        """None says that it is accepted, unless Overloaded is raised instead. Closing aborts it."""
        transcript = self.transcript
        transcript.duration = len(samples) / SAMPLE_RATE
        try:
            async with aclosing(self._windows(samples)) as pieces:
                async for piece in pieces:
                    yield piece
        except _Aborted:
            transcript.finish_reason = "abort"
        else:
            transcript.finish_reason = "length" if self._stitcher.full else "stop"
        if not self.job.request.admitted:  # there was only silence
            yield None

    async def complete(self, samples: Samples) -> Transcript:
        async with aclosing(self.run(samples)) as pieces:
            async for _ in pieces:
                pass
        return self.transcript

    async def _windows(self, samples: Samples) -> AsyncGenerator[Piece | None, None]:
        # Only by timestamps does the model tell how much of a window it has dealt with.
        timestamps = self._opening.timestamps or len(samples) > WINDOW
        start = 0
        held: Phrase | None = None  # it may end in half a word, so the next window overlaps it
        while start < len(samples) and not self._stitcher.full:
            stop, window = await asyncio.to_thread(self._cut, samples, start)
            heard = _Heard([], stop - start)
            if window is not None:
                async with aclosing(self._transcribe(window, start, timestamps)) as progress:
                    async for item in progress:
                        if item is None:
                            yield None
                        else:
                            heard = item
            phrases = heard.phrases if held is None else self._stitcher.joined(held, heard.phrases)
            if phrases is None:  # go on from the cut, which at least repeats nothing
                assert held is not None
                phrases, held, start = [held], None, start + OVERLAP
            elif heard.used < stop - start:
                gap = pauses.gap_near(samples, start + heard.used)
                held, start = None, min(stop, max(gap, start + _LEAST_ADVANCE))
            elif _runs_on(heard, samples, stop):
                held, start = phrases.pop(), stop - OVERLAP
            else:
                held, start = None, stop
            for piece in self._stitcher.write(phrases):
                yield piece

    def _cut(self, samples: Samples, start: int) -> tuple[int, Window | None]:
        """The model makes up words for perfect silence, so it is given none."""
        stop = pauses.window_end(samples, start)
        sound = samples[start:stop]
        return stop, None if pauses.is_silent(sound) else hear(self._model, sound, self._uuid)

    async def _transcribe(
        self, window: Window, start: int, timestamps: bool
    ) -> AsyncGenerator[_Heard | None, None]:
        """None as in `run`, and then the answer, unless nobody speaks."""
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

        attempt = judge(choice, whisper, window.length, sampling.temperature)
        no_speech_prob = None
        suspect = attempt.doubtful or window.steady  # it can be sure of what it makes of hiss
        if suspect or self._opening.timestamps:
            asked = window.job(self.job.request, whisper.lead(opening), _one_of(whisper.no_speech))
            no_speech_prob = math.exp((await self._ask(asked)).cumulative_logprob or 0)
            if suspect and no_speech_prob > NO_SPEECH_PROB:
                return
        attempt = await self._improved(attempt, window, opening)
        spans, used = read_spans(attempt.tokens, whisper.no_timestamps + 1, window.length)
        if whisper.text(attempt.tokens).strip():
            transcript.language = opening.language
        shown = no_speech_prob if self._opening.timestamps else None
        phrases = [Phrase(attempt=attempt, span=s, seek=start, no_speech_prob=shown) for s in spans]
        yield _Heard(phrases, used)

    async def _improved(self, attempt: Attempt, window: Window, opening: Opening) -> Attempt:
        """Draw again, ever hotter, until an answer is sound. If none is, keep the likeliest."""
        attempts = [attempt]
        for temperature in self._retries:
            if not (attempt.loops or attempt.doubtful):
                return attempt
            sampling = replace(
                self.job.request.sampling, temperature=temperature, seed=self._retry_seed
            )
            choice = await self._ask(self._decoding(window, opening, sampling))
            attempts.append(attempt := judge(choice, self._whisper, window.length, temperature))
        return max(attempts, key=lambda each: (not each.loops, each.avg_logprob))

    def _decoding(self, window: Window, opening: Opening, sampling: Sampling) -> Job:
        prompt = self._whisper.prompt(opening)
        room = self._model.info.max_model_len - len(window.placeholders) - len(prompt)
        sampling = replace(
            sampling,
            max_tokens=room,
            logprobs=sampling.logprobs or 0,
            transcript=self._whisper.rules(timestamps=opening.timestamps),
        )
        return window.job(self.job.request, prompt, sampling)

    async def _ask(self, job: Job) -> CompletionOutput:
        async with aclosing(self._model.run(job)) as updates:
            result, _ = await anext(updates)
            async for _ in updates:
                pass
        return _unless_aborted(result.outputs[0])


def _runs_on(heard: _Heard, samples: Samples, stop: int) -> bool:
    """Whether speech goes right up to a window's end, and on past it."""
    if not heard.phrases or stop == len(samples):
        return False
    return heard.phrases[-1].span.stop > heard.used - OVERLAP // 2 and not pauses.is_pause(
        samples, stop
    )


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
