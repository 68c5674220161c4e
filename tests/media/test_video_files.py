"""Videos as people send them."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.media.refusals import PART, refused
from tests.media.samples import encoded, moving, picture, solid, sound, tone, video

FRAMES = list(moving(40))
CHOSEN = [0, 1, 9, 10, 10, 27, 38, 39]


def every_frame(data):
    """As transformers reads a video."""
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def sampled(reader, data, indices, size=None):
    with reader.video(data, part=PART) as clip:
        return clip, list(clip.frames(indices, size))


@pytest.mark.parametrize(
    "settings",
    [
        {"options": {"g": "10"}},
        {"options": {"x264-params": "keyint=9:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}},
        {"options": {"g": "10"}, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
        {"codec": "libx265", "options": {"x265-params": "keyint=9:log-level=none:pools=none"}},
        {"options": {"x264-params": "keyint=6:intra-refresh=1"}},
        {"container": "webm", "options": {"g": "10"}},
        {"container": "webm", "codec": "libvpx", "options": {"g": "10"}, "muxing": {"live": "1"}},
        {"container": "avi", "options": {"bf": "2"}},
        {"container": "mpegts", "codec": "libx264", "options": {"g": "10"}},
    ],
    ids=["mp4", "open groups", "fragments", "hevc", "refresh", "webm", "no duration", "avi", "ts"],
)
def test_sampled_frames_are_those_of_a_full_decoding(reader, settings):
    data = video(FRAMES, **settings)
    clip, frames = sampled(reader, data, CHOSEN)
    assert (clip.width, clip.height, clip.frame_count) == (96, 64, 40)
    assert (clip.fps, clip.duration_s) == (10, 4)
    expected = every_frame(data)
    assert [frame.index for frame in frames] == CHOSEN
    for frame in frames:
        assert frame.time_s == pytest.approx(frame.index / 10)
        assert np.array_equal(frame.image, expected[frame.index]), frame.index


def test_frames_before_a_wanted_key_frame_are_not_decoded(reader):
    data = bytearray(video(FRAMES, options={"g": "10", "sc_threshold": "0"}))
    expected = every_frame(data)
    with av.open(io.BytesIO(data)) as container:
        packets = [packet for packet in container.demux() if packet.size]
    for packet in packets[10:20]:
        data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    _, frames = sampled(reader, data, [2, 35])
    assert all(np.array_equal(frame.image, expected[frame.index]) for frame in frames)
    with refused("the video is damaged"):
        sampled(reader, data, [15])


def test_a_browsers_recording_has_its_true_times(reader):
    stamps = [0, 31, 70, 99, 500, 533, 1000, 1400]
    data = video(FRAMES[:8], 1000, "webm", codec="libvpx", stamps=stamps, muxing={"live": "1"})
    with av.open(io.BytesIO(data)) as container:
        assert container.duration is None
    clip, frames = sampled(reader, data, range(8))
    assert (clip.frame_count, clip.fps, clip.duration_s) == pytest.approx((8, 5, 1.6))
    assert [1000 * frame.time_s for frame in frames] == pytest.approx(stamps)


def test_frames_that_a_trim_hides_are_not_counted(reader):
    data = video(FRAMES, stamps=range(-5, 35))
    clip, frames = sampled(reader, data, [0, 34])
    assert clip.frame_count == len(expected := every_frame(data)) == 35
    assert all(np.array_equal(frame.image, expected[frame.index]) for frame in frames)


@pytest.mark.parametrize(("degrees", "mirror"), [(90, 0), (180, 0), (-90, 0), (0, 1), (90, 1)])
def test_a_phones_video_comes_upright(reader, degrees, mirror):
    data = video(FRAMES[:3], adjust=lambda s: s.set_display_rotation(degrees, hflip=bool(mirror)))
    expected = np.rot90(every_frame(data)[2], degrees // 90)  # both turn against the clock
    clip, [frame] = sampled(reader, data, [2])
    assert np.array_equal(frame.image, expected[:, ::-1] if mirror else expected)
    assert (clip.height, clip.width) == expected.shape[:2]


def test_frames_are_resized_and_a_gif_is_a_video(reader):
    data = encoded(FRAMES[0], "GIF", save_all=True, append_images=FRAMES[1:5], duration=200)
    clip, [frame] = sampled(reader, data, [3], (32, 32))
    assert (clip.frame_count, clip.duration_s, frame.time_s) == pytest.approx((5, 1, 0.6))
    expected = Image.fromarray(every_frame(data)[3]).resize((32, 32), Image.Resampling.LANCZOS)
    assert np.array_equal(frame.image, expected)


def test_one_frame_is_a_video(reader):
    clip, frames = sampled(reader, video(FRAMES[:1]), [0])
    assert (clip.frame_count, clip.duration_s, len(frames)) == (1, 0.1, 1)


def test_256_frames_are_the_most(reader):
    data = video(FRAMES[:1])
    assert len(sampled(reader, data, [0] * 256, (4, 4))[1]) == 256
    with refused("257 frames were asked for, and the limit is 256"):
        sampled(reader, data, [0] * 257)


def test_a_small_file_that_would_take_too_long_is_refused(reader):
    source = io.BytesIO(video([solid("red", (2500, 2000))] * 2, options={"preset": "ultrafast"}))
    file = io.BytesIO()
    with av.open(source) as container, av.open(file, "w", format="mp4") as output:
        stream = output.add_stream_from_template(container.streams.video[0])
        key, still, _ = map(bytes, container.demux())
        for index in range(20_001):
            packet = av.Packet(key if index == 0 else still)
            packet.stream, packet.time_base = stream, Fraction(1, 10)
            packet.pts = packet.dts = index
            packet.is_keyframe = index == 0
            output.mux(packet)
    with refused("decoding 20001 frames, .* the limit is 100000000000"):
        sampled(reader, file.getvalue(), [0, 9000, 20_000], (8, 8))


def test_damaged_and_oversized_videos_are_refused_at_opening(reader):
    halves = [video(FRAMES, container=each) for each in ("mp4", "webm", "avi")]
    small = video(moving(1, (258, 258)), container="webm", codec="libvpx")
    lying = small.replace(b"\x9d\x01\x2a\2\1\2\1", b"\x9d\x01\x2a\xff\x3f\xff\x3f")  # the key frame
    huge = lying.replace(b"\xb0\x82\1\2\xba\x82\1\2", b"\xb0\x82\x3f\xff\xba\x82\x3f\xff")
    for data, reason in (
        *((data[: len(data) // 2], "cut short") for data in halves),
        (huge, "16383 x 16383 .* the limit is 64000000"),
        (lying, "damaged"),
        (encoded(picture()), "is not MP4, WebM"),
        (sound(tone(0.1)), "no video track"),
    ):
        with refused(reason), reader.video(data, part=PART):
            pass
