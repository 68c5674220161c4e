"""Which inputs share a step, and what happens to requests when their engine or caller goes."""

import asyncio
import json
import os
import shutil
import signal
import threading
from array import array
from contextlib import aclosing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from saltern import LLM, EncodeLimits, EngineError, InvalidOption, InvalidRequest, Tenant
from saltern.backends.cpu.backend import CpuEncoderBackend
from saltern.contracts.encoding import EncodeRequest
from saltern.engine.encoder.queue import InputQueue, Task
from saltern.launch.cli import main
from tests.encoders.samples import MINILM, QUERY, TEXTS, words
from tests.http.serving import HELLO, refusal, serve, wait_until

EMBEDDINGS = "/v1/embeddings"
LIMITS = EncodeLimits(max_batch_size=8, max_num_tokens=100, max_seq_len=50)


def steps_of(*requests):
    """For each step, the lengths of the inputs that it takes from each request."""
    queue, steps = InputQueue(LIMITS), []
    for request in requests:
        queue.add(Task(request, typed=False))
    while not queue.empty:
        step = queue.next_step()
        steps.append({t.request.id: [len(i.tokens) for i in taken] for t, taken in step.items()})
        for task in step:
            if task.all_taken:
                queue.remove(task)
    return steps


def request(name, lengths, **fields):
    return EncodeRequest(id=name, tokens=bytes(4 * sum(lengths)), lengths=tuple(lengths), **fields)


def test_steps_keep_to_the_limits_and_take_each_input_once():
    random = np.random.default_rng(0)
    tenants = [None, Tenant("a"), Tenant("b", max_requests=1)]
    requests = [
        request(
            str(number),
            random.integers(1, random.choice([4, 51]), random.integers(1, 30)).tolist(),
            tenant=tenants[number % 3],
            priority=number % 2,
        )
        for number in range(40)
    ]
    steps = steps_of(*requests)
    for each in requests:
        assert tuple(n for step in steps for n in step.get(each.id, ())) == each.lengths
    sizes = [[n for lengths in step.values() for n in lengths] for step in steps]
    assert (max(map(len, sizes)), max(map(sum, sizes))) == (8, 100)
    assert max(sum(int(name) % 3 == 2 for name in step) for step in steps) == 1


def test_a_small_request_joins_the_first_step_of_a_large_one():
    first, *_ = steps_of(request("large", [20] * 2048), request("small", [5]))
    assert first == {"large": [20] * 4, "small": [5]}


def test_tenants_get_equal_tokens_whatever_they_send():
    crowd = [request(f"a{number}", [50] * 20, tenant=Tenant("a")) for number in range(30)]
    steps = steps_of(*crowd, request("b", [10] * 100, tenant=Tenant("b")))
    assert [sum(step["b"]) for step in steps[:20]] == [50] * 20


def test_priority_goes_first_and_a_suspect_goes_alone():
    steps = steps_of(request("late", [50, 50]), request("urgent", [50, 50], priority=-1))
    assert steps == [{"urgent": [50, 50]}, {"late": [50, 50]}]
    steps = steps_of(request("a", [1]), request("b", [1], suspect=True), request("c", [1]))
    assert steps == [{"a": [1]}, {"b": [1]}, {"c": [1]}]


class Gate:
    """Holds up the steps of a real runner, and records them."""

    def __init__(self):
        self.steps, self.passes = [], threading.Semaphore(0)

    def open(self):
        self.passes.release(10**6)


@contextmanager
def gated(folder, monkeypatch, **options):
    gate, load = Gate(), CpuEncoderBackend.load

    def load_gated(*arguments):
        runner = load(*arguments)
        encode = runner.encode

        def encode_gated(inputs):
            gate.steps.append([len(each.tokens) for each in inputs])
            gate.passes.acquire()
            return encode(inputs)

        runner.encode = encode_gated
        return runner

    monkeypatch.setattr(CpuEncoderBackend, "load", load_gated)
    with LLM(folder, threads=1, **options) as llm, serve(llm.served) as server:
        try:
            yield gate, server
        finally:
            gate.open()


