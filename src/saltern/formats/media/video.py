"""Counts a video's frames without decoding them, then decodes only what the chosen ones need."""

import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import Type
from av.stream import Disposition
from PIL import Image

from saltern.contracts.limits import MAX_VIDEO_PIXELS
from saltern.formats.media.containers import open_container, prepare_decoder
from saltern.formats.media.images import check_size
from saltern.formats.media.lengths import check_whole
from saltern.formats.media.wire import Found, NeedsRoom, Refused

_EXPECTED = "MP4, WebM or other supported video"
_SMALL_FRAME_PIXELS = 1920 * 1088
_SMALL_PIXELS = 200_000_000  # of all frames together
_DEFAULT_FPS = 25.0
_TURNS = {  # by the signs of the display matrix's a, b, c and d
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


class VideoFile:
    """It keeps one number for each frame, and never more than two pictures."""

    def __init__(self, file: IO[bytes], *, large: bool) -> None:
        check_whole(file)
        self._file = file
        with open_container(file, _EXPECTED) as container:
            stream = _track(container)
            pixels = _frame_pixels(stream)
            self._tick_s = float(stream.time_base or 0)
            self._index(container, stream)
            self._fps = self._rate(stream)
        if not pixels:  # a probe forgets a size that it refuses
            with open_container(file, _EXPECTED, probe=False) as container:
                pixels = _frame_pixels(_track(container))
        count = len(self._stamps)
        if not large and (pixels > _SMALL_FRAME_PIXELS or count * pixels > _SMALL_PIXELS):
            raise NeedsRoom
        self._turn: Image.Transpose | None = None
        [(_, first)] = self.pictures([0])
        self.found = Found(first.width, first.height, count, self._fps)

    def check_work(self, indices: Sequence[int]) -> None:
        """A frame needs all those since its key frame, and a tiny file can have very many."""
        keys = np.searchsorted(self._stamps, self._key_stamps) if self._timed else np.zeros(1)
        count = done = 0
        for index in indices:
            count += index + 1 - max(done, int(keys[np.searchsorted(keys, index, "right") - 1]))
            done = index + 1
        if (pixels := count * self.found.width * self.found.height) > MAX_VIDEO_PIXELS:
            raise Refused(
                f"sampling the video means decoding {count} frames, which is {pixels} pixels, "
                f"and the limit is {MAX_VIDEO_PIXELS}. Shorten it, or scale it down."
            )

    def pictures(self, indices: Sequence[int]) -> Iterator[tuple[float, Image.Image]]:
        """The frames at these ascending indices, upright, each after its time from the first."""
        for index, frame in zip(indices, self._frames(indices), strict=True):
            if frame.is_corrupt:
                raise ValueError(f"frame {index} has errors")
            check_size(frame.width, frame.height, "a frame")
            if matrix := frame.side_data.get(Type.DISPLAYMATRIX):
                a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
                corner = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
                self._turn = _TURNS.get(tuple(np.sign(corner).tolist()))
            image = _rgb(frame)
            ticks = int(self._stamps[index]) - int(self._stamps[0])
            time_s = ticks * self._tick_s if self._timed else index / self._fps
            yield time_s, image if self._turn is None else image.transpose(self._turn)

    def _index(self, container: InputContainer, stream: av.VideoStream) -> None:
        stamps, key_stamps = array("q"), array("q")
        self._key_packets = array("q")
        self._timed = container.format.name != "avi"  # which has only the order of decoding
        for number, packet in enumerate(container.demux(stream)):
            if not packet.size:
                continue
            stamp = packet.pts or 0
            self._timed &= packet.pts is not None
            if packet.is_keyframe:
                key_stamps.append(stamp)
                self._key_packets.append(number)
            if key_stamps and not packet.is_discard:  # an edit list hides those
                stamps.append(stamp)
        self._key_stamps = np.asarray(key_stamps)
        self._stamps = np.sort(stamps)
        self._timed &= bool((np.diff(self._stamps) > 0).all() & (np.diff(key_stamps) > 0).all())
        if self._timed and key_stamps:  # what shows before the first key frame cannot be decoded
            self._stamps = self._stamps[self._stamps >= key_stamps[0]]
        if not len(self._stamps):
            raise Refused("the video has no frames")

    def _rate(self, stream: av.VideoStream) -> float:
        """The stated rate if the frames bear it out. Browsers' recordings state none, or 1,000."""
        stated = float(stream.average_rate or stream.guessed_rate or _DEFAULT_FPS)
        span_s = (int(self._stamps[-1]) - int(self._stamps[0])) * self._tick_s
        if not self._timed or span_s <= 0:
            return stated if stated > 0 else _DEFAULT_FPS
        measured = (len(self._stamps) - 1) / span_s
        return stated if abs(stated - measured) < 0.02 * measured else measured

    def _frames(self, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        done = 0
        if self._timed:
            for frame in self._search(indices, skipping=True):
                # With gradual refresh, what passes for a key frame gives no picture at once.
                if frame is None or frame.pts != self._stamps[indices[done]]:
                    break
                done += 1
                yield frame
        if rest := indices[done:]:
            for index, frame in zip(rest, self._search(rest, skipping=False), strict=True):
                if frame is None:
                    raise ValueError(f"frame {index} cannot be decoded")
                yield frame

    def _search(self, indices: Sequence[int], *, skipping: bool) -> Iterator[av.VideoFrame | None]:
        """Skipping passes over the packets before a frame's key frame. Seeking is less exact."""
        with open_container(self._file, _EXPECTED) as container:
            stream = _track(container)
            skip_to = self._key_packets[0]

            def decode() -> Iterator[av.VideoFrame]:
                skipped = False
                for number, packet in enumerate(container.demux(stream)):
                    if number < skip_to:
                        skipped = True
                    elif packet.size or packet.dts is None:  # the last one drains the decoder
                        if skipped:
                            stream.codec_context.flush_buffers()
                            skipped = False
                        yield from packet.decode()

            frames = enumerate(decode())
            frame, place = None, -(2**63)
            for index in indices:
                goal = self._place(index)
                if skipping:
                    skip_to = self._key_packets[self._key_stamps.searchsorted(goal, "right") - 1]
                while place < goal and (following := next(frames, None)):
                    count, frame = following
                    place = (frame.pts or 0) if self._timed else count
                # A packet or two at the end may hold no picture of their own.
                yield frame if place >= self._place(max(0, index - 2)) else None

    def _place(self, index: int) -> int:
        return int(self._stamps[index]) if self._timed else index


def _rgb(frame: av.VideoFrame) -> Image.Image:
    try:
        converted = frame.reformat(format="rgb24", threads=1)
    except OSError:  # a colour matrix that is reserved, or that FFmpeg lacks
        converted = frame.reformat(format="rgb24", src_colorspace="ITU709", threads=1)
    return Image.fromarray(converted.to_ndarray())


def _frame_pixels(stream: av.VideoStream) -> int:
    """Zero if it is not known."""
    if pixels := stream.width * stream.height:
        check_size(stream.width, stream.height, "a frame")
    return pixels


def _track(container: InputContainer) -> av.VideoStream:
    for stream in container.streams.video:
        if not stream.disposition & Disposition.attached_pic:
            prepare_decoder(stream)
            return stream
    raise Refused("the file has no video track")
