"""Request ids, and a log that holds no prompt, key or salt."""

import dataclasses
import json
import logging
import re

import pytest

from tests.http.serving import CHAT, COMPLETIONS, HELLO, refusal, serve, wait_until

SECRET = "hush-hush"


@pytest.fixture
def server(tiny_served):
    """One for each test, so that no line of an earlier test comes late."""
    with serve(tiny_served) as server:
        yield server


@pytest.fixture
def lines(caplog):
    """Waits for a number of lines: each is written just after its reply."""
    caplog.set_level(logging.INFO, "saltern")

    def written(count):
        def records():
            return [record for record in caplog.records if record.name == "saltern.requests"]

        wait_until(lambda: len(records()) >= count)
        assert len(records()) == count
        return records()

    return written


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_has_an_id_and_one_line(server, lines, stream):
    assert server.http.get("/health").headers["x-request-id"]  # but a probe has no line
    response = server.post(COMPLETIONS, prompt=[5, 6], max_tokens=3, ignore_eos=True, stream=stream)
    (line,) = lines(1)
    request_id = response.headers["x-request-id"]
    assert re.fullmatch(
        rf"POST {COMPLETIONS} 200 [\d.]+s request_id={request_id} .*", line.getMessage()
    )
    assert line.fields["reply_id"] in response.text
    expected = {"request_id": request_id, "status": 200, "prompt_tokens": 2, "completion_tokens": 3}
    assert line.fields.items() >= expected.items()
    assert "ending" not in line.fields


@pytest.mark.parametrize("given", ["trace-7", 'a" status=500 x="', "%s %(name)s {0}", "a\\n"])
def test_a_callers_id_stays_text(server, lines, given):
    response = server.http.get("/nothing%0A%1b", headers={"X-Request-Id": given})
    assert response.headers["x-request-id"] == given
    (line,) = lines(1)
    assert line.fields["request_id"] == given
    spelled = given if given == "trace-7" else json.dumps(given)
    assert line.getMessage().startswith("GET /nothing%0A%1B 404 ")
    assert line.getMessage().endswith(f"s request_id={spelled} client=127.0.0.1")


@pytest.mark.parametrize("given", [b"", b"a" * 129, b"a\tb", b"\xc2\x9b31m"])
def test_an_unusable_id_is_replaced(server, given):
    response = server.http.get("/health", headers={"X-Request-Id": given})
    assert re.fullmatch("[0-9a-f]{32}", response.headers["x-request-id"])


def test_a_client_that_leaves_is_logged_as_such(server, lines):
    ask = {"prompt": [[9]] * 2048, "n": 8, "max_tokens": 250, "ignore_eos": True}
    with server.open(COMPLETIONS, json.dumps(ask).encode()):
        wait_until(lambda: not server.is_idle())
    assert lines(1)[0].fields["status"] == 499
    with server.open(COMPLETIONS, json.dumps(ask | {"stream": True}).encode()) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert lines(2)[1].fields.items() >= {"status": 200, "ending": "client_left"}.items()
    wait_until(server.is_idle)


def test_no_prompt_key_or_salt_is_logged_or_repeated(tiny_served, lines, caplog):
    asks = [
        (COMPLETIONS, {"prompt": SECRET, "cache_salt": SECRET, "max_tokens": 1}),
        (COMPLETIONS, {"prompt": [SECRET, 5]}),
        (COMPLETIONS, {"prompt": SECRET * 500}),
        (COMPLETIONS, {"prompt": "Hi", "cache_salt": [SECRET]}),
        (COMPLETIONS, {"prompt": "Hi", "cache_salt": SECRET * 500}),
        (CHAT, {"messages": {"content": SECRET}}),
        (CHAT, {"messages": [SECRET]}),
        (CHAT, {"messages": [{"role": "user", "content": [[SECRET]]}]}),
        ("/tokenize", {"prompt": [SECRET]}),
    ]
    with serve(tiny_served, api_key=SECRET) as server:
        responses = [server.http.get(f"/v1/models?key={SECRET}", headers={"x-api-key": SECRET * 2})]
        server.http.headers["Authorization"] = f"Bearer {SECRET}"
        responses += [server.post(path, **body) for path, body in asks]
        written = lines(len(responses))
    assert [response.status_code for response in responses] == [401, 200] + [400] * 8
    assert not any(SECRET in response.text for response in responses)
    assert not any(SECRET in repr(vars(record)) for record in written)


def test_a_fault_of_ours_is_logged_without_its_message(tiny_served, lines, caplog):
    class Faulty:
        def encode(self, conversation, **settings):
            raise KeyError(conversation.messages[0]["content"])

    with serve(dataclasses.replace(tiny_served, chat_template=Faulty())) as server:
        response = server.post(CHAT, messages=[HELLO[0] | {"content": SECRET}])
        fault, line = lines(2)
    assert response.headers["x-request-id"] in refusal(response, 500)
    assert "KeyError" in fault.getMessage()
    assert "in encode" in fault.getMessage()
    assert line.fields["status"] == 500
    assert SECRET not in caplog.text
    caplog.clear()  # the one test that may log an error
