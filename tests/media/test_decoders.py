"""Whatever a file does to its decoder stays in that decoder's process."""

import asyncio
import io
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest

from saltern.contracts.errors import InvalidOption, InvalidRequest, Overloaded
from saltern.formats.media.decoders import LARGE, SMALL
from saltern.formats.media.reader import MediaReader, require_extra
from tests.launch.commands import wait_for
from tests.media.refusals import PART, refused
from tests.media.samples import encoded, moving, picture, solid, sound, tone, video
from tests.media.site import running_site

PNG = encoded(picture())
LARGE_VIDEO = video(moving(1, (2048, 1024)), container="avi")


def children(pid):
    found = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(stat.read_text().rpartition(")")[2].split()[1]) == pid:
                found.add(int(stat.parent.name))
    return found


class Watched:
    """A reader, and the processes that it started."""

    def __init__(self, **settings):
        before = children(os.getpid())
        self.reader = MediaReader(**settings)
        self.reader.warm()
        [self.worker] = children(os.getpid()) - before

    def decoder(self):
        wait_for(lambda: len(children(self.worker)) == 1)
        return children(self.worker).pop()

    def check_idle_and_sound(self):
        assert self.reader.image(PNG, part=PART).size == (96, 64)
        wait_for(lambda: not children(self.worker))

    def close(self):
        self.reader.close()


@pytest.fixture(scope="module")
def watched():
    large = replace(LARGE, at_once=1, memory_bytes=2**26)
    with closing(Watched(large=large, max_held_audio_bytes=100_000)) as watched:
        yield watched


@pytest.fixture(autouse=True)
def no_decoder_is_left(watched):
    yield
    watched.check_idle_and_sound()


def signalling(watched, number):
    def fit(width, height):
        os.kill(watched.decoder(), number)
        return width, height

    return fit


def test_a_crash_refuses_that_file_alone(watched):
    with refused("the image made its decoder stop"):
        watched.reader.image(PNG, part=PART, fit=signalling(watched, signal.SIGSEGV))


def test_a_hang_is_ended_and_a_dead_worker_is_replaced():
    with closing(Watched(large=replace(LARGE, timeout_s=0.5))) as watched:
        with refused("more than the limit of 0.5 s"):  # noqa: SIM117
            with watched.reader.video(LARGE_VIDEO, part=PART) as clip:
                os.kill(watched.decoder(), signal.SIGSTOP)
                list(clip.frames([0]))
        watched.check_idle_and_sound()
        os.kill(watched.worker, signal.SIGKILL)
        assert watched.reader.image(PNG, part=PART).size == (96, 64)


def test_cancelling_ends_a_decoder(watched):
    stopped = threading.Event()

    def fit(width, height):
        os.kill(watched.decoder(), signal.SIGSTOP)
        stopped.set()
        return width, height

    async def scenario(reader):
        task = asyncio.create_task(reader.run(lambda: reader.image(PNG, part=PART, fit=fit)))
        assert await asyncio.to_thread(stopped.wait, 30)
        task.cancel()
        assert await reader.run(lambda: 7) == 7

    asyncio.run(scenario(watched.reader))


def test_large_files_wait_for_each_other_and_nothing_waits_for_them(watched):
    reader = watched.reader

    def count_frames():
        with reader.video(LARGE_VIDEO, part=PART) as clip:
            return clip.frame_count

    async def scenario():
        with reader.video(LARGE_VIDEO, part=PART):
            waiting = [asyncio.create_task(reader.run(count_frames)) for _ in range(SMALL.at_once)]
            assert (await reader.run(lambda: reader.image(PNG, part=PART))).size == (96, 64)
            with refused("damaged"):
                await reader.run(lambda: reader.image(PNG[:99], part=PART))
            done, _ = await asyncio.wait(waiting, timeout=0.3)
            assert not done
        assert await asyncio.gather(*waiting) == [1] * SMALL.at_once

    asyncio.run(scenario())


def test_a_decoders_memory_is_limited(watched):
    bomb = encoded(solid("black", (1, 1)).convert("1").resize((6000, 6000)))
    with refused("decoding the image takes more than the limit of 64 MiB"):
        watched.reader.image(bomb, part=PART)


def test_decoded_audio_is_limited_until_it_is_dropped(watched):
    data = sound(tone(1))
    window = watched.reader.audio(data, part=PART)[:10]
    with pytest.raises(Overloaded):
        watched.reader.audio(data, part=PART)
    del window
    assert len(watched.reader.audio(data, part=PART)) == 16000


def test_a_decoder_holds_only_its_file_and_can_open_no_other(watched):
    with watched.reader.video(video(), part=PART):
        process = Path(f"/proc/{watched.decoder()}")
        limits = (process / "limits").read_text().splitlines()
        assert ["Max", "open", "files", "0", "0", "files"] in [line.split() for line in limits]
        assert len(list((process / "fd").iterdir())) == 5  # with its connection, and the usual 3


def test_playlists_reach_no_file_and_no_address(watched, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    segment = sound(tone(), container="mpegts", codec="aac")
    (tmp_path / "part.ts").write_bytes(segment)
    assert len(watched.reader.audio(segment, part=PART)) >= 16000

    def playlist(target):
        return f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n".encode()

    def script(target):
        return f"ffconcat version 1.0\nfile '{target}'\n".encode()

    with running_site() as site:
        url = site.url("/part.ts", segment)
        for name in ("part.ts", tmp_path / "part.ts", (tmp_path / "part.ts").as_uri(), url):
            for suffix, data in (("m3u8", playlist(name)), ("ffconcat", script(name))):
                (path := tmp_path / f"list.{suffix}").write_bytes(data)
                with refused("is not WAV"):
                    watched.reader.audio(path, part=PART)
                with refused("is not MP4"), watched.reader.video(data, part=PART):
                    pass
        assert site.connections == 0

        # Left to itself, FFmpeg follows both.
        with av.open(io.BytesIO(script("part.ts"))) as container:
            assert next(container.decode(audio=0)).samples
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        options = {"protocol_whitelist": "http,tcp"}
        with av.open(io.BytesIO(playlist(url)), format="hls", container_options=options):
            assert site.connections > 0


def test_random_damage_gives_an_answer_or_a_refusal(watched):
    reader, rng = watched.reader, np.random.default_rng(0)

    def frames(data, part):
        with reader.video(data, part=part) as clip:
            return list(clip.frames([0, clip.frame_count - 1]))

    refusals = 0
    for read, whole in (
        *((reader.image, encoded(picture(), each)) for each in ("PNG", "JPEG", "WEBP", "GIF")),
        *((reader.audio, sound(tone(0.2), container=each)) for each in ("mp3", "flac", "m4a")),
        *((frames, video(moving(5), container=each)) for each in ("mp4", "webm")),
    ):
        for _ in range(4):
            data = np.frombuffer(whole, np.uint8).copy()
            data[rng.integers(len(data), size=8)] = rng.integers(256, size=8)
            try:
                read(data.tobytes(), part=PART)
            except InvalidRequest as error:
                refusals += str(error).startswith(PART)
    assert refusals >= 12


def test_the_extra_is_imported_late_and_named_when_missing(monkeypatch):
    code = "import sys, saltern.formats.media.reader; assert not {'PIL', 'av'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "av", None)
        with pytest.raises(InvalidOption, match=r'pip install "\.\[media\]"'):
            require_extra()
        with refused(r'pip install "\.\[media\]"'):
            MediaReader().image(PNG, part=PART)