def send(server, given):
    return server.open(EMBEDDINGS, json.dumps({"input": given}).encode())


def open_requests(server):
    load = server.http.get("/load").json()
    return load["running_requests"] + load["queued_requests"]


def test_requests_share_a_step_and_a_full_queue_refuses(tiny_encoder, monkeypatch):
    with gated(tiny_encoder, monkeypatch, max_num_seqs=3, max_queued_requests=1) as (gate, server):
        callers = []
        for count in range(1, 5):
            callers.append(send(server, words(count)))
            wait_until(lambda: gate.steps and open_requests(server) == len(callers))
        assert server.http.get("/load").json()["running_requests"] == 1
        full = server.post(EMBEDDINGS, input="a")
        assert "--max-queued-requests" in refusal(full, 429) and "retry-after" in full.headers
        assert server.http.get("/health").status_code == 200
        gate.open()
        for caller in callers:
            with caller:
                assert caller.recv(12) == b"HTTP/1.1 200"
        assert gate.steps == [[3], [4, 5, 6]]


@pytest.mark.parametrize("how", ["leaving", "abort", "sleep"])
def test_unwanted_work_stops(tiny_encoder, monkeypatch, how):
    with gated(tiny_encoder, monkeypatch, max_num_seqs=1) as (gate, server):
        with send(server, ["a"] * 2048) as caller:
            wait_until(lambda: gate.steps)
            if how == "leaving":
                caller.close()
            else:
                path = {"abort": "/abort_request", "sleep": "/sleep"}[how]
                order = server.open(path, b'{"abort_all": true}')
            wait_until(lambda: gate.passes.release() or server.is_idle())
            assert len(gate.steps) < 2048
            if how != "leaving":
                with order:
                    assert (order.recv(12), caller.recv(12)) == (b"HTTP/1.1 200", b"HTTP/1.1 503")
        gate.open()
        if how == "sleep":
            assert "asleep" in refusal(server.post(EMBEDDINGS, input="a"), 503)
            assert server.post("/wakeup").status_code == 200
        assert len(server.reply(EMBEDDINGS, input="a")["data"]) == 1


def test_new_weights_give_new_vectors(tiny_encoder):
    from safetensors.numpy import load_file, save

    tensors = load_file(tiny_encoder / "model.safetensors")
    name = next(name for name in tensors if name.endswith("embeddings.LayerNorm.bias"))
    with LLM(tiny_encoder, threads=1) as llm, serve(llm.served) as server:

        def after_update(values):
            headers = {"Content-Type": "application/octet-stream"}
            reply = server.http.post(
                "/update_weights", content=save({name: values}), headers=headers
            )
            assert reply.status_code == 200, reply.text
            return server.post(EMBEDDINGS, input="a")

        before = server.reply(EMBEDDINGS, input="a")
        after = after_update(tensors[name] + 1).json()
        assert after["data"] != before["data"]
        assert after["system_fingerprint"] != before["system_fingerprint"]
        assert after_update(tensors[name]).json()["data"] == before["data"]


