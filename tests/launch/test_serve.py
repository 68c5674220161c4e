"""`saltern serve` starts, reports, refuses and stops as the manual says."""

import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import openai
import pytest

from saltern import __version__
from tests.launch.commands import SALTERN, saltern, serving


def assert_one_line_error(result, *words):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert [word for word in ("saltern: error:", *words) if word not in line] == []


def test_version():
    assert saltern("--version").stdout == f"saltern {__version__}\n"


def test_help_imports_nothing_heavy():
    result = saltern("serve", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    assert "--kv-cache-size" in result.stdout
    assert "saltern.launch.cli" in imported
    assert imported & {"numpy", "fastapi", "tokenizers", "rich", "uvicorn", "jinja2"} == set()


def test_flags_reach_the_server_and_keys_stay_hidden(tiny_model, tmp_path):
    flags = (
        "--served-model-name tiny --api-key hush1 --admin-key hush2 --threads 1 --block-size 32 "
        "--kv-cache-size 2MiB --max-model-len 128 --no-enable-prefix-caching"
    )
    environment = os.environ | {"SALTERN_CACHE": str(tmp_path), "SALTERN_CPU_TIER": "scalar"}
    with (
        serving(tiny_model, *flags.split(), env=environment) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="hush1") as client,
    ):
        messages = [{"role": "user", "content": "Hi"}]
        replies = [
            client.chat.completions.create(model="tiny", messages=messages, max_tokens=2)
            for _ in range(2)
        ]
        keyless = httpx.get(f"{server.url}/v1/models")
        info = httpx.get(f"{server.url}/server_info", headers={"x-api-key": "hush2"})
        log, url = server.log, server.url
        launcher = Path(f"/proc/{server.process.pid}/maps").read_text()

    assert replies[1].usage.prompt_tokens_details.cached_tokens == 0
    assert keyless.status_code == 401
    options = info.json()["options"]
    assert 0.99 < options["kv_cache_size"] / (2 * 2**20) <= 1  # whole blocks
    assert options["max_model_len"] == 128
    assert (info.json()["block_size"], info.json()["cpu_tier"]) == (32, "scalar")
    assert url.endswith(f":{options['port']}")
    assert "hush" not in info.text + log
    for fact in ("100%", "CPU tier scalar", "threads 1", "KV cache up to 2.00 MiB"):
        assert log.count(fact) == 1
    assert [name for name in ("numpy", "pydantic", "tokenizers") if name in launcher] == []


def test_a_terminal_gets_a_progress_bar(tiny_model, tmp_path):
    screen, terminal = os.openpty()
    environment = os.environ | {"SALTERN_CACHE": str(tmp_path), "TERM": "xterm"}
    command = [*SALTERN, "serve", tiny_model, "--port", "0"]
    with subprocess.Popen(command, stderr=terminal, env=environment) as process:
        os.close(terminal)
        try:
            shown = b""
            while b"http://" not in shown:
                shown += os.read(screen, 4096)
        finally:
            process.kill()
            os.close(screen)

    assert "━".encode() in shown


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_the_affinity_mask_decides_the_threads(tiny_model):
    one_cpu = ("taskset", "--cpu-list", str(min(os.sched_getaffinity(0))))
    with serving(tiny_model, prefix=one_cpu) as server:
        assert "threads 1," in server.log


def test_a_port_in_use_is_reported_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = saltern("serve", tmp_path / "absent", "--port", port)

    assert_one_line_error(result, str(port), "in use", "--port")


@pytest.mark.parametrize("flag", ["--threads=0", "--api-key=", "--hang-timeout=nan"])
def test_a_bad_flag_is_named(tiny_model, flag):
    result = saltern("serve", tiny_model, "--port", 0, flag)

    assert_one_line_error(result, flag.partition("=")[0])


def test_a_damaged_folder_is_named(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    os.truncate(folder / "model.safetensors", 100_000)

    result = saltern("serve", folder, "--port", 0, "--frontends", 2)

    assert_one_line_error(result, "model.safetensors")


def test_doctor_shows_the_machine_and_the_plan_without_packing(tiny_model, tmp_path):
    environment = os.environ | {"SALTERN_CACHE": str(tmp_path)}
    result = saltern("doctor", tiny_model, "--kv-cache-size", "2MiB", env=environment)

    assert result.returncode == 0, result.stderr
    for fact in ("scalar", "Threads", "GPU", "is supported", "KV cache up to 2.00 MiB"):
        assert fact in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_doctor_refuses_an_unsupported_model_and_lists_the_rest(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    result = saltern("doctor", tmp_path)

    assert "CPU tier" in result.stdout
    assert_one_line_error(result, "mamba", "llama", "qwen3")
