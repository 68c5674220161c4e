"""Turns a prompt with images or video into tokens and tiles.

First the files' headers give the tokens. Pixels are decoded last, once the whole request is known
to be good and to fit.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from saltern.contracts.errors import InvalidOption, InvalidRequest
from saltern.contracts.limits import MAX_FETCHED_BYTES, MAX_MEDIA_PARTS, MAX_TILE_BYTES
from saltern.contracts.media import MediaShape
from saltern.formats.media.reader import MediaReader, require_extra
from saltern.frontends.prompts.prompt import Placed, Prompt
from saltern.frontends.prompts.tile_cache import Cut, TileCache
from saltern.text.chat import ChatTemplate
from saltern.text.conversation import Conversation
from saltern.text.tokenizer import Tokenizer, TokenLimit
from saltern.text.vision.choices import Choices
from saltern.text.vision.idefics3 import Layout
from saltern.text.vision.parts import MediaPart
from saltern.text.vision.registry import Processor
from saltern.text.vision.slots import Slots

_LONGEST_VIDEO_S = 10**10  # centuries: only a damaged timestamp gives more


@dataclass(frozen=True, slots=True, kw_only=True)
class _File:
    part: MediaPart
    layout: Layout
    tiles: Callable[[], Sequence[bytes]]  # decodes it


@dataclass(frozen=True, slots=True, kw_only=True)
class Vision:
    """Its methods block, and may wait for a URL: call them through `reader.run` from a loop."""

    processor: Processor
    shape: MediaShape
    choices: Choices
    tokenizer: Tokenizer
    reader: MediaReader
    owner: Hashable = None  # only its files are found in the cache, lest timing betray another's
    reserve: Callable[[int], None] | None = None  # told of bytes that will be held, and may raise
    max_tile_bytes: int = MAX_TILE_BYTES
    cache: TileCache = field(default_factory=TileCache)

    def chat(self, template: ChatTemplate, conversation: Conversation, limit: TokenLimit) -> Prompt:
        choices = self.choices.with_kwargs(
            conversation.mm_processor_kwargs, conversation.media_io_kwargs
        )
        slots = Slots()
        lifted = replace(conversation, messages=slots.lift(conversation.messages))
        self._check_count(slots.parts, limit, "messages")
        rendered = template.render(lifted, limit=limit, as_parts=slots.as_parts)
        texts, parts = slots.take_out(rendered.text, self.processor.image_token)
        files = self._open(parts, choices, limit, "messages")
        tokens = template.tokenize(replace(rendered, text=_woven(texts, files)))
        return self._expanded(tokens, files, limit, "messages")

    def plain(
        self,
        prompt: str | Sequence[int],
        parts: Sequence[MediaPart],
        limit: TokenLimit,
        *,
        param: str,
        add_special_tokens: bool = True,
        mm_processor_kwargs: object = None,
        media_io_kwargs: object = None,
    ) -> Prompt:
        """Part `i` takes the place of the prompt's placeholder `i`."""
        choices = self.choices.with_kwargs(mm_processor_kwargs, media_io_kwargs)
        self._check_count(parts, limit, param)
        image, video = self.processor.image_token, self.processor.video_token
        if isinstance(prompt, str):
            self.tokenizer.refuse_far_too_long(prompt, limit, param=param)
            if any(part.modality == "video" for part in parts):
                prompt = prompt.replace(video, image)
            self._check_places(prompt.count(image), parts, param)
            files = self._open(parts, choices, limit, param)
            text = _woven(prompt.split(image), files)
            tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        else:
            place = self._image_id()
            self._check_places(prompt.count(place), parts, param)
            files = self._open(parts, choices, limit, param)
            runs = iter(self.tokenizer.encode_many([file.layout.text for file in files]))
            tokens = [new for old in prompt for new in (next(runs) if old == place else (old,))]
        return self._expanded(tokens, files, limit, param)

    def _check_count(self, parts: Sequence[MediaPart], limit: TokenLimit, param: str) -> None:
        if len(parts) > MAX_MEDIA_PARTS:
            rule = f"at most {MAX_MEDIA_PARTS} images and videos, got {len(parts)}"
            raise InvalidRequest(f"{param} may have {rule}", param=param)
        if (least := len(parts) * self.shape.tile_tokens) > limit.tokens:
            raise limit.refusal(f"{least} tokens or more, for {len(parts)} files,", param=param)
        for part in parts[:1]:
            try:
                require_extra()
            except InvalidOption as error:
                raise part.refusal(f"is {part.noun}. {error}") from None

    def _check_places(self, count: int, parts: Sequence[MediaPart], param: str) -> None:
        if count != len(parts):
            raise InvalidRequest(
                f"{param} needs one {self.processor.image_token} for each of its {len(parts)} "
                f"images and videos, got {count}",
                param=param,
            )

    def _open(
        self, parts: Sequence[MediaPart], choices: Choices, limit: TokenLimit, param: str
    ) -> list[_File]:
        files: list[_File] = []
        fetched_bytes = tiles = 0
        for part in parts:
            data = self._fetch(part)
            fetched_bytes += len(data) if isinstance(data, bytes) else 0
            if fetched_bytes > MAX_FETCHED_BYTES:
                limits = f"{fetched_bytes} bytes, and the limit is {MAX_FETCHED_BYTES}"
                raise part.refusal(f"brings the files of this request to {limits}")
            files.append(self._file(part, data, choices.with_detail(part.detail)))
            tiles += files[-1].layout.tiles
            if (least := tiles * self.shape.tile_tokens) > limit.tokens:
                raise _too_long(f"{least} tokens or more", files, limit, param)
        return files

    def _fetch(self, part: MediaPart) -> Any:
        """The file's bytes, or a PIL image as it is."""
        if hasattr(part.source, "getbands") and part.modality == "image":
            return part.source
        data = self.reader.fetch(part.source, part=part.where)
        if self.reserve is not None:
            self.reserve(len(data))
        return data

    def _file(self, part: MediaPart, data: Any, choices: Choices) -> _File:
        key = None
        if isinstance(data, bytes):
            key = self.owner, hashlib.sha256(data).digest(), part.modality, choices
        if cut := self.cache.get(key):
            return _File(part=part, layout=cut.layout, tiles=partial(tuple, cut.tiles))
        if part.modality == "image":
            size = self.reader.image_size(data, part=part.where)
            layout = self.processor.lay_out_image(*size, choices)
        else:
            with self.reader.video(data, part=part.where) as video:
                facts = (video.width, video.height), video.frame_count, video.fps, video.duration_s
            if video.duration_s > _LONGEST_VIDEO_S:
                raise part.refusal(f"is damaged: its frames span {video.duration_s:.3g} s")
            layout = self.processor.lay_out_video(*facts, choices)
        return _File(part=part, layout=layout, tiles=partial(self._cut, part, data, layout, key))

    def _cut(self, part: MediaPart, data: Any, layout: Layout, key: Hashable) -> Sequence[bytes]:
        if cut := self.cache.get(key):  # a request may hold one file twice
            return cut.tiles
        if part.modality == "image":
            picture = self.reader.image(data, part=part.where, fit=lambda *_: layout.size)
            tiles = tuple(self.processor.cut(picture, layout))
        else:
            with self.reader.video(data, part=part.where) as video:
                frames = video.frames(layout.frames, size=layout.size)
                tiles = tuple(t for f in frames for t in self.processor.cut(f.image, layout))
        if len(tiles) != layout.tiles:
            raise part.refusal(f"is damaged: {len(tiles)} of {layout.tiles} frames could be read")
        if key is not None:
            self.cache.put(key, Cut(layout, tiles))
        return tiles

    def _expanded(
        self, tokens: list[int], files: Sequence[_File], limit: TokenLimit, param: str
    ) -> Prompt:
        """`tokens` has one image token for each tile."""
        if not files:
            limit.check(len(tokens), param=param)
            return Prompt(tokens)
        place, width = self._image_id(), self.shape.tile_tokens
        tiles = sum(file.layout.tiles for file in files)
        if tokens.count(place) != tiles:
            rule = f"spells {self.processor.image_token} as a token, where it has no image"
            raise InvalidRequest(f"{param} {rule}", param=param)
        if (length := len(tokens) + tiles * (width - 1)) > limit.tokens:
            raise _too_long(f"{length} tokens", files, limit, param)
        expanded: list[int] = []
        starts = []
        for token in tokens:
            if token == place:
                starts.append(len(expanded))
            expanded += [token] * (width if token == place else 1)
        placed = []
        for file in files:
            placed.append(Placed(file.part, tuple(starts[: file.layout.tiles]), width, file.tiles))
            del starts[: file.layout.tiles]
        return Prompt(expanded, tuple(placed), partial(self._admit, files, param))

    def _admit(self, files: Sequence[_File], param: str) -> None:
        size_bytes = sum(file.layout.tiles for file in files) * self.shape.tile_bytes
        if size_bytes > self.max_tile_bytes:
            sizes = f"{size_bytes} bytes of tiles, and the limit is {self.max_tile_bytes}"
            raise InvalidRequest(f"{param} becomes {sizes}{_advice(files)}", param=param)
        if self.reserve is not None:
            self.reserve(size_bytes)

    def _image_id(self) -> int:
        return self.tokenizer.encode(self.processor.image_token, add_special_tokens=False)[0]


def _woven(texts: Sequence[str], files: Sequence[_File]) -> str:
    pairs = zip(files, texts[1:], strict=True)
    return texts[0] + "".join(file.layout.text + text for file, text in pairs)


def _too_long(size: str, files: Sequence[_File], limit: TokenLimit, param: str) -> InvalidRequest:
    return InvalidRequest(f"{limit.refusal(size, param=param)}{_advice(files)}", param=param)


def _advice(files: Sequence[_File]) -> str:
    largest = max(files, key=lambda file: file.layout.tiles)
    if (tiles := largest.layout.tiles) == 1:
        return ""
    remedy = "A detail of low, or mm_processor_kwargs.do_image_splitting false, makes it one"
    if largest.part.modality == "video":
        remedy = "media_io_kwargs.video.num_frames makes them fewer"
    return f". {largest.part.where} takes {tiles} tiles. {remedy}"
