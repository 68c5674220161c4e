"""A prompt's tokens, with the files whose tiles will stand in some of their places."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.media import Media, Tile
from saltern.frontends.prompts.truncation import Truncation
from saltern.text.vision.parts import MediaPart


@dataclass(frozen=True, slots=True)
class Placed:
    part: MediaPart
    starts: tuple[int, ...]  # of each tile
    tile_tokens: int
    decode: Callable[[], Sequence[bytes]]


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    files: tuple[Placed, ...] = ()
    admit: Callable[[], None] | None = None  # raises if there is no room for the tiles

    def media(self) -> tuple[Media, ...]:
        """Decodes the files, so it blocks. Raises InvalidRequest or Overloaded."""
        if self.admit is not None:
            self.admit()
        return tuple(
            Media(
                modality=file.part.modality,
                tiles=tuple(
                    Tile(start=start, data=data)
                    for start, data in zip(file.starts, file.decode(), strict=True)
                ),
                uuid=file.part.uuid,
            )
            for file in self.files
        )

    def truncated(self, truncation: Truncation) -> "Prompt":
        """Only text is ever cut."""
        tokens = truncation.cut(self.tokens)
        shift = len(self.tokens) - len(tokens) if truncation.side == "left" else 0
        files = []
        for file in self.files:
            starts = tuple(start - shift for start in file.starts)
            if starts[0] < 0 or starts[-1] + file.tile_tokens > len(tokens):
                raise InvalidRequest(
                    f"truncate_prompt_tokens would cut {file.part.where}, which is "
                    f"{file.part.noun}. Leave that part out, or keep more tokens",
                    param="truncate_prompt_tokens",
                )
            files.append(replace(file, starts=starts))
        return replace(self, tokens=tokens, files=tuple(files))
