"""The audio routes as a service: refusals, keys, salts, overload, hang-ups and the log."""

import asyncio
import logging
import random
import re
import threading
from contextlib import aclosing
from dataclasses import replace

import httpx
import pytest
import schemathesis

from saltern import LLM, Overloaded
from saltern.contracts.limits import MAX_BODY_BYTES
from tests.http.serving import COMPLETIONS, parse_events, refusal, serve, wait_until
from tests.http.test_fuzz import generated_cases
from tests.speech.recordings import TRANSCRIPTIONS, TRANSLATIONS, noise, silence, upload, wav

SHORT = wav(noise(1))
ONCE = {"temperature_fallback": "false"}


class Watched:
    """An engine whose requests are seen, and can be held up as they start."""

    def __init__(self, engine):
        self.health, self.load, self._engine = engine.health, engine.load, engine
        self.requests, self.closed, self.full = [], 0, False
        self.go = threading.Event()
        self.go.set()

    async def generate(self, request):
        if self.full and not request.admitted:
            raise Overloaded("The queue is full.")
        self.requests.append(request)
        try:
            while not self.go.is_set():
                await asyncio.sleep(0.005)
            async with aclosing(self._engine.generate(request)) as deltas:
                async for delta in deltas:
                    yield delta
        finally:
            self.closed += 1


@pytest.fixture
def engine(babbler):
    return Watched(babbler.engine)


@pytest.fixture(scope="module")
def server(babbler):
    with serve(babbler.served) as server:
        yield server


