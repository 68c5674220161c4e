"""The prompt and the tiles of Idefics3, SmolVLM and SmolVLM2.

An image is scaled, stretched to whole tiles and cut up, and one more tile shows all of it. Each
frame of a video is one tile, under its time. A tile is uint8 RGB, [height, width, 3].
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from saltern.contracts.limits import MAX_VIDEO_FRAMES
from saltern.text.vision.choices import MAX_EDGE, Choices

if TYPE_CHECKING:
    from PIL.Image import Image

_LANCZOS = 1  # pillow's number for it
_FENCE, _WHOLE = "<fake_token_around_image>", "<global-img>"
_SKIPPED_S = 1  # at each end of a long video
_ONES = (
    *("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """What a file will become. Its header is enough to know that."""

    text: str  # in place of the placeholder, with one image token for each tile
    tiles: int
    size: tuple[int, int]  # to decode to: width and height
    grid: tuple[int, int] | None = None  # columns and rows, if it is split
    frames: tuple[int, ...] = ()  # of a video


@dataclass(frozen=True, slots=True, kw_only=True)
class Idefics3:
    image_token: ClassVar[str] = "<image>"
    video_token: ClassVar[str] = "<video>"  # only ever text

    edge: int  # of a tile, in pixels
    defaults: Choices

    @classmethod
    def read(cls, images: Mapping[str, Any], videos: Mapping[str, Any]) -> "Idefics3":
        """From the settings of transformers' two processors. Raises ValueError."""
        if images.get("resample", _LANCZOS) != _LANCZOS:
            raise ValueError(f"resample must be {_LANCZOS}, which is Lanczos")
        sampling = videos.get("video_sampling") or images.get("video_sampling") or {}
        if not isinstance(sampling, Mapping):
            raise ValueError("video_sampling must be an object")
        frames = videos.get("num_frames") or sampling.get("max_frames", 64)
        fps = videos.get("fps") or sampling.get("fps", 1)
        if type(frames) is not int or frames < 1 or type(fps) not in (int, float):
            raise ValueError("video_sampling must have a max_frames and an fps")
        if not 0 < fps < math.inf:
            raise ValueError("fps must be above 0")
        defaults = Choices(
            split=bool(images.get("do_image_splitting", True)),
            longest_edge=_edge(images, "size", 4 * 364) if images.get("do_resize", True) else None,
            most_frames=min(frames, MAX_VIDEO_FRAMES),
            fps=fps,
        )
        return cls(edge=_edge(images, "max_image_size", 364), defaults=defaults)

    @property
    def tile_bytes(self) -> int:
        return self.edge * self.edge * 3

    def lay_out_image(self, width: int, height: int, choices: Choices) -> Layout:
        size = _scaled(width, height, choices.longest_edge)
        whole = f"{_FENCE}{_WHOLE}{self.image_token}{_FENCE}"
        columns, rows = self._grid(*size) if choices.split else (1, 1)
        if columns == rows == 1:
            return Layout(text=whole, tiles=1, size=size)
        lines = [
            "".join(f"{_FENCE}<row_{row}_col_{n + 1}>{self.image_token}" for n in range(columns))
            for row in range(1, rows + 1)
        ]
        text = "\n".join([*lines, "", whole])
        return Layout(text=text, tiles=columns * rows + 1, size=size, grid=(columns, rows))

    def lay_out_video(
        self, size: tuple[int, int], count: int, fps: float, duration_s: float, choices: Choices
    ) -> Layout:
        """`count` and `fps` are those of the file."""
        frames = _sampled(count, fps, duration_s, choices)
        text = (
            f"You are provided the following series of {_in_words(len(frames))} frames from a "
            f"{timedelta(seconds=int(duration_s))} [H:MM:SS] video.\n"
        )
        for index in frames:
            minutes, seconds = divmod(int(index / fps), 60)
            text += f"\nFrame from {minutes:02}:{seconds:02}:"
            text += f"{_FENCE}{_WHOLE}{self.image_token}{_FENCE}"
        size = _scaled(*size, choices.longest_edge)
        return Layout(text=text + "\n\n", tiles=len(frames), size=size, frames=frames)

    def cut(self, picture: "Image", layout: Layout) -> Iterator[bytes]:
        """The tiles of an image or a frame, which has been decoded to the layout's size."""
        edge = self.edge
        if layout.grid is not None:
            columns, rows = layout.grid
            picture = picture.resize((columns * edge, rows * edge), _LANCZOS)
            for top in range(0, rows * edge, edge):
                for left in range(0, columns * edge, edge):
                    yield picture.crop((left, top, left + edge, top + edge)).tobytes()
        yield picture.resize((edge, edge), _LANCZOS).tobytes()

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        longer = math.ceil(max(width, height) / self.edge)
        shorter = _shorter_side(width, height, longer * self.edge)
        shorter = max(math.ceil(shorter / self.edge), 1)
        return (longer, shorter) if width >= height else (shorter, longer)


def _edge(settings: Mapping[str, Any], name: str, default: int) -> int:
    match settings.get(name, {"longest_edge": default}):
        case {"longest_edge": int(edge)} if 1 <= edge <= MAX_EDGE:
            return edge
    raise ValueError(f"{name} must have a longest_edge from 1 to {MAX_EDGE}")


def _shorter_side(width: int, height: int, longer: int) -> int:
    """In floats, and in this order, since a rounding can add or remove a row of tiles."""
    return int(longer / (width / height) if width >= height else longer * (width / height))


def _scaled(width: int, height: int, longest: int | None) -> tuple[int, int]:
    if longest is None:
        return width, height
    shorter = _shorter_side(width, height, longest)
    shorter = max(shorter + shorter % 2, 1)
    return (longest, shorter) if width >= height else (shorter, longest)


def _sampled(count: int, fps: float, duration_s: float, choices: Choices) -> tuple[int, ...]:
    """Frames at even steps, the first and the last among them unless the video is long."""
    wanted, first, last = choices.most_frames, 0, count - 1
    if choices.fps is not None:
        wanted = max(min(round(choices.fps * duration_s), wanted), 1)
        inner = int(_SKIPPED_S * fps), min(int(count - _SKIPPED_S * fps), last)
        if duration_s - 2 * _SKIPPED_S > choices.most_frames * choices.fps and inner[0] < inner[1]:
            first, last = inner
    if wanted == 1:
        return (first,)
    step = (last - first) / (wanted - 1)
    return tuple(sorted({last, *(int(n * step + first) for n in range(wanted - 1))}))


def _in_words(number: int) -> str:
    """From 1 to 999, in the British form that the model was trained on."""
    if number >= 100:
        rest = f" and {_in_words(number % 100)}" if number % 100 else ""
        return f"{_ONES[number // 100 - 1]} hundred{rest}"
    if number >= 20:
        return _TENS[number // 10 - 2] + (f"-{_ONES[number % 10 - 1]}" if number % 10 else "")
    return _ONES[number - 1]
