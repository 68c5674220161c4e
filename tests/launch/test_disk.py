"""`--kv-disk`, through real processes."""

import os
import signal

import httpx
import pytest

from saltern import LLM
from saltern.contracts.errors import InvalidOption
from tests.launch.commands import serving, wait_for

http = httpx.Client(timeout=90, trust_env=False)


def ask(server, first):
    body = {"prompt": list(range(first, first + 200)), "max_tokens": 3, "temperature": 0}
    reply = http.post(f"{server.url}/v1/completions", json=body | {"logprobs": 2}).json()
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def test_blocks_survive_a_killed_engine_and_a_stopped_server(tiny_model, tmp_path):
    flags = (tiny_model, "--kv-disk", "kv", "--threads", 1)
    with serving(*flags, cwd=tmp_path) as server:
        _, first = ask(server, 100)
        wait_for(lambda: len(list(tmp_path.glob("kv/*/*.kv"))) == 12)
        ask(server, 200)  # the writer is past the first prompt once it has begun this one
        wait_for(lambda: len(list(tmp_path.glob("kv/*/*.kv"))) > 12)
        os.kill(server.child("worker"), signal.SIGKILL)
        assert ask(server, 100) == (192, first)
        _, last = ask(server, 300)
        server.process.terminate()
        assert server.process.wait() == 0
    with serving(*flags, cwd=tmp_path) as server:
        assert ask(server, 300) == (192, last)
        assert "KV disk" not in server.log


def test_unusable_options_are_refused(tiny_model, tmp_path):
    (tmp_path / "file").touch()
    for options, reason in [
        ({"kv_disk_size": "1GB"}, "needs a folder"),
        ({"kv_disk": tmp_path, "enable_prefix_caching": False}, "needs prefix caching"),
        ({"kv_disk": tmp_path / "file" / "kv"}, "file is not a folder"),
    ]:
        with pytest.raises(InvalidOption, match=reason):
            LLM(str(tiny_model), **options)
