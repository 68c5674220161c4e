"""`saltern chat` at a real terminal and in a pipe."""

import json
import logging
import os
import shlex
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openai
import pexpect
import pytest

from saltern.launch.commands.chat.screen import Screen
from saltern.launch.commands.chat.speaker import Piece
from tests.launch.commands import SALTERN, serving, wait_for

GREEDY = ("--temperature", 0, "--max-tokens", 12)
ENDLESS = ("--temperature", 2, "--seed", 1)  # such noise goes on for thousands of tokens
PROMPT = "\x1b[?2004h"  # the editor turns on bracketed paste each time it starts to read


@pytest.fixture(scope="module")
def url(smol):
    with serving(smol, "--api-key", "key", "--threads", 1, "--max-model-len", 2048) as server:
        yield server.url


def expected(url, *texts):
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(texts)]
    with openai.OpenAI(base_url=f"{url}/v1", api_key="key") as client:
        model = client.models.list().data[0].id
        reply = client.chat.completions.create(
            model=model, messages=messages, temperature=0, max_tokens=12
        )
    return reply.choices[0].message.content


def piped(data, *arguments):
    command = [*SALTERN, "chat", *map(str, arguments)]
    return subprocess.run(command, input=data, capture_output=True, timeout=120)


@contextmanager
def terminal(*arguments, stdout="/dev/tty"):
    command = "exec " + shlex.join([*SALTERN, "chat", *map(str, arguments)]) + f" > {stdout}"
    variables = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with closing(pexpect.spawn("sh", ["-c", command], env=variables, encoding="utf-8")) as chat:
        chat.timeout = 90
        chat.expect_exact(PROMPT)
        yield chat
        chat.sendeof()
        chat.expect(pexpect.EOF)
        assert chat.wait() == 0


def enter(chat, keys):
    """Returns what was shown until the next prompt."""
    chat.send(keys)
    chat.expect_exact(PROMPT)
    return chat.before


