"""Decodes sound to 16 kHz mono, a piece at a time."""

from collections.abc import Iterator
from itertools import groupby
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from saltern.contracts.limits import MAX_AUDIO_S
from saltern.formats.media.containers import open_container, prepare_decoder
from saltern.formats.media.lengths import check_whole
from saltern.formats.media.wire import SAMPLE_RATE, NeedsRoom, Refused

_EXPECTED = "WAV, MP3, FLAC, OGG, M4A, WebM or other supported audio"
_SMALL_S = 300
_PADDING_S = 0.5  # encoders add some, so a file of just the limit is a little longer
_BARE_STREAMS = ("mp3", "aac", "amr", "mpeg", "mpegts")  # whose durations FFmpeg only estimates
_LOUDEST = 32768.0  # floats may pass full scale, but must not overflow when squared
_RESAMPLING = {"filter_size": "64"}
_WRAPPED_TICKS = 2**31  # a last Vorbis packet can be trimmed to less than nothing


def write_audio(file: IO[bytes], output: IO[bytes], *, large: bool) -> None:
    """Write the first sound track as float32."""
    check_whole(file)
    with open_container(file, _EXPECTED) as container:
        _check_length(_measure_s(container), large)
    written = 0
    with open_container(file, _EXPECTED) as container:
        for frame in _resampled(_decoded(container)):
            written += frame.samples
            _check_length(written / SAMPLE_RATE, large)  # packets can lie about theirs too
            samples = _mono(frame)
            if not np.isfinite(samples).all():
                raise ValueError("it has samples that are not finite numbers")
            output.write(samples.clip(-_LOUDEST, _LOUDEST).data)
    if not written:
        raise Refused("the audio has no samples")
    output.flush()


def _check_length(length_s: float, large: bool = True) -> None:
    if length_s > MAX_AUDIO_S + _PADDING_S:
        raise Refused(
            f"the audio lasts at least {length_s:.1f} s, and the limit is {MAX_AUDIO_S} s "
            f"({MAX_AUDIO_S // 3600} hours)"
        )
    if length_s > _SMALL_S and not large:
        raise NeedsRoom


def _track(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise Refused("the file has no sound track")
    stream = container.streams.audio[0]
    prepare_decoder(stream)
    return stream


def _measure_s(container: InputContainer) -> float:
    """Add up the packets, without decoding any."""
    stream = _track(container)
    tick_s = float(stream.time_base or 0)
    stated_s = 0.0 if container.format.name in _BARE_STREAMS else (stream.duration or 0) * tick_s
    if container.format.name != "ogg":  # a recording of a broadcast does not count from zero
        _check_length(stated_s)
    length_s = 0.0
    for packet in container.demux(stream):
        if not packet.is_discard and 0 < (ticks := packet.duration or 0) < _WRAPPED_TICKS:
            length_s += ticks * tick_s
            _check_length(length_s)
    if container.format.name == "flac" and length_s < stated_s - 0.01:
        raise Refused(f"the file is cut short: it has {length_s:.2f} s of {stated_s:.2f} s")
    return length_s


def _decoded(container: InputContainer) -> Iterator[av.AudioFrame]:
    """In a bare stream, a tag or the seam of two joined files looks like a bad packet."""
    bad = 0
    for count, packet in enumerate(container.demux(_track(container))):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            bad += 1
            if container.format.name not in _BARE_STREAMS or bad > 2 + count // 100:
                raise


def _mono(frame: av.AudioFrame) -> NDArray[np.float32]:
    """The mean of the channels. FFmpeg's own mix needs to know where each of them stands."""
    count = frame.layout.nb_channels
    samples: NDArray[np.float32] = np.asarray(frame.to_ndarray(), np.float32)[0]
    total = samples[::count].copy()
    for channel in range(1, count):  # far quicker than a mean over so short an axis
        total += samples[channel::count]
    return total / np.float32(count)


def _resampled(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """The rate and the channels may change within a file."""
    for _, run in groupby(frames, lambda f: (f.sample_rate, f.format.name, f.layout.name)):
        resampler = av.AudioResampler(
            "flt", None, SAMPLE_RATE, frame_size=SAMPLE_RATE, options=_RESAMPLING, threads=1
        )
        for frame in run:
            frame.pts = None
            yield from resampler.resample(frame)
        yield from resampler.resample(None)
