"""Sound as people send it."""

import io
import struct

import av
import numpy as np
import pytest

from tests.media.refusals import PART, refused
from tests.media.samples import encoded, picture, sound, speech, tone, video


def error(samples, expected):
    """Relative, and away from the ends, where a resampler rings."""
    inner = slice(800, len(expected) - 800)
    return np.linalg.norm(samples[inner] - expected[inner]) / np.linalg.norm(expected[inner])


def wav(data, *, rate=16000, channels=1, bits=16, length=None):
    length = len(data) if length is None else length
    frame = channels * bits // 8
    form = struct.pack("<IHHIIHH", 16, 1, channels, rate, rate * frame, frame, bits)
    whole = struct.pack("<I", min(length + 36, 2**32 - 1))
    return b"RIFF" + whole + b"WAVEfmt " + form + b"data" + struct.pack("<I", length) + data


@pytest.mark.parametrize(
    ("container", "codec", "rate", "channels", "tolerance"),
    [
        ("wav", "pcm_s16le", 8000, 1, 0.001),
        ("wav", "pcm_s24le", 96000, 2, 0.001),
        ("wav", "pcm_f32le", 12345, 2, 0.001),
        ("wav", "pcm_u8", 11025, 1, 0.03),
        ("wav", "pcm_mulaw", 8000, 1, 0.03),
        ("wav", "pcm_s16le", 48000, 6, 0.001),
        ("flac", "flac", 44100, 2, 0.001),
        ("flac", "flac", 16000, 8, 0.001),
        ("mp3", "libmp3lame", 44100, 2, 0.1),
        ("mp3", "libmp3lame", 8000, 1, 0.1),
        ("ogg", "libopus", 48000, 1, 0.1),
        ("ogg", "vorbis", 32000, 2, 0.1),
        ("m4a", "aac", 44100, 2, 0.1),
        ("m4a", "alac", 22050, 1, 0.001),
        ("webm", "libopus", 48000, 2, 0.1),
        ("aiff", "pcm_s16be", 44100, 1, 0.001),
    ],
)
def test_any_rate_and_layout_gives_the_same_tone(
    reader, container, codec, rate, channels, tolerance
):
    options = {"strict": "experimental"} if codec == "vorbis" else None
    data = sound([tone(0.5, rate)] * channels, rate, container, codec=codec, options=options)
    samples = reader.audio(data, part=PART)
    assert samples.dtype == np.float32
    assert -2 <= len(samples) - 8000 < 400  # some encoders pad
    assert error(samples, tone(0.5)) < tolerance


def test_speech_at_the_models_rate_is_unchanged(reader):
    integers = np.round(speech("Hello there.") * 32767).astype("<i2")
    assert np.abs(integers).max() > 5000
    assert np.array_equal(reader.audio(wav(integers.tobytes()), part=PART), integers / 32768)


def test_channels_are_averaged_and_high_tones_do_not_fold_down(reader):
    left, right = tone(0.5, 48000), tone(0.5, 48000, hertz=9500)
    assert error(reader.audio(sound([left, right], 48000), part=PART), tone(0.5) / 2) < 0.001


@pytest.mark.parametrize("channels", [2, 4, 9])
def test_channels_without_names_are_mixed(reader, channels):
    integers = np.repeat(np.round(tone(0.5) * 32768).astype("<i2"), channels)
    samples = reader.audio(wav(integers.tobytes(), channels=channels), part=PART)
    assert error(samples, tone(0.5)) < 0.001


def test_recordings_that_state_no_length_are_read(reader):
    for length in (0, 0x7FFFF000, 2**32 - 1):
        assert len(reader.audio(wav(bytes(32000), length=length), part=PART)) == 16000
    for container, muxing in (
        ("webm", {"live": "1"}),
        ("mp3", {"write_xing": "0"}),
        ("m4a", {"movflags": "frag_keyframe+empty_moov"}),
    ):
        samples = reader.audio(sound(tone(), container=container, muxing=muxing), part=PART)
        assert 16000 <= len(samples) < 18000, container


@pytest.mark.parametrize("container", ["mp3", "ogg"])
def test_joined_files_are_read_to_the_end(reader, container):
    data = sound(tone(1, 44100), 44100, container) + sound(tone(1, 44100, 880), 44100, container)
    samples = reader.audio(data, part=PART)
    assert 31000 < len(samples) < 35000
    assert np.abs(np.fft.rfft(samples[-9000:-1000])).argmax() == 440  # in steps of 2 Hz


def test_a_long_tag_and_a_cover_are_passed_over(reader):
    plain = sound(tone(), container="mp3", muxing={"id3v2_version": "0"})
    cover = b"\0image/png\0\3\0" + encoded(picture()) + bytes(2**21)
    body = b"APIC" + struct.pack(">IH", len(cover), 0) + cover
    length = bytes(len(body) >> shift & 127 for shift in (21, 14, 7, 0))
    tagged = b"ID3\3\0\0" + length + body + plain + b"TAG" + bytes(125)
    assert error(reader.audio(tagged, part=PART), tone()) < 0.1
    with refused("no video track"), reader.video(tagged, part=PART):
        pass


@pytest.mark.parametrize("container", ["wav", "mp3", "flac", "ogg", "m4a", "webm"])
def test_half_a_file_is_refused(reader, container):
    data = sound(speech(), container=container)
    with refused("cut short"):
        reader.audio(data[: len(data) // 2], part=PART)


def test_what_holds_no_sound_is_refused(reader):
    for data, reason in (
        (encoded(picture()), "is not WAV, MP3"),
        (b"Dear reader, this is a letter. " * 40, "is not WAV, MP3"),
        (video(), "no sound track"),
        (wav(b""), "no samples"),
        (wav(bytes(100), rate=0), "damaged"),
        (sound([0.0, np.nan], codec="pcm_f32le"), "not finite"),
        (sound(tone(0.1), 8000, codec="g726"), r"codec \(g726\) is not supported"),
    ):
        with refused(reason):
            reader.audio(data, part=PART)


def test_over_two_hours_is_refused_whatever_the_header_says(reader):
    with refused(r"lasts at least 7201.0 s, and the limit is 7200 s"):
        reader.audio(wav(bytes(7201), rate=1, bits=8), part=PART)
    flac = bytearray(sound(np.zeros(7300), 1, "flac"))
    flac[22:26] = (10).to_bytes(4)  # its count of samples
    with av.open(io.BytesIO(flac)) as container:
        assert container.duration == 10 * av.time_base
    with refused("the limit is 7200 s"):
        reader.audio(flac, part=PART)
