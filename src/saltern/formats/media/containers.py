"""Opens a video or audio file, with only those parts of FFmpeg that such files need."""

from typing import IO

import av
from av.container import InputContainer
from av.stream import Stream

from saltern.contracts.limits import MAX_IMAGE_PIXELS
from saltern.formats.media.wire import Refused

# Playlists, concat scripts and the like are left out, since they name other files.
_CONTAINERS = "mov,matroska,ogg,wav,mp3,flac,aac,aiff,caf,amr,avi,mpeg,mpegts,gif"
_VIDEO = "h264 hevc vp8 vp9 libdav1d mpeg4 mpeg2video mpeg1video h263 mjpeg prores theora gif"
_AUDIO = (
    "aac mp3float mp2 mp2float flac vorbis opus libopus alac ac3 eac3 amrnb amrwb speex gsm_ms "
    "adpcm_ms adpcm_ima_wav adpcm_ima_qt pcm_alaw pcm_mulaw pcm_u8 pcm_s8"
)
_PCM = [f"pcm_{kind}{end}" for kind in ("s16", "s24", "s32", "f32", "f64") for end in ("le", "be")]
_CODECS = (*_VIDEO.split(), *_AUDIO.split(), *_PCM)
_CODEC_OPTIONS = {"max_pixels": str(MAX_IMAGE_PIXELS + MAX_IMAGE_PIXELS // 16)}  # rows are padded


def open_container(file: IO[bytes], expected: str, *, probe: bool = True) -> InputContainer:
    """To probe is to decode a frame or two, for what the headers leave out."""
    file.seek(0)
    try:
        return av.open(
            file,
            "r",
            options=_CODEC_OPTIONS,
            container_options={
                "format_whitelist": _CONTAINERS,
                "codec_whitelist": ",".join(_CODECS) if probe else "none",
                "protocol_whitelist": "none",
            },
            metadata_errors="ignore",
        )
    except MemoryError:
        raise
    except (av.FFmpegError, OSError):
        raise Refused(f"the file is damaged, or is not {expected}") from None


def prepare_decoder(stream: Stream) -> None:
    context = stream.codec_context
    if context is None or context.name not in _CODECS:
        name = "unknown" if context is None else context.name
        raise Refused(f"the file's {stream.type} codec ({name}) is not supported")
    context.options = dict(_CODEC_OPTIONS)
    context.thread_count = 1
