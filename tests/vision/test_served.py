"""Images and video through a real server and a router, by each API's own client."""

import base64
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import anthropic
import numpy as np
import openai
import pytest
from safetensors.numpy import save

from saltern import LLM, SamplingParams
from saltern.contracts.errors import InvalidOption, InvalidRequest
from saltern.contracts.openengine import schema
from saltern.frontends.job_group import JobGroup
from tests.fleet.nodes import NAME, Fleet
from tests.grpc_api.client import Client, Code, refused
from tests.http.serving import CHAT, MESSAGES, RESPONSES, serve
from tests.launch.commands import wait_for
from tests.media import samples
from tests.media.site import reply, running_site
from tests.tiny_vision import IMAGE_TOKEN, make_tiny_vlm
from tests.vision.parts import colour, image, png, text, user, video

TILE = 16  # tokens
PICTURES = [samples.picture(96, 64, seed=1), samples.picture(40, 90, seed=2)]
FILES = list(map(samples.encoded, PICTURES))
URLS = list(map(samples.data_url, FILES))
TWO = user(image(URLS[0]), text("Compare"), image(URLS[1]), text("please."))
RAW = "<|im_start|>User:<image>Compare<image>please.<end_of_utterance>\nAssistant:"
HALF = samples.data_url(FILES[0][: len(FILES[0]) // 2])
MOVIE = samples.video(samples.moving(40), fps=4)  # 10 s


@pytest.fixture(scope="module")
def site():
    with running_site() as site:
        yield site


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny_vlm(tmp_path_factory.mktemp("vlm"), "smolvlm")


@pytest.fixture(scope="module")
def nodes(folder, site):
    with Fleet(folder) as fleet:
        flags = ("--allowed-media-domains", site.domain, "--video-frames", 6)
        engine = fleet.serve(*flags)
        router = fleet.route("--engine", engine.grpc, "--model", folder, *flags)
        engine.ready(), router.ready()
        wait_for(lambda: router.http.get("/health").status_code == 200)
        yield engine, router


@pytest.fixture
def server(nodes):
    yield nodes[0]
    wait_for(nodes[0].is_idle)


def sdk(node):
    return openai.OpenAI(
        base_url=f"{node.url}/v1", api_key="-", max_retries=0, http_client=node.http
    )


def claude(node):
    return anthropic.Anthropic(base_url=node.url, api_key="-", max_retries=0)


def chat(node, messages, **extra):
    return sdk(node).chat.completions.create(
        model=NAME, messages=messages, max_tokens=6, temperature=0, logprobs=True, extra_body=extra
    )


def scores(completion):
    return [(each.token, each.logprob) for each in completion.choices[0].logprobs.content]


def cached(completion):
    return completion.usage.prompt_tokens_details.cached_tokens


def tokens(node, messages, **extra):
    answer = node.http.post("/tokenize", json={"messages": messages, **extra})
    assert answer.status_code == 200, answer.text
    return answer.json()["tokens"]


def tiles(node, messages, **extra):
    return tokens(node, messages, **extra).count(IMAGE_TOKEN) / TILE


def refusal(node, path=CHAT, **body):
    answer = node.http.post(path, json={"max_tokens": 1, "stream": True, **body})
    assert answer.status_code == 400, answer.text
    return answer.json()["error"]["message"]


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def test_every_api_gives_one_answer_about_two_images(server, nodes, site):
    expected = chat(server, TWO, return_token_ids=True)
    said, length = expected.choices[0].message.content, expected.usage.prompt_tokens
    assert expected.prompt_token_ids == tokens(server, TWO)
    assert tiles(server, TWO) == 5 + 3
    swapped = user(image(URLS[1]), text("Compare"), image(URLS[0]), text("please."))
    assert scores(chat(server, swapped)) != scores(expected)

    routed = chat(nodes[1], TWO)
    assert (scores(routed), cached(routed) > 7 * TILE) == (scores(expected), True)

    first, second = ({"type": "input_image", "image_url": url, "detail": "auto"} for url in URLS)
    parts = [first, *({"type": "input_text", "text": t} for t in ("Compare", "please."))]
    response = sdk(server).responses.create(
        model=NAME, input=user(*parts[:2], second, parts[2]), max_output_tokens=6, temperature=0
    )
    assert (response.output_text, response.usage.input_tokens) == (said, length)

    linked = {"type": "image", "source": {"type": "url", "url": site.url("/b.png", FILES[1])}}
    blocks = user(block(FILES[0]), text("Compare"), linked, text("please."))
    with claude(server) as client:
        message = client.messages.create(
            model=NAME, messages=blocks, max_tokens=6, extra_body={"temperature": 0}
        )
        assert [path for path, _ in site.requests].count("/b.png") == 1
        assert message.content[0].text == said
        assert client.messages.count_tokens(model=NAME, messages=blocks).input_tokens == length

    ids = server.http.post("/tokenize", json={"prompt": RAW}).json()["tokens"]
    greedy = {"max_tokens": 6, "temperature": 0}
    for given in ({"prompt": RAW}, {"input_ids": ids}):
        body = {**given, **greedy, "image_data": [URLS[0], {"url": URLS[1]}]}
        assert server.http.post("/generate", json=body).json()["text"] == said
    assert scores(chat(server, [], input_ids=ids, image_data=URLS)) == scores(expected)

    client = Client(server.grpc)
    media = [
        {"modality": schema.Modality.IMAGE, "raw_bytes": FILES[0], "mime_type": "image/gif"},
        {"data_uri": URLS[1], "uuid": "second"},
    ]
    for given in ({"prompt": RAW}, {"token_ids": {"ids": ids}}):
        result = client.generate(
            **given, media=media, sampling={"temperature": 0}, stopping={"max_tokens": 6}
        )
        assert (result.text(), result.last.usage.prompt_tokens) == (said, length)
        assert result.last.usage.cached_prompt_tokens > 7 * TILE


def test_a_tool_may_answer_with_an_image(server):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    asked = {"role": "user", "content": "Look."}
    expected = chat(
        server,
        [
            asked,
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": [text("Seen:"), image(URLS[0])]},
        ],
        return_token_ids=True,
    )
    assert expected.prompt_token_ids.count(IMAGE_TOKEN) == 5 * TILE
    said = expected.choices[0].message.content

    used = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [text("Seen:"), block(FILES[0])],
    }
    history = [asked, {"role": "assistant", "content": [used]}, *user(result)]
    body = {"messages": history, "max_tokens": 6, "temperature": 0}
    assert server.http.post(MESSAGES, json=body).json()["content"][0]["text"] == said

    seen = [{"type": "input_text", "text": "Seen:"}, {"type": "input_image", "image_url": URLS[0]}]
    items = [
        asked,
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": seen},
    ]
    create = sdk(server).responses.create
    assert create(model=NAME, input=items, max_output_tokens=6, temperature=0).output_text == said


def test_another_image_never_matches_whatever_its_uuid(server):
    def ask(name, salt):
        parts = (
            text("Say what colour this is. " * 8),
            colour(name) | {"uuid": "same"},
            text("Well?"),
        )
        return chat(server, user(*parts), cache_salt=salt, return_token_ids=True)

    red, blue, again = (ask(name, "warm") for name in ("red", "blue", "red"))
    assert cached(red) == 0 < cached(blue) <= blue.prompt_token_ids.index(IMAGE_TOKEN)
    assert scores(blue) == scores(ask("blue", "cold")) != scores(red)
    assert cached(again) > cached(blue) + 4 * TILE and scores(again) == scores(red)


def test_detail_and_the_frame_count_are_options(server, nodes):
    whole = {"mm_processor_kwargs": {"do_image_splitting": False}}
    assert tiles(server, user(image(URLS[0], detail="low"))) == 1
    assert tiles(server, user(image(URLS[0])), **whole) == 1
    for detail in ("high", "original"):
        assert tiles(server, user(image(URLS[0], detail=detail)), **whole) == 5

    movie = user(video(samples.data_url(MOVIE, "video/mp4")), text("Describe."))
    three = {"media_io_kwargs": {"video": {"num_frames": 3}}}
    assert tiles(server, movie) == 6  # the server's most
    assert tiles(server, movie, mm_processor_kwargs={"num_frames": 20}) == 10  # one a second
    assert tiles(server, movie, media_io_kwargs={"video": {"num_frames": 20}}) == 20
    assert tiles(server, movie, media_io_kwargs={"video": {"fps": 0.2}}) == 2
    expected = chat(server, movie, **three)
    assert scores(chat(nodes[1], movie, **three)) == scores(expected)
    result = Client(server.grpc).generate(
        prompt="<|im_start|>User: <video>Describe.<end_of_utterance>\nAssistant:",
        media=[{"modality": schema.Modality.VIDEO, "raw_bytes": MOVIE}],
        extra=three,
        sampling={"temperature": 0},
        stopping={"max_tokens": 6},
    )
    assert result.text() == expected.choices[0].message.content
    assert result.last.usage.prompt_tokens == expected.usage.prompt_tokens


def test_a_bad_part_is_a_400_that_names_it(server):
    for part, why in [
        (image(HALF), "damaged"),
        (image("data:image/png;base64,@@@@"), "base64"),
        (image("http://not-listed.invalid/a.png"), "--allowed-media-domains"),
        (video(samples.data_url(MOVIE[:200])), ""),
        (image(URLS[0], detail="best"), "detail"),
        (video(samples.data_url(samples.two_frames_apart(10**14))), "frames span 2e+14 s"),
        (image(URLS[0], detail=["low"]), "detail"),
        (video(URLS[0]) | {"detail": "high"}, "never split"),
        (image(URLS[0]) | {"uuid": 7}, "uuid"),
        ({"type": "image_url", "uuid": "seen-before"}, "uuid never stands in"),
        ({"type": "image_url", "image_url": {"url": 5}}, "must have a URL"),
        ({"type": "input_audio", "input_audio": {"data": "AAAA"}}, "not supported"),
    ]:
        message = refusal(server, messages=user(image(URLS[0]), part))
        assert message.startswith("messages[0].content[1]") and why in message, message
    for part in ({"image_url": HALF}, {"file_id": "file-1"}):
        parts = user({"type": "input_image", **part})
        assert refusal(server, RESPONSES, input=parts).startswith("input[0].content[0]")
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block(FILES[0][:99])]}
    assert "messages[0].content[0].content[0]" in refusal(server, MESSAGES, messages=user(result))
    assert "one <image> for each" in refusal(server, "/generate", prompt=RAW, image_data=URLS[0])
    ollama = [{"role": "user", "content": "What is it?", "images": URLS}]
    assert refusal(server, messages=ollama).startswith("messages[0].images")
    for name in ("multi_modal_data", "video_data", "audio_data"):
        assert name in refusal(server, "/generate", prompt="Hi", **{name: {"image": URLS[0]}})
    assert "needs input_ids" in refusal(server, messages=TWO, image_data=URLS)
    assert "content[0]" in refusal(server, messages=TWO, do_preprocess=False)
    for name, value in [
        ("mm_processor_kwargs", {"max_pixels": 9}),
        ("mm_processor_kwargs", {"size": {"longest_edge": 4097}}),
        ("mm_processor_kwargs", {"do_image_splitting": 0}),
        ("media_io_kwargs", {"video": {"num_frames": 257}}),
        ("media_io_kwargs", {"video": {"fps": 0}}),
    ]:
        assert refusal(server, messages=TWO, **{name: value}).startswith(name)

    client = Client(server.grpc)
    for item, code in [
        ({"data_uri": HALF}, Code.INVALID_ARGUMENT),
        ({"uuid": "seen-before"}, Code.INVALID_ARGUMENT),
        ({"modality": schema.Modality.AUDIO, "raw_bytes": b"RIFF"}, Code.UNIMPLEMENTED),
    ]:
        with refused(code, "media[0]"):
            client.generate(prompt="<image>", media=[item])


