"""What a recording becomes, and the subtitle files that hold it."""

import html
from dataclasses import dataclass, field

from saltern.contracts.request import FinishReason


@dataclass(frozen=True, slots=True, kw_only=True)
class Segment:
    """A phrase. The last four fields are those of its whole window, under OpenAI's names."""

    id: int
    seek: int  # where its window starts, in hundredths of a second
    start: float  # in seconds, like the next
    end: float
    text: str
    tokens: list[int]  # with its timestamps, which count from `seek`
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float | None  # None unless timestamps were asked for


@dataclass(slots=True, kw_only=True)
class Transcript:
    duration: float  # of the recording, in seconds
    language: str | None = None  # the code of what is spoken; None if nothing was
    segments: list[Segment] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # of the text, without timestamps
    logprobs: list[float] = field(default_factory=list)  # one for each of them
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0  # of every window, with the positions that its sound fills
    cached_tokens: int = 0

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).lstrip()

    def srt(self) -> str:
        return "".join(
            f"{number}\n{_times(segment, ',')}\n{_line(segment).replace('-->', '->')}\n\n"
            for number, segment in enumerate(self.segments, start=1)
        )

    def vtt(self) -> str:
        return "WEBVTT\n\n" + "".join(
            f"{_times(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n"
            for segment in self.segments
        )


def _line(segment: Segment) -> str:
    """A blank line would end the cue."""
    return " ".join(segment.text.split())


def _times(segment: Segment, point: str) -> str:
    def clock(time_s: float) -> str:
        seconds, milliseconds = divmod(round(time_s * 1000), 1000)
        hours, minutes = divmod(seconds // 60, 60)
        return f"{hours:02}:{minutes:02}:{seconds % 60:02}{point}{milliseconds:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
