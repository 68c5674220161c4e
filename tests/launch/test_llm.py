"""The Python API, on a tiny random model and on SmolLM2."""

import asyncio
import copy
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from saltern import (
    LLM,
    EngineError,
    InvalidOption,
    InvalidRequest,
    ModelError,
    Overloaded,
    SamplingParams,
)
from tests.tiny import make_tiny

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
LONG = SamplingParams(n=128, max_tokens=500, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, kv_cache_size="8MiB", max_num_seqs=8, threads=1) as llm:
        yield llm


def tokens(results):
    return [result.outputs[0].token_ids for result in results]


def wait_for_load(llm, condition):
    deadline = time.monotonic() + 30
    while not condition(asyncio.run(llm.engine.load())):
        assert time.monotonic() < deadline
        time.sleep(0.005)


def is_idle(load):
    return (load.running_requests, load.queued_requests, load.used_kv_blocks) == (0, 0, 0)


def edited_copy(model, folder, name, **changes):
    shutil.copytree(model, folder)
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


def test_a_real_model_chats(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(smol) as llm:
        (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=60))

    assert "Paris" in result.outputs[0].text
    assert result.outputs[0].finish_reason == "stop"


def test_facts(llm, tiny_model):
    assert llm.hf_model_dir == tiny_model
    assert llm.hf_model_config["num_hidden_layers"] == 2
    assert llm.encode_limits is None
    assert asyncio.run(llm.engine.health()).ok
    info = llm.served.info
    assert (info.max_num_seqs, info.threads) == (8, 1)
    assert 0.99 < info.kv_cache_bytes / (8 * 2**20) <= 1  # whole blocks


def test_every_form_of_prompt_gives_a_list_in_order(llm):
    (one,), (two,) = llm.generate("One fish", GREEDY), llm.generate("Two", GREEDY)

    assert tokens([one]) != tokens([two])
    assert tokens(llm.generate(one.prompt_token_ids, GREEDY)) == tokens([one])
    assert tokens(llm.generate(["Two", one.prompt_token_ids], GREEDY)) == tokens([two, one])


def test_params_may_be_absent_or_one_per_prompt(llm):
    each = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (1, 3)]

    assert [len(ids) for ids in tokens(llm.generate(["a", "b"], each))] == [1, 3]
    assert 1 <= len(tokens(llm.generate("a"))[0]) <= 16


def test_chat_takes_one_conversation_or_several(llm):
    talks = [[{"role": "user", "content": text}] for text in ("Hi", "Goodbye now")]
    alone = [llm.chat(talk, GREEDY)[0] for talk in talks]
    together = llm.chat(talks, GREEDY)

    assert [each.prompt_token_ids for each in together] == [each.prompt_token_ids for each in alone]
    assert tokens(together) == tokens(alone)


def test_the_salt_separates_caches(llm):
    prompt = list(range(2000, 2050))
    hits = [llm.generate(prompt, GREEDY, cache_salt=salt)[0].cached_tokens for salt in "aba"]

    assert hits == [0, 0, 48]


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([], None, "1 to 2048"),
        (["a"] * 2049, None, "2048 items, got 2049"),
        (None, None, "prompts must be a list"),
        (["a", 7.5], None, "prompt"),
        (["a", "b"], [GREEDY], "1 params for 2 prompts"),
        ("a", {"max_tokens": 1}, "SamplingParams"),
    ],
)
def test_bad_calls_are_refused(llm, prompts, params, message):
    with pytest.raises(InvalidRequest, match=message):
        llm.generate(prompts, params)


def test_priority_reaches_the_request(llm):
    for call, given in ((llm.generate, "One"), (llm.chat, [{"role": "user", "content": "Hi"}])):
        assert call(given, GREEDY, priority=-1)[0].finished
        with pytest.raises(InvalidRequest, match="priority"):
            call(given, GREEDY, priority=2**63)


def test_only_a_stream_is_refused_when_the_queue_is_full(tiny_model):
    async def crowd(llm):
        async with aclosing(llm.generate_async("One", LONG)) as running:
            await anext(running)
            waiting = asyncio.create_task(asyncio.to_thread(llm.generate, ["Two"] * 3, GREEDY))
            await asyncio.to_thread(wait_for_load, llm, lambda load: load.queued_requests)
            with pytest.raises(Overloaded):
                await anext(llm.generate_async("Three"))
        return await waiting

    with LLM(tiny_model, max_num_seqs=1, max_queued_requests=1, threads=1) as llm:
        assert len(asyncio.run(crowd(llm))) == 3


def test_a_bad_prompt_keeps_the_good_ones_from_starting(llm):
    good = list(range(3000, 3050))
    with pytest.raises(InvalidRequest, match="empty"):
        llm.generate([good, ""], GREEDY)

    assert llm.generate(good, GREEDY)[0].cached_tokens == 0


def test_generate_works_in_a_running_loop_and_from_threads(llm):
    async def in_loop():
        return llm.generate("One", GREEDY)

    expected = tokens(asyncio.run(in_loop()))
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: tokens(llm.generate("One", GREEDY)), range(4)))

    assert answers == [expected] * 4


def describe(choice):
    whole = choice.text, choice.token_ids, choice.logprobs, choice.cumulative_logprob
    return *whole, choice.index, choice.finish_reason, choice.stop_reason


