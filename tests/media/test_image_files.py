"""Images as people send them, and the ways to send one."""

import base64
import io
import os
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.media.refusals import PART, refused
from tests.media.samples import data_url, encoded, picture, sound, tone

SCENE = picture()
PNG = encoded(SCENE)


def same(image, expected):
    return (image.mode, image.size, image.tobytes()) == ("RGB", expected.size, expected.tobytes())


def distance(image, expected):
    return np.abs(np.asarray(image, float) - np.asarray(expected, float)).mean()


def chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, rows, depth=8, colour=0, interlace=0):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlace)
    return PNG[:8] + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND")


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def translucent():
    image = SCENE.convert("RGBA")
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


FILES = {
    "JPEG": encoded(SCENE, "JPEG"),
    "progressive": encoded(SCENE, "JPEG", progressive=True),
    "CMYK": encoded(SCENE.convert("CMYK"), "JPEG"),
    "grey JPEG": encoded(SCENE.convert("L"), "JPEG"),
    "two pictures": encoded(SCENE, "MPO", save_all=True, append_images=[picture(seed=1)]),
    "alpha": encoded(translucent()),
    "grey alpha": encoded(translucent().convert("LA")),
    "palette": encoded(SCENE.quantize(16), bits=4),
    "palette alpha": encoded(translucent().quantize(64)),
    "clear colour": encoded(SCENE, transparency=SCENE.getpixel((0, 0))),
    "one bit": encoded(SCENE.convert("1")),
    "WebP": encoded(translucent(), "WEBP"),
    "animated WebP": encoded(SCENE, "WEBP", save_all=True, append_images=[picture(seed=1)]),
    "GIF": encoded(SCENE, "GIF", save_all=True, append_images=[picture(seed=1)], transparency=3),
    "BMP": encoded(SCENE, "BMP"),
    "TIFF": encoded(SCENE.convert("CMYK"), "TIFF", compression="tiff_lzw"),
    "AVIF": encoded(SCENE, "AVIF", speed=10),
    "trailing bytes": encoded(SCENE, "JPEG") + b"a phone's own data" * 20,
}


def test_files_give_the_pixels_that_transformers_takes(reader):
    from transformers.image_transforms import convert_to_rgb

    for name, data in FILES.items():
        expected = Image.fromarray(convert_to_rgb(Image.open(io.BytesIO(data)), return_numpy=True))
        assert same(reader.image(data, part=PART), expected), name
        assert same(reader.image(Image.open(io.BytesIO(data)), part=PART), expected), name


