"""What the tests of the management routes share. `http` is an httpx client of a server."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from saltern import LLM
from tests.http.serving import COMPLETIONS, serve, streamed
from tests.weights import as_folder, tensors_of, trained

PROMPT = list(range(100, 140))
PROBE = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "logprobs": 2, "ignore_eos": True}
PROMPTS = 250
LONG = 400


def answer(http, **fields) -> tuple[str, dict]:
    """The fingerprint, and a choice whose logprobs show every bit."""
    response = http.post(COMPLETIONS, json=PROBE | fields)
    assert response.status_code == 200, response.text
    return response.json()["system_fingerprint"], response.json()["choices"][0]


def cached_tokens(http) -> int:
    usage = http.post(COMPLETIONS, json=PROBE).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def fresh_answer(folder, **options) -> tuple[str, dict]:
    with LLM(folder, threads=1, **options) as llm, serve(llm.served) as server:
        return answer(server.http)


@cache
def retrained(model: Path) -> tuple[dict, tuple[str, dict]]:
    """Other tensors for a model, and what a fresh server answers with them."""
    tensors = trained(tensors_of(model), seed=1)
    with tempfile.TemporaryDirectory() as folder:
        return tensors, fresh_answer(as_folder(tensors, model, Path(folder)))


def ok(response):
    assert response.status_code == 200, response.text
    return response


class Endless:
    """A stream of so many prompts that most have not reached the engine when a test ends it."""

    def __init__(self, response):
        assert response.status_code == 200, response.read()
        self._lines = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
        self.chunks = [json.loads(next(self._lines))]

    def finish(self) -> list[tuple[str, str]]:
        *rest, done = self._lines
        assert done == "[DONE]"
        self.chunks += map(json.loads, rest)
        return streamed(self.chunks)

    def assert_aborted(self, full_text: str, fingerprint: str) -> None:
        endings = self.finish()
        assert len(endings) == PROMPTS and endings[-1] == ("", "abort")
        for text, reason in endings:
            if reason == "abort":
                assert full_text.startswith(text.rstrip("\ufffd"))
            else:
                assert (text, reason) == (full_text, "length")
        assert {chunk["system_fingerprint"] for chunk in self.chunks} == {fingerprint}


@contextmanager
def endless(http, headers=None, **fields) -> Iterator[Endless]:
    body = PROBE | {"prompt": [PROMPT] * PROMPTS, "max_tokens": LONG, "logprobs": None}
    with http.stream(
        "POST", COMPLETIONS, json=body | fields | {"stream": True}, headers=headers
    ) as response:
        stream = Endless(response)  # kept here, since dropping its reader would hang up
        yield stream


def full_answer(http) -> tuple[str, str]:
    """The text that each prompt of `endless` leads to, and its fingerprint."""
    fingerprint, choice = answer(http, max_tokens=LONG, logprobs=None)
    return choice["text"], fingerprint
