"""Recordings through `LLM`, OpenEngine and a router, and across a lost engine."""

import asyncio
import os
import signal
import sys
from contextlib import aclosing, closing
from dataclasses import replace

import httpx
import numpy as np
import pytest

from saltern import LLM, InvalidOption, InvalidRequest, Overloaded, Router, SamplingParams
from saltern.contracts.openengine import schema
from saltern.formats.media.reader import MediaReader
from saltern.frontends.grpc import GrpcServer
from saltern.frontends.http import ServerContext
from saltern.frontends.speech.transcription import Transcription
from saltern.text.speech.whisper import Opening
from tests.grpc_api.client import Client, Code, refused
from tests.launch.commands import saltern
from tests.media import samples
from tests.speech.recordings import TRANSCRIPTIONS, noise, silence, wav

SHORT, LONG = noise(2), noise(40, seed=1)
WHOLE = "<|startoftranscript|><|de|><|transcribe|><|notimestamps|>"


def over_grpc(llm, ask):
    async def main():
        server = GrpcServer()
        address = f"127.0.0.1:{await server.start('127.0.0.1', 0)}"
        try:
            server.open(ServerContext(model=llm.served))
            await asyncio.to_thread(ask, address)
        finally:
            await server.stop(0)

    asyncio.run(main())


def audio(sound):
    return [{"modality": schema.Modality.AUDIO, "raw_bytes": wav(sound)}]


def test_recordings_share_steps_and_change_nothing_of_each_other(babbler, tmp_path):
    sounds = [noise(1, seed) for seed in range(10, 16)]
    settings = {"timestamps": True, "fallback": False}

    def steps():
        return sum(babbler.served.monitor.statistics().step_tokens.counts)

    start = steps()
    alone = [babbler.transcribe(each, cache_salt="a", **settings)[0] for each in sounds]
    middle = steps()
    assert babbler.transcribe(sounds, cache_salt="b", **settings) == alone
    assert steps() - middle < middle - start
    path = tmp_path / "sound"
    path.write_bytes(wav(sounds[0]))
    forms = [path, str(path), path.read_bytes(), samples.data_url(path.read_bytes())]
    for transcript in babbler.transcribe(forms, **settings):
        assert transcript.segments == alone[0].segments != alone[1].segments


def test_a_list_waits_for_room_for_its_decoded_audio(babbler, monkeypatch):
    files = [wav(noise(1, seed)) for seed in range(3)]
    expected = babbler.transcribe(files, fallback=False)
    with closing(MediaReader(max_held_audio_bytes=100_000)) as reader:  # one second fits
        monkeypatch.setattr(LLM, "served", replace(babbler.served, reader=reader))
        transcripts = babbler.transcribe(files, fallback=False)
        assert [each.segments for each in transcripts] == [each.segments for each in expected]
        with pytest.raises(Overloaded):  # no wait would help
            babbler.transcribe([files[0], wav(noise(2))], fallback=False)


@pytest.mark.parametrize(
    ("given", "settings", "param"),
    [
        (np.zeros((2, 9), np.float32), {}, "audio[0]"),
        (np.zeros(9, np.int16), {}, "audio[0]"),
        ([SHORT, np.array([0, np.nan])], {}, "audio[1]"),
        (np.zeros(0), {}, "audio[0]"),
        ("no-such-file.wav", {}, "audio[0]"),
        (SHORT, {"task": "sing"}, "task"),
        (SHORT, {"params": SamplingParams(n=2)}, "n"),
        (SHORT, {"params": SamplingParams(stop="a")}, "stop"),
    ],
)
def test_a_bad_argument_is_named(babbler, given, settings, param):
    with pytest.raises(InvalidRequest) as caught:
        babbler.transcribe(given, **settings)
    assert caught.value.param == param


