"""TLS, logs and limits of a server as it would be deployed."""

import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.certificates import CURVE, make_certificate, needs_openssl, openssl
from tests.launch.commands import command_line, saltern, serving, starting


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    make_certificate(folder)
    openssl(folder, f"genpkey -algorithm EC {CURVE} -out other")
    openssl(folder, "pkey -in key -aes128 -passout pass:sesame -out locked")
    return folder


@needs_openssl
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-keyfile key", "needs --ssl-certfile"),
        ("--ssl-certfile cert --ssl-keyfile absent", "--ssl-keyfile absent cannot be read"),
        ("--ssl-certfile key --ssl-keyfile key", "--ssl-certfile key holds no PEM certificate"),
        ("--ssl-certfile cert", "no PEM private key. Give --ssl-keyfile"),
        ("--ssl-certfile cert --ssl-keyfile other", "other is not the key of the certificate"),
        ("--ssl-certfile cert --ssl-keyfile locked", "locked is encrypted"),
    ],
)
def test_bad_tls_files_are_refused_before_the_model_is_looked_at(pem, flags, message):
    result = saltern("serve", pem / "no-model", "--port", 0, *flags.split(), cwd=pem)

    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert message in line


@needs_openssl
def test_https_with_json_logs_that_keep_secrets(tiny_model, pem, tmp_path):
    flags = (
        "--ssl-certfile cert --ssl-keyfile key --allowed-origins https://app.example "
        "--api-key hush-key --admin-key hush-admin --log-format json --log-level debug "
        "--shutdown-timeout 600"
    )
    environment = os.environ | {"SALTERN_CACHE": str(tmp_path)}
    headers = {"x-api-key": "hush-key", "x-request-id": "r-1", "origin": "https://app.example"}
    body = {"prompt": "hush-prompt", "cache_salt": "hush-salt", "stop": "hush-stop"}
    trust = ssl.create_default_context(cafile=pem / "cert")
    with (
        serving(tiny_model, *flags.split(), cwd=pem, env=environment) as server,
        httpx.Client(base_url=server.url, verify=trust, headers=headers, timeout=90) as http,
    ):
        for pid in server.pids()[1:]:
            assert "hush" not in command_line(pid) + Path(f"/proc/{pid}/environ").read_text()
        os.kill(server.child("worker"), signal.SIGSEGV)
        reply = http.post("/v1/completions?key=hush-query", json=body)
        refused = http.post("/v1/completions", json=body | {"n": "hush-field"})
        files = [path for path in server.temporary.rglob("*") if path.is_file()]
        assert not any(b"hush-" in path.read_bytes() for path in files)
        server.process.terminate()
        assert server.process.wait(20) == 0  # an idle TLS connection is not waited for
        log = server.log

    assert (reply.status_code, refused.status_code) == (200, 400)
    assert reply.headers["access-control-allow-origin"] == "https://app.example"
    assert "hush" not in log
    entries = [json.loads(line) for line in log.splitlines()]
    assert all({"time", "level", "logger", "pid", "message"} <= each.keys() for each in entries)
    assert [each["status"] for each in entries if each.get("request_id") == "r-1"] == [200, 400]
    assert [each["cause"] for each in entries if "cause" in each] == ["crash"]
    assert sum("Packing weights: 100%" in each["message"] for each in entries) == 1


def test_a_start_up_error_is_json_too(tmp_path):
    result = saltern("serve", tmp_path, "--port", 0, "--log-format", "json")

    assert result.returncode == 1
    assert "config.json" in json.loads(result.stderr)["message"]


def test_more_clients_than_the_soft_file_limit_and_a_log_that_nobody_reads(tiny_model):
    low_limit = ("sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh")
    request = f"GET /{'x' * 200} HTTP/1.1\r\nHost: a\r\nx-request-id: {'y' * 128}\r\n\r\n".encode()
    with (
        starting(tiny_model, prefix=low_limit, stderr=subprocess.PIPE) as server,
        ExitStack() as stack,
    ):
        ports = (re.search(rb"http://.*:(\d+) ", line) for line in server.process.stderr)
        address = ("127.0.0.1", int(next(filter(None, ports))[1]))
        # Their log lines are several times what the pipe holds.
        clients = [stack.enter_context(socket.create_connection(address, 90)) for _ in range(500)]
        for client in clients:
            client.sendall(request)

        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 404"}
        server.process.terminate()
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(("log_format", "level"), [("text", "info"), ("json", "error")])
def test_exceptions_and_line_breaks_cannot_carry_text_into_the_log(log_format, level):
    program = """
import logging, sys
from saltern.launch.logs import log_to_stderr
log_to_stderr(*sys.argv[1:3])
logging.getLogger("saltern").info("one\\nforged")
try:
    {}[sys.argv[3]]
except KeyError as error:
    raise ExceptionGroup(sys.argv[3], [ValueError(sys.argv[3])]) from error
"""
    command = [sys.executable, "-c", program, log_format, level, "hush"]
    log = subprocess.run(command, capture_output=True, text=True, timeout=60).stderr

    assert "hush" not in log
    assert all(name in log for name in ("KeyError", "ValueError", "line 7"))
    assert ("one\\nforged" in log) == (level == "info")