def test_what_cannot_fit_is_refused_before_it_is_decoded(server):
    """Decoding would say that the file is damaged."""
    message = refusal(server, messages=user(*[image(HALF)] * 24))
    assert "maximum context length of 2048" in message and "detail of low" in message
    assert "max_tokens can be at most" in refusal(
        server, messages=user(image(HALF)), max_tokens=2040
    )
    assert "at most 256 images" in refusal(server, messages=user(*[image("?")] * 257))
    half = block(base64.b64decode(HALF.partition(",")[2]))
    assert "prompt is too long" in refusal(server, MESSAGES, messages=user(*[half] * 24))


def test_truncation_cuts_text_and_never_an_image(server):
    messages = user(text("word " * 40), image(URLS[0]), text("Well?"))
    whole = tokens(server, messages)
    cut = chat(server, messages, truncate_prompt_tokens=len(whole) - 30, return_token_ids=True)
    assert cut.prompt_token_ids == whole[30:]
    fence = whole.index(IMAGE_TOKEN) - 2  # where the image's own tokens begin
    end = len(whole) - whole[::-1].index(IMAGE_TOKEN) + 1
    ids = [*whole[30:fence], IMAGE_TOKEN, *whole[end:]]
    assert scores(cut) == scores(chat(server, [], input_ids=ids, image_data=URLS[0]))
    assert "would cut messages[0].content[1]" in refusal(
        server, messages=messages, truncate_prompt_tokens=30
    )