def test_openengine_gives_what_python_gives(babbler):
    (short,) = babbler.transcribe(SHORT, language="de", fallback=False)
    (long,) = babbler.transcribe(LONG, SamplingParams(temperature=0.5, seed=3))
    hot, scored = {"temperature": 0.5, "seed": 3}, {"return_output_logprobs": True}

    def ask(address):
        client = Client(address)
        assert client("GetModelInfo", model=babbler.served.name).supports_multimodal
        one = client.generate(prompt=WHOLE, media=audio(SHORT), response=scored)
        count = len(short.token_ids)
        assert one.ids()[:count] == short.token_ids and count > 5
        assert [t.logprob for t in one.tokens()[:count]] == pytest.approx(short.logprobs)
        two = client.generate(prompt=WHOLE, media=audio(SHORT), sampling={"num_sequences": 2})
        assert two.ids(0) == two.ids(1) == one.ids()

        many = client.generate(media=audio(LONG), sampling=hot)
        assert (many.text().strip(), many.ids()[:-1]) == (long.text, long.token_ids)
        assert many.last.usage.prompt_tokens == long.prompt_tokens
        timed = WHOLE.removesuffix("<|notimestamps|>")
        cut = client.generate(prompt=timed, media=audio(LONG), stopping={"max_tokens": 4})
        assert cut.finished().reason == schema.FinishReason.LENGTH
        assert len(cut.ids()) == 4 and cut.text().startswith("<|0.")
        assert client.generate(media=audio(silence(1))).text() == ""

        for words, fields in (
            ("one recording", {"prompt": WHOLE}),
            ("media[0]", {"media": [{"raw_bytes": b"not a sound"}]}),
            ("num_sequences", {"media": audio(LONG), "sampling": {"num_sequences": 2}}),
            ("30 seconds", {"media": audio(LONG), "prompt": f"{WHOLE} Guten"}),
            ("control token", {"media": audio(SHORT), "prompt": "<|de|>"}),
        ):
            with refused(Code.INVALID_ARGUMENT, words):
                client.generate(**fields)
        with refused(Code.UNIMPLEMENTED, "only audio"):
            client.generate(media=[{"modality": schema.Modality.IMAGE, "raw_bytes": b"a"}])

    over_grpc(babbler, ask)


def test_without_the_media_extra_only_llm_starts(babbler_folder, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['av'] = None")
    ended = saltern(
        "serve", babbler_folder, "--port", 0, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert ended.returncode and 'pip install ".[media]"' in ended.stderr

    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InvalidOption, match=r"\[media\]"):
        Router([], model=babbler_folder, port=0)
    with LLM(babbler_folder, threads=1, kv_cache_size="32MiB") as llm:  # samples need no decoder
        assert llm.transcribe(SHORT, fallback=False)[0].token_ids


def test_a_router_serves_the_same_subtitles(babbler, babbler_folder):
    (expected,) = babbler.transcribe(LONG, timestamps=True, fallback=False)
    fields = {"response_format": "srt", "temperature_fallback": "false"}

    def ask(address):
        with Router(address, model=babbler_folder, port=0) as router:
            url = router.address + TRANSCRIPTIONS
            reply = httpx.post(
                url, files={"file": wav(LONG)}, data=fields, trust_env=False, timeout=90
            )
        assert reply.text == expected.srt() != ""

    over_grpc(babbler, ask)


def test_a_transcript_survives_a_killed_engine(babbler, babbler_folder):
    params = SamplingParams(temperature=0.7, seed=1)
    (expected,) = babbler.transcribe(LONG, params, timestamps=True)

    class Doomed:
        """Kills the engine within the first window's answer."""

        killed = False

        async def generate(self, request):
            async with aclosing(llm.engine.generate(request)) as deltas:
                async for delta in deltas:
                    if delta.tokens and request.sampling.transcript and not self.killed:
                        self.killed = True
                        os.kill(llm.served.info.pid, signal.SIGKILL)
                    yield delta

    with LLM(babbler_folder, threads=1, engine_in_worker_process=True) as llm:
        model = replace(llm.served, engine=Doomed())
        work = Transcription(model, Opening(timestamps=True), params, request_id="r")
        assert asyncio.run(work.complete(LONG)).segments == expected.segments
        assert llm.served.monitor.processes().engine_restarts == 1
