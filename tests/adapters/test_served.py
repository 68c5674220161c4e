"""Adapters through `LLM` and the HTTP routes, with the engine in this process."""

import asyncio
import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file, save_file

from saltern import LLM, InvalidOption, InvalidRequest, SamplingParams
from saltern.contracts.adapters import MAX_ADAPTERS
from saltern.contracts.options import EngineOptions
from saltern.launch.cli import main
from saltern.launch.cli.reading import read_command
from tests.adapters.calls import cached_tokens, listed, load, unload
from tests.http.managing import PROBE, PROMPT, answer, ok
from tests.http.serving import COMPLETIONS, GENERATING_ROUTES, NAME, refusal, serve, wait_until
from tests.tiny_lora import make_adapter
from tests.weights import as_body, as_folder, tensors_of, trained

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=1)
TENSOR = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"


@pytest.fixture(scope="module")
def llm(tiny_model, folders):
    modules = {"a": folders.a, "org/b": folders.b}
    with LLM(tiny_model, threads=1, served_model_name=NAME, lora_modules=modules) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    with serve(llm.served) as running:
        yield running


@pytest.fixture
def http(server, llm):
    yield server.http
    for name in llm.adapters.keys() - {"a", "org/b"}:
        llm.unload_adapter(name)


@pytest.fixture(scope="module")
def misfit(folders, tmp_path_factory):
    folder = shutil.copytree(folders.a, tmp_path_factory.mktemp("misfit") / "adapter")
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file(tensors | {TENSOR: tensors[TENSOR][1:]}, folder / "adapter_model.safetensors")
    return folder


def bits(llm, adapter, params=GREEDY):
    (result,) = llm.generate(PROMPT, params, adapter=adapter)
    return result.outputs[0].token_ids, result.outputs[0].logprobs


def test_every_list_of_models_has_them(server, folders):
    base, a, b = server.openai.models.list().data
    assert (base.id, a.id, b.id) == (NAME, "a", "org/b")
    assert (b.parent, b.root, b.max_model_len) == (NAME, str(folders.b), base.max_model_len)
    assert server.openai.models.retrieve("org/b") == b
    page = server.http.get("/anthropic/v1/models").json()
    assert [card["id"] for card in page["data"]] == [NAME, "a", page["last_id"]]
    version = {"anthropic-version": "2023-06-01"}
    assert server.http.get("/v1/models", headers=version).json()["data"][1:] == page["data"][1:]
    assert server.http.get("/v1/models/a", headers=version).json() == page["data"][1]
    assert "/v1/models" in refusal(server.http.get("/v1/models/c"), 404, "model")


@pytest.mark.parametrize("route", GENERATING_ROUTES)
def test_model_chooses_the_adapter(server, route):
    path, texts = route.split()[1], set()
    body = GENERATING_ROUTES[route]("Salt") | {"temperature": 0, "max_tokens": 16}
    body["max_output_tokens"] = 16
    for name in (NAME, "a", "org/b"):
        reply = server.reply(path, model=name, **body)
        assert reply.get("model", name) == name
        if "output" in reply:
            reply["output"] = [item["content"] for item in reply["output"]]
        texts.add(json.dumps([reply.get(key) for key in ("choices", "content", "output", "text")]))
    assert len(texts) == 3
    assert "'c'" in refusal(server.post(path, model="c", **body), 404, "model")


def test_the_routes_that_score_count_and_drop(server, http):
    scores = {server.reply("/get_ppl", model=name, input=PROMPT)["ppl"] for name in (NAME, "a")}
    assert len(scores) == 2
    assert server.reply("/tokenize", model="a", prompt="Salt")["tokens"] == server.tokens("Salt")
    assert "is an adapter" in refusal(server.post("/kv_cache/evict", model="a"), 400, "model")

    fields = {"cache_salt": "cut"}
    assert [cached_tokens(http, model=name, **fields) for name in (NAME, "a")] == [0, 0]
    cut = {"model": "a", "prefixes": [PROMPT], "num_tokens_to_keep": [16], **fields}
    ok(http.post("/_control/kv_cache/truncate_tokens", json=cut))
    assert [cached_tokens(http, model=name, **fields) for name in (NAME, "a")] == [32, 16]


