"""The requests about one window of sound. Each opens with it, so only the first encodes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from saltern.contracts.media import Media, Tile
from saltern.contracts.request import Request, Sampling, new_key
from saltern.frontends.served import Job, ServedModel
from saltern.text.speech.mel import Samples, log_mel
from saltern.text.speech.pauses import is_steady


@dataclass(frozen=True, slots=True)
class Window:
    placeholders: tuple[int, ...]
    media: Media
    length: int  # in samples
    steady: bool

    def job(self, like: Request, tokens: Sequence[int], sampling: Sampling) -> Job:
        """`tokens` are the decoder's prompt. The tenant, salt and so on are those of `like`."""
        request = replace(
            like,
            prompt=(*self.placeholders, *tokens),
            media=(self.media,),
            sampling=sampling,
            key=new_key(),
        )
        return Job(request=request, n=1, logprobs=sampling.logprobs is not None)


def placeholders(model: ServedModel) -> tuple[int, ...]:
    """The positions that a window fills. No penalty minds a token that is never drawn."""
    assert model.info.media is not None
    return (model.require_speech().start,) * model.info.media.tile_tokens


def hear(model: ServedModel, samples: Samples, uuid: str | None = None) -> Window:
    """It blocks."""
    tile = Tile(start=0, data=log_mel(samples, model.require_speech().bins).tobytes())
    media = Media(modality="audio", tiles=(tile,), uuid=uuid)
    return Window(placeholders(model), media, len(samples), is_steady(samples))
