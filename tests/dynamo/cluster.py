"""Dynamo's own frontend and `saltern dynamo` workers, as real processes on loopback."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from itertools import count
from pathlib import Path

import httpx
import numpy as np
import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.shared.process import Server, free_port
from saltern import RequestOutput
from tests.fleet.nodes import NAME
from tests.launch.commands import SALTERN, command_line, wait_for

PACKAGES = Path(sys.prefix, "dynamo")  # see .ci/install-dynamo
MANUAL = (Path(__file__).parents[2] / "docs/reference/dynamo.md").read_text()
MANUALS_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = "Two workers on one machine"


def commands(*start: str, heading=RECIPE) -> list[list[str]]:
    """What follows these words, in each command of a recipe that starts with them."""
    section = MANUAL.partition(f"## {heading}\n")[2].partition("\n## ")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
    lines = re.findall(r"(?:'[^']*'|.)+", script)  # a quoted word may span lines
    found = (shlex.split(line.removesuffix("&")) for line in lines)
    return [words[len(start) :] for words in found if tuple(words[: len(start)]) == start]


class Process:
    """It starts at once, so that several can load side by side."""

    def __init__(self, command, env, log_file: Path):
        self._http = httpx.Client(timeout=90, trust_env=False)
        self._log_file = log_file
        with log_file.open("wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), env=env, stdout=log, stderr=log
            )

    @property
    def log(self) -> str:
        return self._log_file.read_text()

    @cached_property
    def http(self) -> httpx.Client:
        address = self.wait_for(lambda: re.search(self.LISTENS_AT, self.log))[1]
        self._http.base_url = f"http://{address}"
        return self._http

    def wait_for(self, condition):
        def met():
            assert self.process.poll() is None, f"it has ended:\n{self.log}"
            with suppress(httpx.ConnectError):
                return condition()

        return wait_for(met)

    def metric(self, name: str, **labels) -> float:
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            each.value
            for each in samples
            if each.name == name and labels.items() <= each.labels.items()
        )

    def pids(self) -> list[int]:
        return Server("", self.process.pid).pids() if self.process.poll() is None else []

    def kill(self) -> None:
        """Like a power cut."""
        for pid in self.pids():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    def close(self) -> None:
        self.kill()
        self._http.close()
        print(self.process.args, self.log, sep="\n")  # pytest shows it if the test has failed


class Worker(Process):
    LISTENS_AT = r"system status server.* (127.0.0.1:[1-9]\d+)"

    @property
    def id(self) -> int:
        return int(self.wait_for(lambda: re.search(r"\(worker (\d+),", self.log))[1])

    def signal_engine(self, number: int) -> None:
        os.kill(next(pid for pid in self.pids() if "processes.worker" in command_line(pid)), number)

    def is_idle(self) -> bool:
        names = ("saltern_num_requests_running", "saltern_kv_cache_usage_perc")
        return not any(map(self.metric, names))


class Frontend(Process):
    LISTENS_AT = r'address="(127.0.0.1:\d+)"'

    @property
    def client(self) -> openai.OpenAI:
        url = str(self.http.base_url.join("/v1"))
        return openai.OpenAI(base_url=url, api_key="-", max_retries=0, http_client=self.http)

    def post(self, prompt, *, to: Worker | None = None, stream=False, **fields) -> httpx.Response:
        """A chat for a string, and a completion for token ids."""
        body = {"model": NAME, "max_tokens": 8, "temperature": 0, "stream": stream} | fields
        body["nvext"] = {"extra_fields": ["worker_id"]} | body.get("nvext", {})
        if to is not None:
            body["nvext"]["backend_instance_id"] = to.id
        if isinstance(prompt, str):
            path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": prompt}]
        else:
            path, body["prompt"] = "/v1/completions", prompt
        return self.http.send(self.http.build_request("POST", path, json=body), stream=stream)

    def stream(self, prompt, **fields) -> Iterator[dict]:
        with closing(self.post(prompt, stream=True, **fields)) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))

    def ask(self, prompt, **fields) -> dict:
        response = self.post(prompt, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def overlap(self, prompt, worker: Worker, **fields) -> float:
        """The share of the prompt that the router believes the worker to hold. Then it does."""
        fields["nvext"] = {"extra_fields": ["timing"]}
        return self.ask(prompt, to=worker, max_tokens=1, **fields)["nvext"]["timing"]["kv_hit_rate"]

    def teach(self, prompt, worker: Worker, **fields) -> None:
        """Return when the worker holds the prompt, and the router knows it."""
        self.wait_for(lambda: self.overlap(prompt, worker, **fields) > 0.9)

    def wait_until_it_uses(self, *workers: Worker) -> None:
        for worker in workers:
            self.wait_for(lambda to=worker: self.post([1], to=to).is_success)


def served_by(reply: dict, role="decode") -> int:
    return reply["nvext"]["worker_id"][f"{role}_worker_id"]


def prompt(start: int, length=200) -> list[int]:
    return list(range(start, start + length))


def cached(reply: dict) -> int:
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def texts(reply: dict) -> list[str]:
    return [choice["text"] for choice in reply["choices"]]


def bits(reply: dict) -> list[list[tuple[int, np.float32]]]:
    """The tokens and logprobs of each choice of a chat."""
    entries = (choice["logprobs"]["content"] for choice in reply["choices"])
    return [[(one["token_id"], np.float32(one["logprob"])) for one in each] for each in entries]


def bits_of(output: RequestOutput) -> list[list[tuple[int, float]]]:
    pairs = (zip(choice.token_ids, choice.logprobs, strict=True) for choice in output.outputs)
    return [[(token, entry[token].logprob) for token, entry in each] for each in pairs]


class Cluster(ExitStack):
    """It follows the manual's recipe. The flags that it adds come later, and so win."""

    def __init__(self, model: Path, folder: Path, discovery=None, events=None, **variables):
        super().__init__()
        self._model, self._folder, self._numbers = model, folder, count()
        self._flags = ("--discovery-backend", discovery) if discovery else ()
        self._flags += ("--event-plane", events) if events else ()
        self.events_url = f"tcp://127.0.0.1:{free_port()}"
        ours = {
            "$PWD": str(folder),
            "tcp://127.0.0.1:5555": f"tcp://127.0.0.1:{free_port()}",
            "tcp://127.0.0.1:5556": self.events_url,
        }

        def adapt(word: str) -> str:
            return re.sub("|".join(map(re.escape, ours)), lambda found: ours[found[0]], word)

        self._env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("DYN_", "ETCD_", "NATS_"))},
            **dict(adapt(word).split("=", 1) for words in commands("export") for word in words),
            **dict.fromkeys(("HOME", "TMPDIR"), str(folder)),  # the frontend caches model cards
            "DYN_RUNTIME_INHIBITED_DURATION_SECS": "15",  # outlasts a dead worker's lease
            "DYN_SDK_DISABLE_ANSI_LOGGING": "1",
            "DYN_SYSTEM_HOST": "127.0.0.1",
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": str(PACKAGES),
            **variables,
        }
        if events == "nats":
            del self._env["DYN_ZMQ_BROKER_URL"]
        else:  # without the broker, Dynamo's publishers would listen on every interface
            assert self.events_url in self._env["DYN_ZMQ_BROKER_URL"]
            ((broker,),) = commands("python", "-c")
            self.start(Process, (sys.executable, "-c", adapt(broker)))

    def frontend(self) -> Frontend:
        (flags,) = commands("python", "-m", "dynamo.frontend")
        command = (sys.executable, "-m", "dynamo.frontend", *flags, *self._flags)
        return self.start(Frontend, (*command, "--http-port", free_port()))

    def worker(self, *flags, model: Path | None = None, **variables) -> Worker:
        command = (*SALTERN, "dynamo", model or self._model, *self._flags)
        command += ("--served-model-name", NAME, "--threads", 1, *flags)
        return self.start(Worker, command, DYN_SYSTEM_PORT="0", **variables)

    def start(self, kind, command, **variables):
        process = kind(command, self._env | variables, self._folder / f"{next(self._numbers)}.log")
        self.callback(process.close)
        return process
