"""/update_weights, on an `LLM` of this process that is mounted in an app."""

import json
import os
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from saltern import LLM
from tests.http.managing import (
    answer,
    cached_tokens,
    endless,
    fresh_answer,
    full_answer,
    ok,
    retrained,
)
from tests.http.serving import refusal, serve, wait_until
from tests.kv_readers import Mirror
from tests.weights import as_body, as_folder, tensors_of

UPDATE = "/update_weights"
NORM, EMBEDDING, HEAD = "model.norm.weight", "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """Where the engines of this module keep their updates."""
    folder = tmp_path_factory.mktemp("tmp")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(folder))
        yield folder
    assert not any(folder.iterdir())


@contextmanager
def mounted(folder, **options):
    with LLM(folder, max_num_seqs=2, threads=1, **options) as llm, serve(llm.served) as running:
        yield running


@pytest.fixture(scope="module")
def tiny_server(tiny_model, private):
    with mounted(tiny_model) as running:
        yield running


@pytest.fixture(scope="module")
def first(tiny_model):
    return tensors_of(tiny_model)


@pytest.fixture(scope="module")
def second(tiny_model):
    return retrained(tiny_model)[0]


def kept(private):
    return sorted(str(path.relative_to(private)) for path in private.glob("*/weights-*/*"))


def info(http):
    return http.get("/server_info").json()


def test_quantized_updates_equal_a_fresh_server(tiny_model, first, second, private, tmp_path):
    disk, elsewhere = tmp_path / "disk", kept(private)
    norm, layer = {NORM: second[NORM].float()}, {k: v for k, v in second.items() if ".0." in k}
    mixed = as_folder(first | norm | layer, tiny_model, tmp_path / "mixed")
    with mounted(tiny_model, quantization="int4", kv_disk=disk) as server:
        http = server.http
        original = answer(http)
        mirror = Mirror().read_json(*http.post("/kv_cache_events").json())
        (old_blocks,) = disk.iterdir()

        ok(http.post(UPDATE, content=as_body(norm)))
        mirror.read_json(*http.post("/kv_cache_events").json())
        assert (mirror.clearings, mirror.blocks) == (2, {})
        reply = ok(http.post(UPDATE, content=as_body(layer))).json()
        assert cached_tokens(http) == 0
        expected = fresh_answer(mixed, quantization="int4")
        assert answer(http) == expected and expected[1] != original[1]
        assert reply["system_fingerprint"] == info(http)["fingerprint"] == expected[0]

        ok(http.post("/sleep"))
        ok(http.post("/wakeup"))
        assert cached_tokens(http) == 32 and answer(http) == expected  # from the disk
        assert not old_blocks.exists()

        for _ in range(2):  # the second changes no weight
            ok(server.post(UPDATE, model_path=str(tiny_model)))
            assert cached_tokens(http) == 0 and answer(http) == original
        assert len(kept(private)) - len(elsewhere) == 3  # the tensors, their pack and its lock
    assert kept(private) == elsewhere


def test_calls_keep_the_weights_that_they_began_with(server, tiny_model, first, second):
    http = server.http
    ok(http.post(UPDATE, content=as_body(first)))
    old = full_answer(http)

    def finished() -> str:
        (line,) = (each for each in http.get("/metrics").text.split("\n") if '"length"' in each)
        return line

    with ThreadPoolExecutor() as pool, endless(http, session_id=1) as stream:
        update = pool.submit(http.post, UPDATE, content=as_body(second))
        wait_until(lambda: info(http)["fingerprint"] != old[1])
        later, so_far = pool.submit(answer, http), finished()
        wait_until(lambda: finished() != so_far)
        assert not update.done() and not later.done()
        ok(server.post("/abort_request", session_id=1))
        stream.assert_aborted(*old)
        ok(update.result())
    assert later.result() == retrained(tiny_model)[1]

    old = full_answer(http)
    with endless(http) as stream:
        ok(http.post(UPDATE, content=as_body(first), params={"drain_timeout": 0}))
        stream.assert_aborted(*old)


def test_concurrent_updates_all_take_effect(server, first, second):
    names = [name for name in first if "norm" in name]
    http = server.http
    ok(http.post(UPDATE, content=as_body(first | {name: second[name] for name in names})))
    expected = answer(http)
    ok(http.post(UPDATE, content=as_body(first)))
    with ThreadPoolExecutor(len(names)) as pool:
        list(pool.map(lambda n: ok(http.post(UPDATE, content=as_body({n: second[n]}))), names))
    assert answer(http) == expected


@pytest.mark.parametrize("stored_twice", [False, True])
def test_a_tied_tensor_may_come_under_either_name(
    tiny_model, first, second, private, tmp_path, stored_twice
):
    stored = {k: v for k, v in first.items() if k != HEAD}
    if stored_twice:
        stored[HEAD] = first[EMBEDDING].clone()
    folder = as_folder(stored, tiny_model, tmp_path)
    table, answers = second[EMBEDDING], []
    with mounted(_with_config(folder, tie_word_embeddings=True)) as server:
        before = answer(server.http)
        unequal = as_body({EMBEDDING: table, HEAD: second[HEAD]})
        assert "tied" in refusal(server.http.post(UPDATE, content=unequal))
        for tensors in ({HEAD: table}, {EMBEDDING: table}, {EMBEDDING: table, HEAD: table.clone()}):
            ok(server.http.post(UPDATE, content=as_body(tensors)))
            answers.append(answer(server.http))
    assert before != answers[0] == answers[1] == answers[2]


def test_a_trainer_may_write_over_the_served_folder(tiny_model, first, second, private, tmp_path):
    with mounted(as_folder(first, tiny_model, tmp_path)) as server:
        http, before = server.http, answer(server.http)
        ok(http.post("/sleep?level=2"))
        as_folder(second, tiny_model, tmp_path)
        ok(http.post("/wakeup"))
        assert answer(http) == before
        assert "have changed" in refusal(http.post(UPDATE, content=as_body({NORM: first[NORM]})))
        ok(server.post(UPDATE, model_path=str(tmp_path)))
        assert answer(http) == retrained(tiny_model)[1]


def _with_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


class _Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@contextmanager
def changing_nothing(server, private):
    before = answer(server.http), kept(private), info(server.http)["weight_updates"]
    yield
    assert cached_tokens(server.http) == 32
    assert (answer(server.http), kept(private), info(server.http)["weight_updates"]) == before


def test_a_bad_body_changes_nothing(server, second, private, tmp_path):
    norm, up = second[NORM], "model.layers.1.mlp.up_proj.weight"
    bodies = [
        (as_body({NORM: norm, "model.nrom.weight": norm.clone()}), "model.nrom.weight"),
        (as_body({NORM: norm[:-1]}), f"{NORM} has shape [63]"),
        (as_body({NORM: norm.long()}), f"{NORM} has dtype 'I64'"),
        (as_body({NORM: norm, up: second[up] * torch.inf}), f"{up} holds NaN or infinity"),
        (as_body({NORM: norm})[:-1], "the body is cut short"),
        (as_body({}), "no tensor"),
        (pickle.dumps(_Bomb(tmp_path / "ran")), "pickle"),
        (b"", "safetensors"),
        (b"[]", "safetensors"),
    ]
    with changing_nothing(server, private):
        for body, cause in bodies:
            message = refusal(server.http.post(UPDATE, content=body))
            assert cause in message and "/proc" not in message and str(private) not in message
        lmdeploy = server.post(UPDATE, serialized_named_tensors="gASVAAAA", finished=True)
        assert "pickle" in refusal(lmdeploy, 400, "serialized_named_tensors")
        misplaced = server.post(UPDATE, model_path=str(tmp_path), drain_timeout=1)
        assert "in the query" in refusal(misplaced, 400, "drain_timeout")
        with server.open(UPDATE, as_body({NORM: norm}), f"Content-Length: {2**40}") as huge:
            assert huge.recv(4096).startswith(b"HTTP/1.1 413")
        server.open(UPDATE, as_body({NORM: norm})[:-9], "Content-Length: 100000").close()
    assert not (tmp_path / "ran").exists()


def test_a_bad_folder_changes_nothing(server, tiny_model, second, private, tmp_path):
    def folder(name, tensors=second):
        return as_folder(tensors, tiny_model, tmp_path / name)

    renamed = folder("vocabulary") / "tokenizer.json"
    renamed.write_text(renamed.read_text().replace("<|im_end|>", "<|end|>"))
    cases = [
        (tmp_path / "absent", "not a folder"),
        ("x" * 5000, "The weights were not updated"),
        ("a\0b", "model_path must be"),
        (_with_config(folder("epsilon"), rms_norm_eps=0.1), "rms_norm_eps"),
        (_with_config(folder("shallow"), num_hidden_layers=1), "num_hidden_layers"),
        (folder("lacking", {k: v for k, v in second.items() if k != NORM}), NORM),
        (folder("nan", second | {NORM: second[NORM] * torch.nan}), NORM),
        (renamed.parent, "another vocabulary"),
    ]
    with changing_nothing(server, private):
        for path, cause in cases:
            assert cause in refusal(server.post(UPDATE, model_path=str(path)), 400, "model_path")
