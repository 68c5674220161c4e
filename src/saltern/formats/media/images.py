"""Decodes an image to upright RGB."""

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from saltern.contracts.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE
from saltern.formats.media.wire import Refused

# Among Pillow's other formats is one that starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_SMALL_PIXELS = 16_000_000
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")
_PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_CHUNK_BYTES = 2**16
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = [_TURNS[orientation] for orientation in (5, 6, 7, 8)]


class ImageFile:
    """Of an animation or several pages, the first. Opening it reads only headers."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._head = file.read(32)
        try:
            image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        except UnidentifiedImageError:
            if self._head[4:12] in _HEIF_BRANDS:
                raise Refused("HEIC images are not read. Convert it to JPEG.") from None
            raise Refused(
                "the file is damaged, or is not a JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF image"
            ) from None
        check_size(*image.size)
        if image.format == "PNG":  # whose EXIF may follow its rows
            for length in _png_chunks(file, b"eXIf"):
                image.info["exif"] = file.read(min(length, _CHUNK_BYTES))
        self._image = image
        self._turn = None if image.format == "TIFF" else _turn(image)  # Pillow turns a TIFF
        self.size = (image.height, image.width) if self._turn in _SIDEWAYS else image.size
        self.large = image.width * image.height > _SMALL_PIXELS

    def check_rows(self) -> None:
        """Pillow would make up the rows that a header promises and the data lacks."""
        if self._image.format == "PNG":
            _check_png(self._file, self._head)
        elif self._image.format in ("JPEG", "MPO"):
            blocks = self._image.width * self._image.height // 64  # each takes at least a bit
            if 8 * os.fstat(self._file.fileno()).st_size < blocks:
                raise ValueError("it has too little data for its size")

    def decode(self) -> Image.Image:
        self._image.load()
        return _rgb(self._image, self._turn)


def check_size(width: int, height: int, what: str = "the image") -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise Refused(
            f"{what} has {width} x {height} = {width * height} pixels, and the limit is "
            f"{MAX_IMAGE_PIXELS} ({MAX_IMAGE_PIXELS // 10**6} megapixels)"
        )
    if not 0 < min(width, height) <= max(width, height) <= MAX_IMAGE_SIDE:
        raise Refused(f"{what} is {width} x {height}, and a side must be 1 to {MAX_IMAGE_SIDE}")


def upright_rgb(image: Image.Image) -> Image.Image:
    """The result may be `image` itself, which is not changed."""
    image.load()
    return _rgb(image, _turn(image))


def _turn(image: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # viewers show an image whose metadata is damaged
        exif = Image.Image.getexif(image)  # a PNG's own method would decode it
        return _TURNS.get(exif.get(ExifTags.Base.Orientation, 1))
    return None


def _rgb(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    """What is transparent shows white."""
    if image.mode[0] in "IF":
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)


def resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image if size == image.size else image.resize(size, Image.Resampling.LANCZOS)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys at 255, and so turn nearly all of a 16-bit image white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = (values >> 8).astype(np.uint8)  # as Pillow reads 16-bit colour
    else:  # these modes have no range of their own
        values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
        most = float(values.max())
        ranges = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        values *= 255 / next((white for white in ranges if most <= white), most)
        grey = values.clip(0, 255, out=values).round(out=values).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[np.asarray(image) == clear] = 255
    return Image.fromarray(grey)


def _png_chunks(file: IO[bytes], wanted: bytes) -> Iterator[int]:
    """The length of each chunk of a kind, with the file at its data."""
    start, kind = 8, b""
    while kind != b"IEND" and file.seek(start) and len(header := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        start += length + 12
        if kind == wanted:
            yield length


def _check_png(file: IO[bytes], head: bytes) -> None:
    """Count the bytes of its rows, without keeping them."""
    width, height, depth, colour = struct.unpack_from(">IIBB", head, 16)
    missing = height * (1 + (width * depth * _PNG_CHANNELS[colour] + 7) // 8)  # more if interlaced
    inflater = zlib.decompressobj()
    for length in _png_chunks(file, b"IDAT"):
        while not inflater.eof and (data := file.read(min(length, _CHUNK_BYTES // 4))):
            length -= len(data)
            if (missing := missing - len(inflater.decompress(data))) <= 0:
                return
    raise ValueError("it ends before its last row")
