"""With a port, `LLM` is also the server that `saltern serve` would be."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from saltern import LLM, InvalidOption, SamplingParams
from tests.launch.commands import wait_for


def test_it_serves_behind_its_keys_and_lets_open_requests_finish(tiny_model, tmp_path):
    tenants = tmp_path / "tenants.toml"
    tenants.write_text('[tenants.acme]\nkey = "old"\n')
    config = tmp_path / "saltern.yaml"
    config.write_text(f"model: {tiny_model}\ntenants: tenants.toml\nserve:\n  port: 0\n")
    body = {"prompt": "One", "temperature": 0, "max_tokens": 300, "ignore_eos": True}
    params = SamplingParams(temperature=0, max_tokens=300, ignore_eos=True)

    with (
        subprocess.Popen(["false"]) as child,
        LLM(config=config, api_key="hush", threads=1, dtype="auto") as llm,
        httpx.Client(base_url=llm.url, timeout=60) as client,
        ThreadPoolExecutor(1) as thread,
    ):

        def status(key):
            return client.get("/v1/models", headers={"x-api-key": key}).status_code

        assert [status(key) for key in ("wrong", "hush", "old")] == [401, 200, 200]
        tenants.write_text('[tenants.acme]\nkey = "new"\n')
        llm.reload_tenants()
        assert [status(key) for key in ("old", "new")] == [401, 200]
        assert child.wait() == 1  # it would be 0 had the supervisor reaped the program's child
        expected = llm.generate("One", params)[0].outputs[0].text

        with socket.create_connection(("127.0.0.1", client.base_url.port)) as idle:
            headers = {"x-api-key": "hush"}
            reply = thread.submit(client.post, "/v1/completions", json=body, headers=headers)
            wait_for(lambda: reply.done() or llm.get_kv_cache_load()["usedKvBlocks"])
            llm.shutdown()
            address = idle.getpeername()

    assert reply.result().json()["choices"][0]["text"] == expected
    socket.create_server(address).close()  # the port is free


def test_it_listens_only_when_told_to(tiny_model, tmp_path, monkeypatch):
    config = tmp_path / "saltern.toml"
    config.write_text('port = 0\napi_key = "hush"\nmax_model_len = 64\nmax_num_seqs = 3\n')
    monkeypatch.setenv("SALTERN_PORT", "0")
    monkeypatch.setenv("SALTERN_THREADS", "x")

    with LLM(tiny_model, config=config, port=None, max_num_seqs=2) as llm:
        info = llm.served.info
        assert (llm.url, llm.engine_in_worker_process) == (None, False)
        assert (info.max_model_len, info.max_num_seqs) == (64, 2)
        with pytest.raises(InvalidOption, match="no tenants file"):
            llm.reload_tenants()


def test_a_start_that_fails_frees_its_port(tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InvalidOption, match="in use"):
            LLM(tiny_model, port=port)
    with pytest.raises(InvalidOption, match="Cannot read the tenants file"):
        LLM(tiny_model, port=port, tenants=tmp_path / "absent.toml")
    with pytest.raises(InvalidOption, match="port needs engine_in_worker_process=True"):
        LLM(tiny_model, port=port, engine_in_worker_process=False)

    socket.create_server(("127.0.0.1", port)).close()
