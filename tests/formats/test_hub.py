"""A model is found in a folder or on the hub, and only what is missing is downloaded."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from huggingface_hub import constants

from saltern import LLM
from saltern.contracts.errors import ModelError
from saltern.formats.hub import find_model
from tests.formats.mock_hub import MODEL, MockHub
from tests.formats.samples.make import SAMPLES_FOLDER

SMALL = {
    "config.json": b'{"model_type": "llama"}',
    "generation_config.json": b'{"top_k": 5}',
    "tokenizer.json": b'{"version": "1.0"}',
    "chat_template.jinja": b"{{ messages }}",
}
SINGLE = {"model.safetensors": b"w" * 5000}
SHARDED = {
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    ).encode(),
    "one.safetensors": b"1" * 3000,
    "two.safetensors": b"2" * 4000,
}
UNNEEDED = dict.fromkeys(
    ["consolidated.safetensors", "onnx/model.onnx", "original/config.json", "pytorch_model.bin"],
    b"unneeded",
)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        # huggingface_hub reads its variables once, on import.
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        yield hub
        hub.shutdown()
        thread.join()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("weights", [SINGLE, SHARDED])
def test_only_needed_files_are_downloaded_and_every_byte_is_reported(hub, weights):
    hub.publish(UNNEEDED | SMALL | SINGLE | weights)
    bars = []

    @contextmanager
    def progress(label, total_bytes):
        steps = []
        yield steps.append
        bars.append((total_bytes, sum(steps)))

    assert contents(find_model(MODEL, progress=progress)) == SMALL | weights
    assert sorted(hub.downloads) == sorted(SMALL | weights)
    assert all(total == done for total, done in bars)
    assert sum(total for total, _ in bars) == sum(map(len, (SMALL | weights).values()))


def test_only_an_encoder_fetches_the_files_of_sentence_transformers(hub):
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in [
            ("Transformer", ""),
            ("Pooling", "1"),
            ("Dense", "2"),
            ("Normalize", "3"),
        ]
    ]
    small = dict.fromkeys(["sentence_bert_config.json", "1/config.json", "2/config.json"], b"{}")
    small["modules.json"] = json.dumps(modules).encode()
    weights = SINGLE | {"2/model.safetensors": b"d"}
    hub.publish(UNNEEDED | SMALL | small | weights, branch="generator")
    assert contents(find_model(MODEL, revision="generator")) == SMALL | SINGLE

    small |= SMALL | {"config.json": b'{"model_type": "bert"}'}
    hub.publish(UNNEEDED | small | weights)
    for wanted, files in [(False, small), (True, small | weights)]:
        folder = find_model(MODEL, weights=wanted)
        assert {str(path.relative_to(folder)) for path in folder.rglob("*.*")} == files.keys()
    requests = hub.requests
    assert (find_model(MODEL), hub.requests) == (folder, requests)

    hub.publish(small | SINGLE | {"2/pytorch_model.bin": b"d"}, branch="pickled")
    with pytest.raises(ModelError, match=r"tiny/2 has neither.*pickle"):
        find_model(MODEL, revision="pickled")


def test_weights_wait_until_they_are_asked_for(hub):
    hub.publish(SMALL | SINGLE)
    assert contents(find_model(MODEL, weights=False)) == SMALL
    assert contents(find_model(MODEL)) == SMALL | SINGLE
    assert sorted(hub.downloads) == sorted(SMALL | SINGLE)


def test_a_start_shows_the_small_files_arriving_and_checks_them_first(hub, capsys):
    hub.publish(SMALL | SINGLE | {"config.json": b'{"model_type": "mamba"}'})
    with pytest.raises(ModelError, match="not supported"):
        LLM(MODEL)
    assert "Downloading tokenizer: 100%" in capsys.readouterr().err
    assert sorted(hub.downloads) == sorted(SMALL)


def test_a_cached_model_needs_neither_the_network_nor_the_hub_client(hub):
    hub.publish(SMALL | SHARDED)
    folder = find_model(MODEL)
    requests = hub.requests
    script = (
        "import sys; from saltern.formats.hub import find_model;"
        f"print(find_model({MODEL!r}), 'huggingface_hub.hf_api' in sys.modules)"
    )
    variables = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": constants.HF_HUB_CACHE}
    output = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert output.strip() == f"{folder} False"
    assert hub.requests == requests


@pytest.mark.parametrize("name", ["chat_template.jinja", "two.safetensors"])
def test_an_interrupted_download_is_noticed_and_continued(hub, name):
    hub.publish(SMALL | SHARDED)
    hub.refusals[name] = (500, "")
    with pytest.raises(ModelError, match="try again"):
        find_model(MODEL)
    hub.down = True
    with pytest.raises(ModelError, match="could not be downloaded"):
        find_model(MODEL)
    hub.down, hub.refusals = False, {}
    assert contents(find_model(MODEL)) == SMALL | SHARDED
    assert sorted(hub.downloads) == sorted(SMALL | SHARDED)


def test_a_copy_that_another_tool_left_incomplete_is_completed(hub, caplog):
    hub.publish(SMALL | SINGLE)
    folder = find_model(MODEL)
    shutil.rmtree(folder.parent.parent / ".no_exist")
    (folder / "generation_config.json").unlink()
    hub.down = True
    assert find_model(MODEL) == folder
    assert "generation_config.json" in caplog.text
    hub.down = False
    assert contents(find_model(MODEL)) == SMALL | SINGLE


def test_a_revision_is_a_branch_or_a_commit(hub):
    first = hub.publish(SMALL | SINGLE)
    hub.publish(SMALL | SHARDED, branch="refs/pr/1")
    for hub.down in (False, True):
        assert contents(find_model(MODEL, revision="refs/pr/1")) == SMALL | SHARDED
        assert contents(find_model(MODEL, revision=first)) == SMALL | SINGLE


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("acme/tyni", None, "acme/tyni is neither a folder here nor a model on the hub"),
        (MODEL, "v9", "has no revision 'v9'"),
    ],
)
def test_an_unknown_name_is_explained(hub, model, revision, message):
    hub.publish(SMALL | SINGLE)
    with pytest.raises(ModelError, match=message):
        find_model(model, revision=revision)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [((401, "GatedRepo"), "is gated.*HF_TOKEN"), ((403, "Denied"), r"HTTP 403.*HF_TOKEN")],
)
def test_a_refusal_says_how_to_get_access(hub, refusal, message):
    hub.publish(SMALL | SINGLE)
    hub.refusals["config.json"] = refusal
    with pytest.raises(ModelError, match=message):
        find_model(MODEL)


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        find_model(MODEL)
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SMALL | {"pytorch_model.bin": b"x"}, r"pytorch_model\.bin.*never loaded"),
        ({"model.gguf": b"x"}, r"has no config\.json"),
        (SMALL | dict(list(SHARDED.items())[:2]), r"has no two\.safetensors"),
    ],
)
def test_an_unusable_repository_is_refused_before_any_weight_is_fetched(hub, files, message):
    hub.publish(files)
    with pytest.raises(ModelError, match=message):
        find_model(MODEL)
    assert all(name.endswith((".json", ".jinja")) for name in hub.downloads)


def test_a_gguf_file_comes_alone_and_then_starts_without_the_hub(hub):
    sample = (SAMPLES_FOLDER / "llama-floats.gguf").read_bytes()
    hub.publish({"tiny-F16.gguf": sample, "tiny-Q8_0.gguf": b"other"})
    assert not find_model(f"{MODEL}/tiny-F16.gguf", weights=False).exists()
    LLM(f"{MODEL}/tiny-F16.gguf").shutdown()
    assert hub.downloads == ["tiny-F16.gguf"]
    requests = hub.requests
    assert find_model(f"{MODEL}/tiny-F16.gguf").read_bytes() == sample
    assert hub.requests == requests


def test_any_part_of_a_gguf_model_brings_the_others(hub):
    parts = {f"Q8_0/tiny-0000{number}-of-00002.gguf": b"%d" % number for number in (1, 2)}
    hub.publish(parts)
    path = find_model(f"{MODEL}/Q8_0/tiny-00002-of-00002.gguf")
    assert sorted(contents(path.parent).values()) == [b"1", b"2"]


@pytest.mark.parametrize("model", [MODEL, f"{MODEL}/typo.gguf"])
def test_a_repository_of_gguf_files_lists_them(hub, model):
    hub.publish(dict.fromkeys(["a.gguf", "b-00001-of-00002.gguf", "b-00002-of-00002.gguf"], b"x"))
    with pytest.raises(ModelError, match=rf"a.gguf, b-00001-of-00002.gguf\. .* {MODEL}/a.gguf"):
        find_model(model)
    assert not hub.downloads


def test_a_folder_is_used_as_it_is(hub, tmp_path, monkeypatch):
    (tmp_path / MODEL).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for spelling in (MODEL, f"./{MODEL}/", f"~/{MODEL}", str(tmp_path / MODEL)):
        assert find_model(spelling) == tmp_path / MODEL
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("./typo", None, "no folder './typo'"),
        ("models/acme/typo", None, "no folder"),
        ("~/typo", None, "no folder"),
        ("", None, "no folder"),
        ("a\0b", None, "no folder"),
        ("x" * 300, None, "cannot be read"),
        ("weights.bin", None, "is a file, but not a GGUF file"),
        ("typo.gguf", None, "no file 'typo.gguf'"),
        ("acme/typo.gguf", None, "no file"),
        ("acme/tiny/../typo.gguf", None, "no file"),
        ("models/small/typo.gguf", None, "no file"),
        (".", "main", "--revision applies to a hub id"),
        (MODEL, "../main", "--revision must be"),
        (MODEL, "", "--revision must be"),
    ],
)
def test_a_local_mistake_never_reaches_the_hub(
    hub, tmp_path, monkeypatch, model, revision, message
):
    (tmp_path / "weights.bin").write_bytes(b"weights")
    (tmp_path / "models/small").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(ModelError, match=message):
        find_model(model, revision=revision)
    assert hub.requests == 0
