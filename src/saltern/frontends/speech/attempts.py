"""Judges the model's answer for one window of sound."""

import zlib
from dataclasses import dataclass

from saltern.frontends.outputs import CompletionOutput, Logprob
from saltern.text.speech.mel import SAMPLE_RATE
from saltern.text.speech.whisper import Whisper

# Whisper's own thresholds.
RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
NO_SPEECH_PROB = 0.6
_DOUBTFUL_LOGPROB = -1.0
_REPETITIVE_RATIO = 2.4

_FASTEST_TOKENS_PER_S = 10  # a chorus repeats too, but a loop is also faster than any speaker


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    tokens: list[int]  # without the ending
    logprobs: list[dict[int, Logprob]]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    loops: bool

    @property
    def doubtful(self) -> bool:
        return self.avg_logprob < _DOUBTFUL_LOGPROB


def judge(choice: CompletionOutput, whisper: Whisper, length: int, temperature: float) -> Attempt:
    """`length` is the window's, in samples."""
    assert choice.logprobs is not None
    scored = zip(choice.token_ids, choice.logprobs, strict=True)
    scores = [entry[token].logprob for token, entry in scored]
    # An opening timestamp's low score says only that <|notimestamps|> could have come instead.
    if len(scores) > 1 and choice.token_ids[0] > whisper.no_timestamps:
        del scores[0]
    ended = choice.finish_reason == "stop"
    tokens = choice.token_ids[: -1 if ended else None]
    text = whisper.text(tokens).encode()
    ratio = len(text) / len(zlib.compress(text))
    too_fast = len(tokens) > _FASTEST_TOKENS_PER_S * length / SAMPLE_RATE
    return Attempt(
        tokens=tokens,
        logprobs=choice.logprobs,
        temperature=temperature,
        avg_logprob=sum(scores) / len(scores),
        compression_ratio=ratio,
        loops=ratio > _REPETITIVE_RATIO and (too_fast or not ended),
    )