@pytest.fixture
def watched(babbler, engine):
    with serve(replace(babbler.served, engine=engine)) as server:
        yield server
        wait_until(server.is_idle)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"language": "xx"}, "language"),
        ({"language": "de", "languages[]": "en"}, "languages"),
        ({"language": ["de", "en"]}, "language"),
        ({"temperature": "1.5"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"top_p": "2"}, "top_p"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities[]": "segment"}, "timestamp_granularities"),
        (
            {"response_format": "verbose_json", "timestamp_granularities[]": ["segment", "word"]},
            "timestamp_granularities",
        ),
        ({"response_format": "srt", "stream": "true"}, "stream"),
        ({"response_format": "text", "include[]": "logprobs"}, "include"),
        ({"chunking_strategy[type]": "server_vad"}, "chunking_strategy"),
        ({"keywords[]": ["a", "b"]}, "keywords"),
        ({"known_speaker_names[]": "Ann"}, "known_speaker_names"),
        ({"max_tokens": "2"}, "max_tokens"),
        ({"stop": "."}, "stop"),
        ({"logit_bias[5]": "1"}, "logit_bias"),
        ({"prompt": "a" * 70_000}, "prompt"),
        ({"prompt": b"\xff"}, "prompt"),
        ({"cache_salt": "a" * 2000}, "cache_salt"),
        ({"priority": str(2**63)}, "priority"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    assert param in refusal(upload(server, SHORT, **fields), 400, param)


def test_a_bad_body_is_refused(server, caplog):
    refusal(upload(server, SHORT, model="whisper-1"), 404, "model")
    for file in (b"", b"not a sound", SHORT[:20]):
        refusal(upload(server, file, stream="true"), 400, "file")
    assert "required" in refusal(server.http.post(TRANSLATIONS, files={"a": b""}), 400, "file")
    assert "multipart/form-data" in refusal(server.post(TRANSCRIPTIONS, file="a.wav"))
    assert "256 parts" in refusal(upload(server, SHORT, **{"a[]": ["b"] * 256}))
    form = httpx.Request("POST", "/", files={"file": SHORT})
    headers = {"Content-Type": form.headers["content-type"]}
    for body in (form.read()[:-30], b"junk", form.read().replace(b"name=", b"nome=")):
        refusal(server.http.post(TRANSCRIPTIONS, content=body, headers=headers))
    head = f"Content-Type: {headers['Content-Type']}\r\nContent-Length: {MAX_BODY_BYTES + 1}"
    with server.open(TRANSCRIPTIONS, b"", head) as connection:
        assert connection.recv(12).endswith(b"413")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_each_kind_of_model_refuses_the_others_routes(server, tiny_model):
    assert "speech" in refusal(server.post(COMPLETIONS, prompt="Hi"), 400, "model")
    assert server.http.get("/health_generate").status_code == 200
    with LLM(tiny_model, threads=1) as llm, serve(llm.served) as text:
        assert "speech" in refusal(upload(text, SHORT), 400, "model")


def test_no_generated_field_gives_a_server_error(server):
    document = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    bodies = [case.body for case in generated_cases(document[TRANSCRIPTIONS]["POST"])]
    fields = [each for body in bodies if isinstance(body, dict) for each in body.items()]
    names = document[TRANSCRIPTIONS]["POST"].body[0].definition["schema"]["properties"]
    pick = random.Random(0)
    fields += [(name, pick.choice(["-1", "1e999", "9" * 5000, "\0", "0"])) for name in names]
    statuses = set()
    for name, value in fields:
        given = {name: str(value).encode(errors="surrogatepass")} if name.isidentifier() else {}
        reply = server.http.post(TRANSCRIPTIONS, files={"file": SHORT}, data=ONCE | given)
        statuses.add(reply.status_code)
    assert {200, 400} <= statuses <= {200, 400, 404}


def test_the_cache_keeps_tenants_and_salts_apart(babbler, tmp_path, caplog):
    caplog.set_level(logging.INFO, "saltern.requests")
    tenants = tmp_path / "tenants.toml"
    tenants.write_text('[tenants]\na.key = "key-a"\nb.key = "key-b"\n')
    file = wav(noise(1, seed=7))
    with serve(babbler.served, tenants=tenants) as server:
        refusal(upload(server, file), 401)
        for key, salt in (("a", ""), ("b", ""), ("a", "x"), ("a", "")):
            fields = {"language": "en", "cache_salt": salt, **ONCE}
            assert upload(server, file, headers={"x-api-key": f"key-{key}"}, **fields).is_success
    cached = re.findall(r"cached_tokens=(\d+)", caplog.text)
    assert cached == ["0", "0", "0", str(babbler.served.info.media.tile_tokens)]


def test_a_page_of_another_origin_needs_leave(server, babbler):
    origin = {"Origin": "https://page.example"}
    refusal(upload(server, SHORT, headers=origin), 403)
    with serve(babbler.served, allowed_origins=[origin["Origin"]]) as allowing:
        assert upload(allowing, SHORT, headers=origin, **ONCE).status_code == 200


@pytest.mark.parametrize("stream", ["false", "true"])
def test_only_a_recordings_first_request_can_be_refused(watched, engine, stream):
    engine.full = True
    response = upload(watched, SHORT, stream=stream)
    assert "full" in refusal(response, 429) and response.headers["retry-after"]
    engine.full = False
    assert upload(watched, wav(noise(31)), stream=stream, priority="-3", **ONCE).is_success
    first, *rest = engine.requests
    assert not first.admitted and all(each.admitted and each.priority == -3 for each in rest)
    assert len({each.media for each in rest}) > 1


@pytest.mark.parametrize("stream", ["false", "true"])
def test_hanging_up_ends_the_work(watched, engine, stream):
    form = httpx.Request("POST", "/", files={"file": SHORT}, data={"stream": stream})
    head = f"Content-Type: {form.headers['content-type']}\r\nContent-Length: {len(form.read())}"
    engine.go.clear()
    with watched.open(TRANSCRIPTIONS, form.read(), head):
        wait_until(lambda: engine.requests)
    wait_until(lambda: engine.closed)
    assert len(engine.requests) == 1


def test_an_aborted_recording_is_not_passed_off_as_whole(watched, engine):
    replies = []
    engine.go.clear()
    caller = threading.Thread(target=lambda: replies.append(upload(watched, SHORT, session_id=7)))
    caller.start()
    wait_until(lambda: engine.requests)
    aborting = watched.post("/abort_request", session_id=7)
    engine.go.set()
    caller.join()
    assert aborting.status_code == 200
    assert "aborted" in refusal(replies[0], 503)


def test_a_doubtful_window_is_drawn_again_and_always_alike(watched, engine):
    first = upload(watched, SHORT, response_format="verbose_json", language="en").json()
    drawn = [each.sampling.temperature for each in engine.requests if each.sampling.transcript]
    assert drawn == [0, 0.2, 0.4, 0.6, 0.8, 1]
    assert upload(watched, SHORT, response_format="verbose_json", language="en").json() == first
    texts = [upload(watched, SHORT, temperature="1", seed=seed).json() for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_silence_asks_nothing_of_the_model(watched, engine):
    file = wav(silence(61.5))
    usage = {"type": "duration", "seconds": 62}
    assert upload(watched, file).json() == {"text": "", "usage": usage, "languages": []}
    assert upload(watched, file, response_format="vtt").text == "WEBVTT\n\n"
    (done,) = parse_events(upload(watched, file, stream="true").content)
    assert (done["type"], done["text"], engine.requests) == ("transcript.text.done", "", [])


def test_the_log_has_the_duration_and_no_words(watched, caplog):
    caplog.set_level(logging.INFO, "saltern.requests")
    reply = upload(
        watched, SHORT, prompt="hush-hush", cache_salt="hush-hush", request_id="r", **ONCE
    )
    wait_until(lambda: "reply_id=audio-r " in caplog.text)
    assert "audio_s=1.0 prompt_tokens=15" in caplog.text
    assert "hush" not in caplog.text and reply.json()["text"] not in caplog.text