def test_a_slow_url_holds_up_nobody(server, site):
    asked, answer = threading.Semaphore(0), threading.Event()

    def slow(handler):
        asked.release()
        answer.wait(60)
        reply(200, FILES[0])(handler)

    with ThreadPoolExecutor(3) as pool:
        try:
            messages = user(image(site.url("/slow.png", slow)))
            waiting = [pool.submit(chat, server, messages) for _ in range(3)]
            assert all(asked.acquire(timeout=60) for _ in waiting)
            chat(server, user(text("Hi")))
            expected = scores(chat(server, user(image(URLS[0]))))
            assert not any(each.done() for each in waiting)
        finally:
            answer.set()
        assert [scores(each.result()) for each in waiting] == [expected] * 3


def test_the_modalities_are_advertised(nodes):
    for node in nodes:
        assert sdk(node).models.list().data[0].modalities == ["text", "image", "video"]
        assert node.http.get("/server_info").json()["modalities"] == ["text", "image", "video"]
    model = Client(nodes[0].grpc)("GetModelInfo", model=NAME)
    assert model.supports_multimodal and list(model.extra["modalities"]) == [
        "text",
        "image",
        "video",
    ]


def test_llm_chat_takes_objects_and_paths_but_no_path_as_text(
    server, folder, tmp_path, monkeypatch
):
    (path := tmp_path / "a.png").write_bytes(FILES[0])
    expected, greedy = chat(server, TWO), SamplingParams(max_tokens=6, temperature=0)
    forms = [
        ({"type": "image", "path": path}, {"type": "image", "image": PICTURES[1]}),
        ({"type": "image_pil", "image_pil": PICTURES[0]}, image(FILES[1])),
    ]
    with LLM(folder, threads=1, image_detail="low") as llm:
        conversations = [user(a, text("Compare"), b, text("please.")) for a, b in forms]
        split = {"do_image_splitting": True}
        for result in llm.chat(conversations, greedy, mm_processor_kwargs=split):
            assert result.outputs[0].text == expected.choices[0].message.content
        assert llm.chat(TWO, greedy)[0].prompt_token_ids.count(IMAGE_TOKEN) == 2 * TILE
        for source in (str(path), path.as_uri()):
            with pytest.raises(InvalidRequest, match=r"content\[0\]"):
                llm.chat(user(image(source)))

        monkeypatch.setitem(sys.modules, "av", None)  # as if the extra were missing
        with pytest.raises(
            InvalidRequest, match=r'content\[0\] is an image.*install "\.\[media\]"'
        ):
            llm.chat(TWO)
        assert llm.chat(user(text("Hi")), greedy)[0].finished