def test_streamed_items_stay_right_and_their_diffs_add_up(llm):
    params = SamplingParams(n=3, seed=1, max_tokens=12, logprobs=1)

    async def stream():
        return [item async for item in llm.generate_async("One", params)]

    items = asyncio.run(stream())  # read only now, long after each was yielded
    so_far = [["", [], []] for _ in range(3)]
    for item in items:
        for choice, sums in zip(item.outputs, so_far, strict=True):
            assert choice.text_diff_offset == len(sums[0])
            sums[0] += choice.text_diff
            sums[1] += choice.token_ids_diff
            sums[2] += choice.logprobs_diff
            assert [choice.text, choice.token_ids, choice.logprobs] == sums

    (whole,) = llm.generate("One", params)
    assert [item.finished for item in items] == [False] * (len(items) - 1) + [True]
    assert items[0].outputs[0].finish_reason is None
    assert list(map(describe, items[-1].outputs)) == list(map(describe, whole.outputs))
    assert describe(copy.deepcopy(items[3].outputs[0])) == describe(items[3].outputs[0])


def test_closing_a_stream_frees_its_work(llm):
    async def leave():
        async with aclosing(llm.generate_async("One", LONG)) as stream:
            await anext(stream)
            assert (await llm.engine.load()).used_kv_blocks > 0

    asyncio.run(leave())
    wait_for_load(llm, is_idle)


def test_ctrl_c_aborts_the_call_and_leaves_the_model_usable(llm):
    def interrupt():
        wait_for_load(llm, lambda load: load.running_requests > 0)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            llm.generate(["One"] * 200, LONG)  # far more work than the deadline allows
    finally:
        signal.signal(signal.SIGINT, previous)

    wait_for_load(llm, is_idle)
    assert len(tokens(llm.generate("One", GREEDY))[0]) == 6


def test_shutdown_ends_open_calls_and_refuses_later_ones(tiny_model):
    with LLM(tiny_model, threads=1) as llm, ThreadPoolExecutor(1) as pool:
        open_call = pool.submit(llm.generate, ["One"] * 20, LONG)
        wait_for_load(llm, lambda load: load.running_requests > 0)
        llm.shutdown()
        assert isinstance(open_call.exception(), EngineError)

    async def stream():
        await anext(llm.generate_async("One"))

    llm.shutdown()
    for call in (lambda: llm.generate("One"), lambda: llm.chat([]), lambda: asyncio.run(stream())):
        with pytest.raises(EngineError, match="shut down"):
            call()


def test_a_program_that_never_shuts_down_still_exits_and_stays_light(tiny_model):
    program = (
        "import sys, saltern; saltern.LLM(sys.argv[1]).generate('One');"
        "print({'torch', 'transformers', 'huggingface_hub', 'fastapi'} & set(sys.modules))"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, tiny_model], capture_output=True, text=True, timeout=60
    )

    assert (result.returncode, result.stdout, result.stderr) == (0, "set()\n", "")


@pytest.mark.parametrize(
    ("keyword", "advice"),
    [
        ("dtype", "--quantization"),
        ("api_key", "without a port"),
        ("thread", "mean threads"),
        ("attach", "mean attach_to"),
    ],
)
def test_a_keyword_that_would_do_nothing_is_refused(tiny_model, keyword, advice):
    with pytest.raises(InvalidOption, match=f"{keyword}.*{advice}"):
        LLM(tiny_model, **{keyword: "1"})


@pytest.mark.parametrize("options", [{"max_model_len": 513}, {"chat_template": "{% if %}"}])
def test_what_is_cheap_to_check_fails_before_packing(tiny_model, tmp_path, monkeypatch, options):
    monkeypatch.setenv("SALTERN_CACHE", os.fspath(tmp_path))
    with pytest.raises(InvalidOption):
        LLM(tiny_model, **options)

    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("mode", "length"), [("auto", 3), ("none", 16)])
def test_model_defaults_are_logged_and_can_be_turned_off(
    tiny_model, tmp_path, caplog, mode, length
):
    folder = edited_copy(tiny_model, tmp_path / "m", "generation_config.json", max_new_tokens=3)
    with LLM(folder, generation_config=mode) as llm:
        (ids,) = tokens(llm.generate("One", SamplingParams(ignore_eos=True)))

    assert len(ids) == length
    assert ("max_tokens=3" in caplog.text) == (mode == "auto")


def test_the_end_tokens_of_checkpoint_and_tokenizer_both_stop(tiny_model, tmp_path):
    folder = edited_copy(tiny_model, tmp_path / "m", "config.json", eos_token_id=500)
    (folder / "generation_config.json").unlink()
    forced = [SamplingParams(temperature=0, logit_bias={token: 100}) for token in (500, 2, 501)]
    with LLM(folder) as llm:
        results = llm.generate(["One"] * 3, forced)

    assert [each.outputs[0].finish_reason for each in results] == ["stop", "stop", "length"]


def test_a_head_too_wide_for_the_kernels_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"head_dim is 258.*at most 256"):
        LLM(make_tiny(tmp_path, head_dim=258))


def test_a_forked_child_gets_an_error_instead_of_waiting_for_ever(tiny_model):
    program = """
import os, signal, sys, saltern
llm = saltern.LLM(sys.argv[1], threads=1)
if os.fork() == 0:
    signal.alarm(30)
    try:
        llm.generate("One")
    except saltern.EngineError as error:
        print(error)
else:
    print(os.wait()[1], llm.generate("One")[0].finished)
"""
    output = subprocess.check_output([sys.executable, "-c", program, tiny_model], text=True)

    assert "forked from" in output
    assert output.endswith("0 True\n")
