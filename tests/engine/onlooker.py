"""A backend with a media encoder and no arithmetic. Its answers depend on every row it is given."""

import zlib
from dataclasses import replace

import numpy as np

from saltern.contracts.media import Media, MediaShape, Tile
from tests.engine.proofreader import Proofreader
from tests.engine.rig import Rig, make_prompt, make_request
from tests.engine.script import WORDS

SHAPE = MediaShape(modalities=("image", "video"), tile_bytes=8, tile_tokens=20)
PLACEHOLDER = 7


class Encoder:
    stages = 4

    def __init__(self, shape):
        self.shape = shape
        self.finished = []  # the tiles
        self.on_stage = lambda: None

    def begin(self, tile):
        self._tile, self._left = tile, self.stages

    def advance(self):
        self.on_stage()
        self._left -= 1
        if self._left:
            return None
        self.finished.append(self._tile)
        return rows_of(self._tile, self.shape.tile_tokens)


class Onlooker(Proofreader):
    """A position's key is a checksum of the one before, its token or row, and the adapter."""

    def __init__(self, shape=SHAPE, window=None):
        super().__init__(window, hybrid=True)
        if window is None:
            self.footprint = replace(self.footprint, window_bytes_per_token=0)
        self.media_encoder = Encoder(shape)

    def forward(self, slices):
        size, self.rows = self.capacity.block_size, []
        for s in slices:
            inputs = list(s.tokens[s.start : s.stop])
            for position, rows in s.embedded:
                assert s.start <= position < position + len(rows) <= s.stop
                inputs[position - s.start : position - s.start + len(rows)] = rows[:, 0]
            tables = [table for table in (s.blocks, s.window_blocks) if table is not None]
            block, offset = divmod(s.start - 1, size)
            (key,) = {self.keys[table[block]][offset] for table in tables} if s.start else {0}
            for position, value in enumerate(inputs, s.start):
                key = _chain(key, value, s.adapter)
                for table in tables:
                    self.keys[table[position // size]][position % size] = key
                self.rows += [key] * (position >= s.stop - s.wanted)


def rows_of(tile, count):
    return (zlib.crc32(tile) % 2**20 + np.arange(count, dtype=np.float32))[:, None]


def first_logprob(request, shape=SHAPE):
    """What the first token must score, worked out with no engine."""
    inputs, key = list(request.prompt), 0
    for tile in (tile for media in request.media for tile in media.tiles):
        rows = rows_of(tile.data, shape.tile_tokens)
        inputs[tile.start : tile.start + len(rows)] = rows[:, 0]
    for value in inputs:
        key = _chain(key, value, slot_of(request))
    return -float(key)


def slot_of(request):
    return 0 if request.adapter is None else zlib.crc32(request.adapter.digest.encode())


def _chain(key, value, adapter):
    return zlib.crc32(f"{int(value)} {adapter}".encode(), key)


def showing(*parts, uuid=None, gap=1, shape=SHAPE, **options):
    """A number is so much text, a tuple is tokens, and a string is an image, a tile a letter."""
    prompt, media = [], []
    for part in parts:
        if not isinstance(part, str):
            prompt += make_prompt(part, seed=part) if isinstance(part, int) else part
            continue
        tiles = []
        for letter in part:
            tiles.append(Tile(start=len(prompt), data=letter.encode() * shape.tile_bytes))
            prompt += [PLACEHOLDER] * shape.tile_tokens + [8] * gap
        media.append(Media(modality=shape.modalities[0], tiles=tuple(tiles), uuid=uuid))
    return replace(make_request(prompt, **options), media=tuple(media))


class SeeingRig(Rig):
    """A stage of its encoder takes `stage_ms` on the engine's clock."""

    def __init__(self, shape=SHAPE, window=None, stage_ms=1.0, **options):
        super().__init__(Onlooker(shape, window), WORDS, **options)
        self.encoder = self.runner.media_encoder
        self.encoder.on_stage = lambda: self.clock.wait(stage_ms)

    @property
    def encoded(self):
        """The letters of the tiles that were encoded since this was last asked."""
        tiles, self.encoder.finished = self.encoder.finished, []
        return "".join(tile[:1].decode() for tile in tiles)

    def add(self, request):
        group = self.engine.prepare(request)
        group.adapter_slot = slot_of(request)
        self.engine.add(group)
        return group
