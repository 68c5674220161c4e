"""Images, video and audio, as an engine takes them: decoded, and cut to the encoder's size."""

from dataclasses import dataclass, field
from typing import Literal

from saltern.contracts.limits import MAX_UUID_BYTES
from saltern.contracts.unicode import well_formed

Modality = Literal["image", "video", "audio"]

UUID_RULE = f"must have a uuid of 1 to {MAX_UUID_BYTES} bytes of UTF-8, or none"


def is_uuid(given: object) -> bool:
    return (
        isinstance(given, str)
        and 1 <= len(given) <= MAX_UUID_BYTES
        and well_formed(given) == given
        and len(given.encode()) <= MAX_UUID_BYTES
    )


@dataclass(frozen=True, slots=True, kw_only=True)
class Tile:
    """One input of a model's media encoder: a square of an image, a frame, or a window of sound.

    The encoder's rows take the place of the prompt's tokens from `start` on.
    """

    start: int
    data: bytes = field(repr=False)  # in the layout that the model's encoder takes


@dataclass(frozen=True, slots=True, kw_only=True)
class Media:
    """One of a caller's files. It carries no hash: the engine hashes the tiles itself."""

    modality: Modality
    tiles: tuple[Tile, ...]  # in the prompt's order
    uuid: str | None = None  # the caller's name for it, which is only passed on in events


@dataclass(frozen=True, slots=True, kw_only=True)
class MediaShape:
    """What a model's media encoder takes and gives."""

    modalities: tuple[Modality, ...]
    tile_bytes: int
    tile_tokens: int  # the prompt positions that one tile fills
    # Every prompt opens with exactly one tile and goes on with tokens, which alone have logits.
    leads: bool = False
