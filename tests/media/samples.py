"""Makes images, videos and speech. The same arguments give the same content."""

import base64
import functools
import io
import random
import shutil
import subprocess
import wave

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw

VIDEO_CODECS = {"mp4": "libx264", "mov": "libx264", "webm": "libvpx-vp9", "avi": "mpeg4"}
SOUND_FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "flac": ("flac", "flac"),
    "ogg": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
    "webm": ("webm", "libopus"),
}


def picture(width=96, height=64, seed=0):
    """Coloured shapes on a sky, with no symmetry."""
    rng = random.Random(seed)
    shade = np.linspace((90, 150, 240), (235, 240, 220), height).astype(np.uint8)
    image = Image.fromarray(np.repeat(shade[:, None], width, axis=1))
    draw = ImageDraw.Draw(image)
    for shape in (draw.rectangle, draw.ellipse) * 3:
        x, y = rng.uniform(0, 0.7) * width, rng.uniform(0, 0.7) * height
        box = (x, y, x + rng.uniform(0.15, 0.3) * width, y + rng.uniform(0.15, 0.3) * height)
        shape(box, fill=tuple(rng.randrange(256) for _ in range(3)))
    return image


def solid(colour, size=(64, 64)):
    return Image.new("RGB", size, colour)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data, mime="image/png"):
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def moving(count=20, size=(96, 64)):
    """Frames of a red ball that crosses a picture."""
    width, height = size
    scene = picture(width, height)
    for index in range(count):
        frame = scene.copy()
        centre = (width * (index + 0.5) / count, height / 2)
        ImageDraw.Draw(frame).circle(centre, height / 6, fill="red")
        yield frame


def video(
    frames=None,
    fps=10,
    container="mp4",
    *,
    codec=None,
    stamps=None,
    adjust=None,
    options=None,
    muxing=None,
):
    """`stamps` are the frames' times in units of 1 / fps. `adjust` is given the stream."""
    frames = iter(moving() if frames is None else frames)
    codec = codec or VIDEO_CODECS[container]
    file = io.BytesIO()
    with av.open(file, "w", format=container, container_options=muxing or {}) as output:
        quick = {"cpu-used": "8", "deadline": "realtime"} if "vpx" in codec else {}
        stream = output.add_stream(codec, rate=fps, options={**quick, **(options or {})})
        stream.codec_context.thread_count = 1
        for index, image in enumerate(frames):
            if index == 0:
                stream.width, stream.height = image.size
                stream.pix_fmt = "yuv420p"
                if adjust:
                    adjust(stream)
            frame = av.VideoFrame.from_image(image)
            frame.pts = stamps[index] if stamps else index
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def two_frames_apart(gap_s):
    """Matroska holds times that no encoder takes."""
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as output:
        stream = output.add_stream("mjpeg", rate=1, width=32, height=32, pix_fmt="yuvj420p")
        for time_s in (0, gap_s):
            (packet,) = stream.encode(av.VideoFrame.from_image(solid("red", (32, 32))))
            packet.pts = packet.dts = time_s
            output.mux(packet)
    return file.getvalue()


@functools.cache
def speech(
    text="The quick brown fox jumps over the lazy dog.", voice="en-us", words_per_minute=150
):
    """Read-only float32 at 16 kHz."""
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    command = ["espeak-ng", "--stdout", "--stdin", "-v", voice, "-s", str(words_per_minute)]
    spoken = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(spoken)) as file:
        samples = np.frombuffer(file.readframes(len(spoken)), "<i2") / 32768
        samples = resampled(samples, file.getframerate(), 16000)
    samples.flags.writeable = False
    return samples


def resampled(samples, rate, new_rate):
    """By Fourier transform, and so by other means than the code under test."""
    count = round(len(samples) * new_rate / rate)
    return (np.fft.irfft(np.fft.rfft(samples), count) * count / len(samples)).astype(np.float32)


def tone(seconds=1.0, rate=16000, hertz=440.0):
    times = np.arange(round(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * hertz * times)).astype(np.float32)


def sound(samples, rate=16000, container="wav", *, codec=None, options=None, muxing=None):
    """A file of float samples that are at `rate`: a row of them, or a row for each channel."""
    rows = np.atleast_2d(np.asarray(samples, np.float32))
    layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(rows)]
    muxer, usual = SOUND_FORMATS.get(container, (container, None))
    codec = codec or usual
    file = io.BytesIO()
    with av.open(file, "w", format=muxer, container_options=muxing or {}) as output:
        coded_rate = 48000 if codec == "libopus" else rate
        stream = output.add_stream(codec, rate=coded_rate, layout=layout, options=options or {})
        frame = av.AudioFrame.from_ndarray(rows.T.reshape(1, -1).copy(), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()