def test_an_update_keeps_the_pooling_of_a_folder_that_has_gone(tiny_encoder, tmp_path):
    first = shutil.copytree(tiny_encoder, tmp_path / "first")
    (first / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    second = shutil.copytree(first, tmp_path / "second")
    whole = (second / "model.safetensors").read_bytes()
    with LLM(first, threads=1) as llm, serve(llm.served) as server:
        before = llm.encode("a cat").tobytes()
        shutil.rmtree(first)
        for body in ({"content": whole}, {"json": {"model_path": str(second)}}):
            reply = server.http.post("/update_weights", **body)
            assert reply.status_code == 200, reply.text
            assert llm.encode("a cat").tobytes() == before


def test_neighbours_and_limits_change_no_bit(minilm):
    alone = np.concatenate([minilm.encode(text) for text in TEXTS])
    assert minilm.encode(TEXTS).tobytes() == alone.tobytes()
    with LLM(MINILM, max_num_seqs=2, max_num_batched_tokens=600, max_model_len=512) as llm:
        assert llm.encode_limits == EncodeLimits(
            max_batch_size=2, max_num_tokens=600, max_seq_len=512
        )
        assert llm.encode([words(510), *TEXTS])[1:].tobytes() == alone.tobytes()
        with pytest.raises(InvalidRequest, match=r"texts\[1\] is too long: 513 tokens.* 512"):
            llm.encode(["a", words(511)])


def test_a_killed_engine_goes_unnoticed(minilm):
    texts = [words(3 + number % 40) for number in range(96)]
    with LLM(MINILM, engine_in_worker_process=True, max_num_seqs=4) as llm:
        encoder, monitor = llm.served.encoder, llm.served.monitor
        tokens = [llm.served.tokenizer.encode(text) for text in texts]
        work = replace(
            request("r", [len(each) for each in tokens]),
            tokens=array("i", [token for each in tokens for token in each]).tobytes(),
        )

        async def read():
            values = b""
            async with aclosing(encoder.client.encode(work)) as parts:
                async for part in parts:
                    if not values:
                        os.kill(monitor.processes().engine_pid, signal.SIGKILL)
                    values += part.values
            return values

        assert asyncio.run(read()) == minilm.encode(texts).tobytes()
        assert (monitor.processes().engine_restarts, monitor.statistics().resumed_requests) == (
            1,
            1,
        )
        assert llm.score(QUERY, TEXTS[:2]).tobytes() == minilm.score(QUERY, TEXTS[:2]).tobytes()
        assert llm.health_generate().ok
    with pytest.raises(EngineError, match="shut down"):
        llm.encode("a")


@pytest.mark.parametrize(
    "fields",
    [
        {"tokens": array("i", [1, -1]).tobytes()},
        {"tokens": array("i", [1, 30522]).tobytes()},
        {"lengths": (3,)},
        {"lengths": (2, 0)},
        {"types": b"\0\2"},
        {"dimensions": 0},
        {"resume": 1},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_the_engine_refuses_what_would_fail_a_step(minilm, fields):
    with pytest.raises(InvalidRequest):
        asyncio.run(minilm.served.encoder.run(replace(request("r", [2]), **fields)))
    assert minilm.health_generate().ok


def test_labels_and_their_activation(tmp_path):
    from tests.tiny import make_tiny_encoder

    with LLM(make_tiny_encoder(tmp_path / "one", labels=1), threads=1) as llm:
        logits = llm.score(QUERY, TEXTS[:3], use_activation=False)
        assert llm.score(QUERY, TEXTS[:3]) == pytest.approx(1 / (1 + np.exp(-logits)))
    with LLM(make_tiny_encoder(tmp_path / "three", labels=3), threads=1) as llm:
        assert llm.score(QUERY, TEXTS[:2]).shape == llm.encode(TEXTS[:2]).shape == (2, 3)
        with serve(llm.served) as server:
            reply = server.post("/rerank", query="a", documents=["b"])
            assert "has 3 labels" in refusal(reply, param="model")


def test_a_call_for_a_generator_says_so(minilm):
    for call in (
        lambda: minilm.generate("a"),
        lambda: minilm.chat(HELLO),
        lambda: asyncio.run(anext(minilm.generate_async("a"))),
        lambda: minilm.resource_governor,
        minilm.get_kv_cache_capacity,
        minilm.get_kv_cache_load,
        minilm.get_kv_cache_events,
    ):
        with pytest.raises(InvalidRequest, match="needs a text generation model"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_size": "1GiB"}, "--kv-cache-size. needs a text generation model"),
        ({"block_size": 32}, "--block-size"),
        ({"chat_template": "{{ messages }}"}, "--chat-template"),
        ({"max_model_len": 513}, "only 512 positions"),
        ({"max_model_len": 200, "max_num_batched_tokens": 100}, "computes each input whole"),
    ],
)
def test_an_option_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(InvalidOption, match=message):
        LLM(MINILM, **options)


def test_doctor_shows_an_encoders_plan(capsys):
    assert main(["doctor", MINILM]) == 0
    report = capsys.readouterr().out
    assert "an embedding model: 384 dimensions, mean pooling, normalized" in report
    assert "256 tokens an input" in report and "KV cache" not in report