def test_a_mixed_batch_gives_the_bits_of_each_alone(llm):
    names = [None, "a", "org/b"]
    alone = [bits(llm, name) for name in names]
    assert len({tuple(tokens) for tokens, _ in alone}) == 3
    llm.resource_governor.reset()
    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(lambda name: bits(llm, name), names * 3)) == alone * 3

    async def streamed():
        return [each async for each in llm.generate_async(PROMPT, GREEDY, adapter="a")][-1]

    assert asyncio.run(streamed()).outputs[0].token_ids == alone[1][0]
    talk = [{"role": "user", "content": "Salt"}]
    assert len({llm.chat(talk, GREEDY, adapter=name)[0].outputs[0].text for name in names}) == 3
    with pytest.raises(InvalidRequest, match="'c' is not loaded"):
        llm.generate(PROMPT, adapter="c")


def test_another_under_the_same_name_shares_no_block_or_event(http, llm, folders):
    def stored():
        events = (each["data"] for each in llm.get_kv_cache_events())
        blocks = [block for each in events for block in each.get("blocks", ())]
        return {(each["lora_name"], each["lora_id"], each["lora_digest"]) for each in blocks}

    fields = {"model": "x", "cache_salt": "reload"}
    llm.get_kv_cache_events()
    assert ok(load(http, "x", folders.a)).text == "Success: LoRA adapter 'x' added successfully."
    first, (first_key,) = answer(http, **fields), stored()
    assert cached_tokens(http, **fields) == 32

    assert "load_inplace" in refusal(load(http, "x", folders.c), 400, "lora_name")
    ok(load(http, "x", folders.c, load_inplace=True))
    assert cached_tokens(http, **fields) == 0
    second, (second_key,) = answer(http, **fields), stored()
    assert first[0] != second[0] and first[1] != second[1]
    assert [one == two for one, two in zip(first_key, second_key, strict=True)] == [1, 0, 0]

    assert ok(unload(http, "x")).text == "Success: LoRA adapter 'x' removed successfully."
    refusal(http.post(COMPLETIONS, json=PROBE | fields), 404, "model")
    refusal(unload(http, "x"), 404, "lora_name")
    assert answer(http, model="a") == first  # the same weights, under their first name


def test_a_bad_load_changes_nothing(http, misfit, folders, tmp_path):
    before = answer(http, model="a")
    assert TENSOR in refusal(load(http, "a", misfit, load_inplace=True), 400, "lora_path")
    assert "adapter_config.json" in refusal(load(http, "x", tmp_path), 400, "lora_path")
    for path in (tmp_path / "none", "", "a\0b", "\ud800", "x" * 5000):
        refusal(load(http, "x", path), 400, "lora_path")
    for name in (NAME, "", " ", "é" * 129, "\0"):
        refusal(load(http, name, folders.c), 400, "lora_name")
    assert listed(http) == ["a", "org/b"] and answer(http, model="a") == before


def test_a_bad_one_is_refused_at_the_start(tiny_model, misfit, capsys):
    with pytest.raises(InvalidOption, match=f"--lora-modules.*'x'.*{TENSOR}"):
        LLM(tiny_model, lora_modules=[f"x={misfit}"])
    with pytest.raises(InvalidOption, match="--lora-modules needs the native backend"):
        LLM(tiny_model, lora_modules=[f"x={misfit}"], backend="torch")
    with pytest.raises(InvalidOption, match="--lora-memory is"):
        LLM(tiny_model, lora_memory="999TiB")
    for command, words in (("doctor", TENSOR), ("dynamo", "serves no LoRA adapters")):
        with pytest.MonkeyPatch.context() as patch:  # the command sets up a process of its own
            patch.setattr(logging.root, "handlers", [])
            patch.setattr(logging.getLogger("saltern"), "level", logging.NOTSET)
            patch.setenv("OPENBLAS_NUM_THREADS", "1")
            assert main([command, str(tiny_model), "--lora-modules", f"x={misfit}"]) == 1
        assert words in capsys.readouterr().err


