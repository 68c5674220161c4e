"""`LLM` with its engine in a worker, attaching to one, and fatal errors."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from saltern import LLM, EngineError, InvalidOption, ModelError, SamplingParams
from tests.launch.commands import alive, wait_for

SEEDED = SamplingParams(n=2, seed=3, max_tokens=8, ignore_eos=True, logprobs=2)
LONG = SamplingParams(n=128, max_tokens=500, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, frontends=2, threads=1) as llm:
        yield llm


def answer(llm):
    (result,) = llm.generate("One", SEEDED)
    return [(choice.token_ids, choice.logprobs) for choice in result.outputs]


def engine_pid(llm):
    return llm.served.monitor.processes().engine_pid


def wait_until_busy(llm):
    wait_for(lambda: asyncio.run(llm.engine.load()).running_requests)


def test_a_worker_gives_the_same_bits_and_only_it_can_be_attached_to(llm, tiny_model):
    with LLM(tiny_model) as local:
        assert answer(local) == answer(llm)
        assert (local.hf_model_dir, local.hf_model_config) == (tiny_model, llm.hf_model_config)
        assert (local.engine_in_worker_process, local.multi_frontend_ipc_dir) == (False, None)
        with pytest.raises(ValueError, match=r"nothing to attach to.*engine_in_worker_process"):
            local.multi_frontend_attach_info()

    assert llm.engine_in_worker_process
    assert engine_pid(llm) != os.getpid()
    assert Path(llm.multi_frontend_ipc_dir).stat().st_mode & 0o777 == 0o700


def test_another_process_attaches_and_its_exit_leaves_the_engine_alone(llm):
    program = (
        "import json, sys, saltern; llm = saltern.LLM(attach_to=json.loads(sys.argv[1]));"
        "result = llm.generate(list(range(100, 150)), saltern.SamplingParams(max_tokens=1))[0];"
        "print(result.cached_tokens, llm.health().ok)"
    )
    llm.generate(list(range(100, 150)), SEEDED)
    command = [sys.executable, "-c", program, json.dumps(llm.multi_frontend_attach_info())]

    assert subprocess.check_output(command, text=True, timeout=90) == "48 True\n"
    assert llm.health_generate().ok


def test_health_follows_a_worker_that_is_stopped_and_continued(llm):
    pid = engine_pid(llm)
    os.kill(pid, signal.SIGSTOP)
    wait_for(lambda: not llm.health().ok)
    os.kill(pid, signal.SIGCONT)

    wait_for(lambda: llm.health_generate().ok)
    assert llm.fatal_error is None


@pytest.mark.parametrize("worker", [False, True])
def test_the_first_fatal_error_wins_and_ends_open_calls(tiny_model, worker):
    first = RuntimeError("the first")
    with (
        LLM(tiny_model, engine_in_worker_process=worker, threads=1) as llm,
        ThreadPoolExecutor(1) as pool,
    ):
        directory, pid = llm.multi_frontend_ipc_dir, engine_pid(llm)
        open_call = pool.submit(llm.generate, ["One"] * 200, LONG)
        wait_until_busy(llm)
        assert llm.health_generate().ok
        llm.record_fatal_error(first)
        llm.record_fatal_error(RuntimeError("the second"))

        for call in (open_call.result, lambda: llm.generate("One")):
            with pytest.raises(EngineError, match="the first"):
                call()
        assert llm.health() == llm.health_generate()
        assert not llm.health().ok
        assert "the first" in llm.health().detail
        assert not llm.shutdown_started

    assert (llm.fatal_error, llm.shutdown_started) == (first, True)
    load = asyncio.run(llm.engine.load())
    assert (load.running_requests, load.queued_requests, load.used_kv_blocks) == (0, 0, 0)
    if worker:
        assert not Path(directory).exists()
        assert not alive(pid)


def test_other_weights_after_a_crash_are_fatal_for_all_who_are_attached(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with LLM(folder, engine_in_worker_process=True) as llm:
        info = llm.multi_frontend_attach_info()
        with LLM(attach_to=info) as guest:
            with (folder / "model.safetensors").open("r+b") as weights:
                weights.seek(-64, os.SEEK_END)
                weights.write(bytes(64))
            os.kill(engine_pid(llm), signal.SIGKILL)
            with pytest.raises(EngineError, match=r"cannot be restarted.*fingerprint"):
                guest.generate("One", LONG)

        llm.record_fatal_error(RuntimeError("too late"))
        assert "fingerprint" in str(llm.fatal_error)
        with pytest.raises(ValueError, match="has stopped"):
            llm.multi_frontend_attach_info()
    with pytest.raises(EngineError, match="Cannot attach"):
        LLM(attach_to=info)


def test_a_workers_errors_and_warnings_reach_the_caller(tiny_model, tmp_path, caplog):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"top_k": 7}')
    with pytest.raises(InvalidOption, match="only 512 positions"):
        LLM(folder, engine_in_worker_process=True, max_model_len=513)
    assert caplog.text.count("top_k=7") == 1

    with pytest.raises(ModelError, match=r"config\.json"):
        LLM(tmp_path, engine_in_worker_process=True)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"engine_in_worker_process": "yes"}, "True or False"),
        ({"engine_in_worker_process": False, "frontends": 2}, "frontends=2 needs"),
        ({"attach_to": {}}, "multi_frontend_attach_info"),
        ({"attach_to": {"ipc_dir": "x", "version": "0"}}, "saltern 0,"),
        ({"attach_to": {}, "threads": 1}, "no options"),
    ],
)
def test_keywords_that_contradict_are_refused(keywords, message):
    with pytest.raises(InvalidOption, match=message):
        LLM(**keywords)


def test_a_worker_survives_a_forked_copy_and_goes_with_a_killed_program(tiny_model):
    program = """
import os, signal, sys, saltern
llm = saltern.LLM(sys.argv[1], engine_in_worker_process=True)
if os.fork() == 0:
    sys.exit()
os.wait()
assert llm.generate("One")[0].finished
print(llm.served.monitor.processes().engine_pid, llm.multi_frontend_ipc_dir, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    command = [sys.executable, "-c", program, tiny_model]
    pid, directory = subprocess.run(command, stdout=subprocess.PIPE, timeout=90).stdout.split()

    wait_for(lambda: not alive(int(pid)) and not Path(directory.decode()).exists())