@contextmanager
def scripted(*deltas, finish_reason="stop"):
    """Another maker's server. It gives its URL, and the messages of each request so far."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append([message["content"] for message in body["messages"]])
            self.send_response(200)
            self.end_headers()
            for choice in [*({"delta": d} for d in deltas), {"finish_reason": finish_reason}]:
                event = {"choices": [choice], "error": None}
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pipe_is_one_message_and_gets_the_answer_alone(url, encoding):
    data = "Translate:\r\ncafé au lait\r\n".encode(encoding)
    result = piped(data, "--url", url, "--api-key", "key", *GREEDY)

    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.decode() == expected(url, "Translate:\ncafé au lait").rstrip("\n") + "\n"


def test_a_local_model_remembers_and_gives_its_speed(url, smol, tmp_path):
    with terminal(smol, "--threads", 1, *GREEDY, stdout=tmp_path / "answers") as chat:
        shown = enter(chat, "My name is Ada.\r")
        enter(chat, "What is my name?\r")
    first = expected(url, "My name is Ada.")
    second = expected(url, "My name is Ada.", first, "What is my name?")

    assert "Ada" in second
    assert (tmp_path / "answers").read_text() == f"{first}\n{second}\n"
    assert "12 tokens, " in shown and " tokens/s" in shown and "cut at the length limit" in shown


def test_ctrl_c_stops_the_answer_and_the_servers_work(url):
    def running():
        return httpx.get(f"{url}/load", headers={"x-api-key": "key"}).json()["running_requests"]

    with terminal("--url", url, "--api-key", "key", *ENDLESS) as chat:
        chat.send("Tell a very long story.\r")
        wait_for(running)
        assert "Stopped." in enter(chat, "\x03")
        wait_for(lambda: not running())
        log = httpx.get(f"{url}/metrics", headers={"x-api-key": "key"}).text
        assert [line[-3:] for line in log.splitlines() if '"abort"' in line] == ["1.0"]


def test_a_local_model_goes_on_after_ctrl_c(smol):
    with terminal(smol, "--threads", 1, *ENDLESS) as chat:
        for _ in range(2):
            chat.send("Tell a very long story.\r")
            chat.expect_exact("\x1b[?2004l")  # the editor has let go of the terminal
            chat.expect("[a-z]{4}")
            assert "Stopped." in enter(chat, "\x03")


def test_a_full_context_drops_the_oldest_turns(tiny_model):
    with terminal(tiny_model, "--threads", 1, "--temperature", 0, "--max-tokens", 400) as chat:
        assert "400 tokens" in enter(chat, "Two\r")
        refusal = enter(chat, "long " * 200 + "\r")
        shown = enter(chat, "Three\r")

    assert "maximum context length" in refusal and "left out" not in refusal
    assert "oldest turns are left out" in shown  # so the refusal had not cost the history
    assert "400 tokens" in shown


def test_lines_history_and_commands():
    with (
        scripted({"content": "ok"}) as (address, asked),
        terminal("any", "--url", address, "--system", "Be brief.") as chat,
    ):
        for keys in (
            "a\\\rb\r",
            "/retry\r",
            "dropped\x03",
            "/clear\r",
            "c\x1b\rd\r",
            '"""\re\r\rf\r"""\r',
            "/clear\r",
            "\x1b[200~g\rh\x1b[201~\r",
            "/etc/hosts\r",
        ):
            enter(chat, keys)
        assert "/retry" in enter(chat, "/help\r")
        chat.expect_exact(">>>")
        enter(chat, "\x1b[A\x1b[A\r")

    assert {messages[0] for messages in asked} == {"Be brief."}
    assert [messages[1:] for messages in asked] == [
        ["a\nb"],
        ["a\nb"],
        ["c\nd"],
        ["c\nd", "ok", "e\n\nf"],
        ["g\nh"],
        ["g\nh", "ok", "/etc/hosts"],
        ["g\nh", "ok", "/etc/hosts", "ok", "/etc/hosts"],
    ]


def test_a_model_cannot_drive_the_terminal_and_its_reasoning_stays_out_of_a_pipe():
    with scripted({"reasoning": "hm"}, {"content": "a\x1b[2J\x9b\r\n\tb\ud83e"}) as (address, _):
        result = piped(b"Hi", "any", "--url", address)

    assert (result.stdout.decode(), result.stderr) == ("a\ufffd[2J\ufffd\n\tb\ufffd\n", b"")


def test_an_answer_that_breaks_off_is_an_error():
    with scripted({"content": "half"}, finish_reason=None) as (address, _):
        result = piped(b"Hi", "any", "--url", address)

    assert (result.returncode, result.stdout) == (1, b"half\n")
    assert b"broke off" in result.stderr


def test_reasoning_alone_is_no_answer():
    with (
        scripted({"reasoning": "pondering"}, finish_reason="length") as (address, asked),
        terminal("any", "--url", address) as chat,
    ):
        shown = enter(chat, "a\r")
        enter(chat, "/retry\r")
        enter(chat, "b\r")

    assert "pondering" in shown and "length limit before it gave an answer" in shown
    assert asked == [["a"], ["a"], ["b"]]


def test_a_log_line_does_not_run_into_an_answer(monkeypatch):
    ours, theirs = os.openpty()
    with os.fdopen(ours, "rb") as shown, os.fdopen(theirs, "w") as tty:
        monkeypatch.setenv("NO_COLOR", "1")
        monkeypatch.setattr("sys.stdout", tty)
        monkeypatch.setattr("sys.stderr", tty)
        screen, handler = Screen(), logging.StreamHandler(tty)
        handler.addFilter(screen.make_room)
        screen.show(Piece("half"))
        handler.handle(logging.makeLogRecord({"msg": "Restarting."}))
        assert shown.readline() == b"half\r\n"


@pytest.mark.parametrize(("redirection", "cause"), [("<&-", "closed"), (">/dev/full", "No space")])
def test_a_broken_stream_is_one_line(redirection, cause):
    with scripted({"content": "ok"}) as (address, _):
        command = shlex.join([*SALTERN, "chat", "any", "--url", address]) + " " + redirection
        result = subprocess.run(["sh", "-c", command], input="Hi", capture_output=True, text=True)

    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert cause in result.stderr


def test_a_reader_that_leaves_is_no_error():
    reading, writing = os.pipe()
    os.close(reading)
    with scripted({"content": "ok"}) as (address, _), os.fdopen(writing, "wb") as stdout:
        command = [*SALTERN, "chat", "any", "--url", address]
        result = subprocess.run(command, input=b"Hi", stdout=stdout, stderr=subprocess.PIPE)

    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("data", "arguments", "cause"),
    [
        (b"Hi", [], b"--api-key"),
        (b"Hi", ["other", "--api-key", "key"], b"404"),
        (b" \n", [], b"empty"),
        (b"caf\xe9", [], b"not UTF-8"),
    ],
)
def test_a_refusal_is_one_line(url, data, arguments, cause):
    result = piped(data, *arguments, "--url", url)

    assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (1, b"", 1)
    assert cause in result.stderr