def test_the_spellings_of_the_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    as_json = json.dumps({"name": "b=", "path": "/b", "base_model_name": "any"})
    settings, _ = read_command(["serve", "--lora-modules", "a=x=y", as_json], {})
    options = settings.pick(EngineOptions)
    assert options.lora_modules == (("a", str(tmp_path / "x=y")), ("b=", "/b"))
    assert EngineOptions(lora_modules=json.loads(json.dumps(options.lora_modules))) == options
    for bad in ("a", "=b", "a=", "{", ["a=b", "a=c"], {"a": 1}, 3):
        with pytest.raises(InvalidOption, match="--lora-modules"):
            EngineOptions(lora_modules=bad)


def test_a_name_stays_text(http, folders, caplog):
    name = 'b" status=500\n{x}\\<i>'
    with caplog.at_level(logging.INFO, "saltern"):
        assert ok(load(http, name, folders.c)).headers["content-type"].startswith("text/plain")
        answer(http, model=name)
        wait_until(lambda: sum("adapter" in line for line in caplog.messages) >= 3)
    assert not any("\n" in line for line in caplog.messages)
    families = text_string_to_metric_families(http.get("/metrics").text)
    (sizes,) = (each for each in families if each.name == "saltern_lora_adapter_bytes")
    assert [each.labels["lora_name"] for each in sizes.samples] == ["a", "org/b", name]


def test_their_number_is_limited(llm, http, tiny_model, tmp_path):
    folder = make_adapter(tmp_path, tiny_model, targets=("q_proj",))
    for number in range(MAX_ADAPTERS - 2):
        llm.load_adapter(str(number), folder)
    assert str(MAX_ADAPTERS) in refusal(load(http, "more", folder), 400, "lora_path")
    llm.load_adapter("0", folder, inplace=True)


@pytest.mark.parametrize(("rank", "held_rank"), [(1, 16), (16, 16), (17, 32)])
def test_memory_is_counted_with_the_padding_of_ranks(tiny_model, tmp_path, llm, rank, held_rank):
    llm.load_adapter("x", make_adapter(tmp_path, tiny_model, rank=rank, targets=("o_proj",)))
    size_bytes = llm.served.monitor.standing.adapters[-1].size_bytes
    llm.unload_adapter("x")
    assert size_bytes == 2 * 64 * (held_rank + rank) * 2  # layers, width, down and up, float16


def test_memory_is_limited_and_an_open_call_keeps_its_adapter(tiny_model, folders, llm):
    size_bytes = llm.served.monitor.standing.adapters[0].size_bytes
    long = SamplingParams(temperature=0, max_tokens=400, ignore_eos=True)
    with LLM(tiny_model, threads=1, lora_memory=2 * size_bytes) as small:

        async def replaced_meanwhile():
            outputs = small.generate_async(PROMPT, long, adapter="x")
            await anext(outputs)
            small.load_adapter("x", folders.b, inplace=True)
            with pytest.raises(InvalidRequest, match=r"open requests end.*--lora-memory"):
                small.load_adapter("y", folders.c)
            return [each async for each in outputs][-1].outputs[0].token_ids

        small.load_adapter("x", folders.a)
        assert asyncio.run(replaced_meanwhile()) == bits(llm, "a", long)[0]
        small.load_adapter("y", folders.c)
        assert small.adapters == {"x": str(folders.b), "y": str(folders.c)}
        assert bits(small, "x") == bits(llm, "org/b")


def test_they_outlast_a_sleep_and_go_onto_updated_weights(http, tiny_model, folders, tmp_path):
    before = answer(http, model="a")
    ok(http.post("/sleep?level=2"))
    ok(load(http, "x", folders.a))
    ok(load(http, "y", folders.c))
    ok(http.post("/wakeup"))
    assert answer(http, model="a") == answer(http, model="x") == before != answer(http, model="y")

    old = tensors_of(tiny_model)
    new = trained(old, seed=1)
    ok(http.post("/update_weights", content=as_body(new)))
    folder = as_folder(new, tiny_model, tmp_path)
    fresh = LLM(folder, threads=1, lora_modules={"a": folders.a})
    with fresh, serve(fresh.served) as other:
        assert answer(http, model="a") == answer(other.http, model="a") != before
    ok(http.post("/update_weights", content=as_body(old)))
    assert answer(http, model="a")[1] == before[1]
