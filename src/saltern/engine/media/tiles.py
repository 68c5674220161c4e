"""A request's tiles: checked against the model's encoder, hashed, and found by position."""

from bisect import bisect_left, bisect_right

from saltern.contracts.block_extras import Mark, mark_of, tile_hash
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.media import UUID_RULE, Media, MediaShape, is_uuid
from saltern.contracts.request import Request


class Tiles:
    """All of one request, in the prompt's order. Making it takes time, and no lock."""

    def __init__(self, media: tuple[Media, ...], shape: MediaShape) -> None:
        self.tokens = shape.tile_tokens
        self.leading = shape.tile_tokens if shape.leads else 0  # positions that are only stored
        self.starts = [tile.start for each in media for tile in each.tiles]
        self.data = [tile.data for each in media for tile in each.tiles]
        self.hashes: list[bytes] = []
        self.marks: tuple[Mark, ...] = ()
        for each in media:
            self.hashes += (hashes := list(map(tile_hash, each.tiles)))
            self.marks += (mark_of(each, self.tokens, hashes),)

    def within(self, start: int, stop: int) -> range:
        """The tiles that have a row at any of these positions."""
        return range(bisect_right(self.starts, start - self.tokens), bisect_left(self.starts, stop))

    def shares_block_with_sequel(self, index: int, block_size: int) -> bool:
        """Tell whether a prompt that goes on differently after this tile's medium needs it."""
        start = self.starts[index]
        stop = self.marks[bisect_right(self.marks, start, key=lambda mark: mark.stop)].stop
        return start + self.tokens > stop - stop % block_size


def tiles_of(request: Request, shape: MediaShape | None) -> Tiles | None:
    """Raises InvalidRequest."""
    if shape is None:
        if request.media:
            raise _refusal("This model takes only text.")
        return None
    free = 0  # the first position that no tile has taken
    for number, media in enumerate(request.media):
        _check_media(f"media[{number}]", media, shape)
        for index, tile in enumerate(media.tiles):
            name, last = f"Tile {index} of media[{number}]", len(request.prompt) - shape.tile_tokens
            if not isinstance(tile.data, bytes) or len(tile.data) != shape.tile_bytes:
                raise _refusal(f"{name} must have {shape.tile_bytes} bytes.")
            if not isinstance(tile.start, int) or not free <= tile.start <= last:
                raise _refusal(
                    f"{name} starts at {tile.start!r}, but its {shape.tile_tokens} tokens must "
                    f"follow those of earlier tiles, within the prompt's {len(request.prompt)}."
                )
            free = tile.start + shape.tile_tokens
    if shape.leads:
        _check_lead(request, free, shape)
    return Tiles(request.media, shape) if request.media else None


def _check_media(name: str, media: Media, shape: MediaShape) -> None:
    if media.modality not in shape.modalities:
        takes = " and ".join(shape.modalities)
        raise _refusal(f"{name} is {media.modality}, and this model takes {takes}.")
    if not media.tiles:
        raise _refusal(f"{name} has no tiles.")
    if media.uuid is not None and not is_uuid(media.uuid):
        raise _refusal(f"{name} {UUID_RULE}.")


def _check_lead(request: Request, filled: int, shape: MediaShape) -> None:
    if filled != shape.tile_tokens or len(request.prompt) <= filled:
        raise _refusal(
            f"This model needs one tile of {' or '.join(shape.modalities)} at the start of its "
            "prompt, and tokens after it."
        )
    if request.sampling.prompt_logprobs is not None:
        message = "This model gives no prompt_logprobs, since most of its prompt is not text."
        raise InvalidRequest(message, param="prompt_logprobs")


def _refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="media")