def test_llm_chat_holds_one_wave_of_tiles_and_checks_all_first(folder, monkeypatch):
    conversations = [user(colour(name)) for name in ("red", "blue", "green", "gold", "pink")]
    conversations.insert(3, user(text("Hi")))
    greedy, waves = SamplingParams(max_tokens=2, temperature=0, logprobs=0), []

    def noted(model, jobs, **settings):
        waves.append(len(jobs))
        return JobGroup(model, jobs, **settings)

    monkeypatch.setattr("saltern.launch.library.llm.JobGroup", noted)
    with LLM(folder, threads=1, image_detail="low") as llm:
        expected = [each.outputs[0].logprobs for each in llm.chat(conversations, greedy)]
        two_tiles = replace(llm.served.vision, max_tile_bytes=2 * llm.served.info.media.tile_bytes)
        monkeypatch.setattr(LLM, "served", replace(llm.served, vision=two_tiles))
        assert [each.outputs[0].logprobs for each in llm.chat(conversations, greedy)] == expected
        with pytest.raises(InvalidRequest, match="damaged"):
            llm.chat([*conversations, user(image(HALF))], greedy)
    assert waves == [6, 2, 3, 1]


def test_a_text_model_refuses_an_image_of_any_size_by_name(tiny_model):
    large = samples.data_url(bytes(1 << 20))
    with LLM(tiny_model, threads=1) as llm, serve(llm.served) as server:
        assert server.openai.models.list().data[0].modalities == ["text"]
        for where, path, body in [
            ("messages[0].content[1]", CHAT, {"messages": user(text("Hi"), image(large))}),
            ("messages[0].content[0]", MESSAGES, {"messages": user(block(FILES[0]))}),
            ("input[0].content[0]", RESPONSES, {"input": user(image(png(PICTURES[0])))}),
            ("image_data", "/generate", {"prompt": "Hi", "image_data": large}),
        ]:
            message = refusal(server, path, **body)
            assert message.startswith(f"{where} is an image") and "serve a vision model" in message
    with pytest.raises(InvalidOption, match="--video-frames need a vision model"):
        LLM(tiny_model, video_frames=4)