@pytest.mark.parametrize(
    ("format", "orientation"),
    [("JPEG", each) for each in range(1, 9)] + [(f, 6) for f in ("PNG", "WEBP", "TIFF", "AVIF")],
)
def test_an_image_comes_upright(reader, format, orientation):
    data = encoded(SCENE, format, exif=exif(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert expected.size == ((64, 96) if orientation > 4 else (96, 64))
    assert same(reader.image(data, part=PART), expected)
    assert same(reader.image(Image.open(io.BytesIO(data)), part=PART), expected)
    assert reader.image_size(data, part=PART) == expected.size


def test_exif_may_be_late_or_damaged(reader):
    late = PNG[:-12] + chunk(b"eXIf", exif(8)[6:]) + PNG[-12:]
    assert same(reader.image(late, part=PART), SCENE.transpose(Image.Transpose.ROTATE_90))
    for tags in (b"Exif\0\0junk", exif(6)[:17], exif(99)):
        assert distance(reader.image(encoded(SCENE, "JPEG", exif=tags), part=PART), SCENE) < 6


def test_deep_images_are_scaled_and_not_clipped(reader):
    grey = SCENE.convert("L")
    values = np.asarray(grey)
    deep = values.astype(np.uint16) * 257
    for data in (
        encoded(Image.fromarray(deep)),
        encoded(Image.fromarray(deep.astype(">u2")), "TIFF"),
        encoded(Image.fromarray(deep.astype(np.int32)), "TIFF"),
        encoded(Image.fromarray(values.astype(np.float32) / 255), "TIFF"),
    ):
        assert same(reader.image(data, part=PART), grey.convert("RGB"))
    clear = encoded(Image.fromarray(deep), transparency=int(deep[0, 0]))
    assert reader.image(clear, part=PART).getpixel((0, 0)) == (255, 255, 255)
    colours = (np.asarray(SCENE).astype(np.uint16) * 257).astype(">u2")
    rows = b"".join(b"\0" + row.tobytes() for row in colours)
    assert same(reader.image(png(96, 64, rows, depth=16, colour=2), part=PART), SCENE)


def test_an_interlaced_png_is_read(reader):
    data = png(2, 2, b"\0\x10" + b"\0\x20" + b"\0\x30\x40", interlace=1)
    assert reader.image(data, part=PART).convert("L").tobytes() == b"\x10\x20\x30\x40"


def test_the_decoder_resizes_as_pillow_does(reader):
    expected = SCENE.resize((192, 32), Image.Resampling.LANCZOS)
    for source in (PNG, SCENE):
        assert same(reader.image(source, part=PART, fit=lambda w, h: (2 * w, h // 2)), expected)


def test_every_spelling_of_a_source_gives_the_same_bytes(reader, tmp_path):
    data = np.random.default_rng(0).bytes(600_001)  # several pieces, and a padded end
    text = base64.b64encode(data).decode()
    (tmp_path / "a b").write_bytes(data)
    for source in (
        data_url(data, "audio/wrong"),
        data_url(data, ""),
        f" DATA:image/png;charset=utf-8;BASE64,{text}\n",
        "data:;base64," + quote(text, safe=""),
        "data:image/png," + quote(data),
        text,
        text.rstrip("="),
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(data).decode(),
        bytearray(data),
        memoryview(data),
        tmp_path / "a b",
    ):
        assert reader.fetch(source, part=PART) == data, str(source)[:60]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("", "empty"),
        (b"", "empty"),
        ("data:image/png;base64,", "empty"),
        ("data:image/png;base64", "no comma"),
        ("data:image/png;base64,@@@@", "base64 is not valid"),
        ("data:image/png;base64,QUJDR", "base64 is not valid"),
        ("data:image/png;base64,QQ==QQ==", "base64 is not valid"),
        ("data:image/png;base64,\ud83eé", "base64 is not valid"),
        ("cat.png", "neither a data URL"),
        (7, "got int"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "is not a JPEG, PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not a JPEG, PNG"),
        (encoded(SCENE, "PPM"), "is not a JPEG, PNG"),
        (sound(tone(0.01)), "is not a JPEG, PNG"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_is_no_image_is_refused(reader, source, reason):
    with refused(reason):
        reader.image(source, part=PART)


def test_a_string_never_names_a_file(reader, tmp_path):
    path = tmp_path / "scene.png"
    path.write_bytes(PNG)
    assert same(reader.image(path, part=PART), SCENE)
    with refused("neither a data URL"):
        reader.image(str(path), part=PART)
    with refused("file: URLs are not read"):
        reader.image(path.as_uri(), part=PART)
    with refused("No such file"):
        reader.image(tmp_path / "other.png", part=PART)
    os.mkfifo(tmp_path / "pipe")
    with refused("not a regular file"):
        reader.image(tmp_path / "pipe", part=PART)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_half_an_image_is_refused(reader, format):
    data = encoded(SCENE, format)
    with refused("damaged"):
        reader.image(data[: len(data) // 2], part=PART)


def jpeg_claiming(width, height):
    data = FILES["JPEG"]
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (png(8001, 8000, b""), r"8001 x 8000 = 64008000 pixels, and the limit is 64000000"),
        (png(2**31 - 1, 2**31 - 1, b""), "the limit is 64000000"),
        (png(1, 70_000, bytes(140_000)), "a side must be 1 to 65535"),
        (jpeg_claiming(60_000, 60_000), "the limit is 64000000"),
        (FILES["GIF"][:6] + b"\xff" * 4 + FILES["GIF"][10:], "the limit is 64000000"),
        (png(7000, 7000, bytes(7001 * 10)), "ends before its last row"),
        (png(96, 64, bytes(97 * 63)), "ends before its last row"),
        (jpeg_claiming(7000, 7000), "too little data"),
        (PNG[:33] + chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**22))) + PNG[33:], "damaged"),
    ],
    ids=range(9),
)
def test_bombs_and_lying_headers_are_refused(reader, data, reason):
    with refused(reason):
        reader.image(data, part=PART)


def test_an_image_of_just_the_limit_is_taken(reader):
    assert reader.image_size(png(8000, 8000, b""), part=PART) == (8000, 8000)
    with refused("the limit is 64000000"):
        reader.image(Image.new("1", (8001, 8000)), part=PART)