def test_a_stream_with_an_image_survives_an_engine_kill(server):
    def stream():
        return sdk(server).chat.completions.create(
            model=NAME,
            messages=TWO,
            max_tokens=600,
            seed=1,
            logprobs=True,
            stream=True,
            extra_body={"ignore_eos": True},
        )

    def said(chunks):
        parts = [chunk.choices[0].logprobs for chunk in chunks]
        return [(each.token, each.logprob) for part in parts if part for each in part.content]

    expected = said(stream())
    for restarts in range(1, 6):  # so small a model may finish before the signal lands
        pid, chunks = server.http.get("/server_info").json()["engine_pid"], stream()
        first = [next(chunks) for _ in range(3)]
        os.kill(pid, signal.SIGSTOP)
        running = server.load()["running_requests"]
        os.kill(pid, signal.SIGKILL)
        assert said([*first, *chunks]) == expected
        wait_for(lambda n=restarts: server.http.get("/server_info").json()["engine_restarts"] == n)
        wait_for(lambda: server.http.get("/health").status_code == 200)
        if running:
            break
    assert running and len(expected) == 600


def test_the_tower_sleeps_wakes_and_takes_new_weights(server, folder):
    before = chat(server, TWO)
    for path in ("/sleep", "/wakeup"):
        server.http.post(path).raise_for_status()
    awake = chat(server, TWO)
    assert (scores(awake), cached(awake)) == (scores(before), 0)

    only_the_tower = save({"model.vision_model.post_layernorm.weight": np.full(48, 3, np.float32)})
    binary = {"Content-Type": "application/octet-stream"}
    server.http.post("/update_weights", content=only_the_tower, headers=binary).raise_for_status()
    changed = chat(server, TWO)
    assert scores(changed) != scores(before)
    assert changed.system_fingerprint != before.system_fingerprint

    server.http.post("/update_weights", json={"model_path": str(folder)}).raise_for_status()
    again = chat(server, TWO)
    assert (scores(again), again.system_fingerprint) == (scores(before), before.system_fingerprint)
