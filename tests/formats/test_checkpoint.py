"""A usable folder loads as it is, and a damaged one fails with the file, cause and remedy."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

from saltern.contracts.errors import ModelError
from saltern.formats.checkpoint import INDEX, WEIGHTS, open_checkpoint
from saltern.formats.json_file import MAX_JSON_BYTES, read_json

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"
SHARDS = {"a": "one.safetensors", "b": "two.safetensors"}


def write_json(path, value):
    path.write_text(json.dumps(value))


@pytest.fixture
def single(tmp_path):
    write_json(tmp_path / "config.json", {"eos_token_id": 2})
    save_file({"a": torch.zeros(64, 4), "ids": torch.arange(3)}, tmp_path / WEIGHTS)
    return tmp_path


@pytest.fixture
def sharded(single):
    """The single file stays behind, stale, and each shard holds a stale copy of the other's."""
    save_file({"a": torch.ones(2), "b": torch.zeros(2), "c": torch.ones(1)}, single / SHARDS["a"])
    save_file({"a": torch.zeros(2), "b": torch.ones(2)}, single / SHARDS["b"])
    (single / "stale.safetensors").write_bytes(b"not even readable")
    write_json(single / INDEX, {"weight_map": SHARDS})
    return single


def test_the_index_decides_which_files_and_tensors_count(sharded):
    tensors = open_checkpoint(sharded).tensors
    assert {name: tensor.read().tolist() for name, tensor in tensors.items()} == {
        "a": [1, 1],
        "b": [1, 1],
    }


def test_a_missing_shard_is_named(sharded):
    (sharded / SHARDS["b"]).unlink()
    with pytest.raises(ModelError, match=r"two\.safetensors is missing\. Download"):
        open_checkpoint(sharded)


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"c": SHARDS["b"]}, r"two\.safetensors lacks tensor 'c'"),
        ({}, "no weight_map"),
        (["a"], "no weight_map"),
        *(
            ({"a": name}, "inside the model's folder")
            for name in ["../one.safetensors", "x/../../one.safetensors", "a\0.safetensors"]
        ),
        *(({"a": name}, "not a .safetensors file") for name in ["model.bin", "", 3, None, []]),
    ],
)
def test_a_bad_index_is_refused(sharded, weight_map, message):
    write_json(sharded / INDEX, {"weight_map": weight_map})
    with pytest.raises(ModelError, match=message):
        open_checkpoint(sharded)


def test_a_shard_may_be_a_link_but_not_an_absolute_path(sharded, tmp_path_factory):
    blob = (sharded / SHARDS["a"]).rename(tmp_path_factory.mktemp("blobs") / SHARDS["a"])
    (sharded / SHARDS["a"]).symlink_to(blob)
    assert open_checkpoint(sharded).tensor("a", 2).read().tolist() == [1, 1]
    write_json(sharded / INDEX, {"weight_map": {"a": str(blob)}})
    with pytest.raises(ModelError, match="inside the model's folder"):
        open_checkpoint(sharded)


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: POINTER, "is a Git LFS pointer.*git lfs pull"),
        (lambda data: data[: len(data) // 2], "is (cut short|not valid JSON).*ownload"),
        (lambda data: b"", "is empty. Download"),
    ],
    ids=["pointer", "half", "empty"],
)
def test_an_unfinished_file_is_named_with_cause_and_remedy(single, name, damage, message):
    (single / name).write_bytes(damage((single / name).read_bytes()))
    with pytest.raises(ModelError, match=f"{name} {message}"):
        open_checkpoint(single)


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda path: path.with_name("pytorch_model.bin").touch(), r"\.bin.*never loaded.*Convert"),
        (lambda path: path.with_name("model-1.safetensors").touch(), "shards need their index"),
        (lambda path: path.symlink_to("gone"), "is missing"),
        (lambda path: path.symlink_to(path.name), "cannot be read"),
        (os.mkfifo, "not a regular file"),
        (lambda path: None, "has neither"),
    ],
    ids=["pickle", "no index", "dangling link", "link loop", "pipe", "nothing"],
)
def test_a_folder_without_usable_weights_is_explained(single, replace, message):
    (single / WEIGHTS).unlink()
    replace(single / WEIGHTS)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(single)


def test_only_a_tensor_that_is_used_must_fit(single):
    checkpoint = open_checkpoint(single)
    assert checkpoint.tensor("a", 64, 4).dtype == "F32"
    with pytest.raises(ModelError, match=r"Tensor ids .* dtype 'I64'"):
        checkpoint.tensor("ids", 3)
    with pytest.raises(ModelError, match=r"Tensor a .* \[64, 4\], but .* \[4, 64\]"):
        checkpoint.tensor("a", 4, 64)
    with pytest.raises(ModelError, match="lack tensor b"):
        checkpoint.tensor("b", 1)


def test_quantized_weights_are_refused(single):
    write_json(single / "config.json", {"quantization_config": {"quant_method": "awq"}})
    with pytest.raises(ModelError, match=r"quantization_config \('awq'\)"):
        open_checkpoint(single)


def test_generation_config_is_optional_and_adds_end_tokens(single):
    checkpoint = open_checkpoint(single)
    assert (checkpoint.generation_config, checkpoint.eos_token_ids) == ({}, {2})
    write_json(single / "generation_config.json", {"eos_token_id": [0, 7]})
    assert open_checkpoint(single).eos_token_ids == {0, 2, 7}


@pytest.mark.parametrize("value", ["2", True, -1, [[2]], 2.5])
def test_a_bad_end_token_is_named(single, value):
    write_json(single / "generation_config.json", {"eos_token_id": value})
    with pytest.raises(ModelError, match=r"eos_token_id in .*generation_config\.json"):
        open_checkpoint(single)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_reads_the_same_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text('{\n"name": "café"\n}\n', encoding=encoding, newline="\r\n")
    assert read_json(path) == {"name": "café"}


@pytest.mark.parametrize(
    ("data", "message"),
    [(b'{\n"a": 1,\n}', "line [23]"), (b"[]", "not a JSON object"), (b'{"\xe9": 1}', "utf-8")],
)
def test_bad_json_is_located(tmp_path, data, message):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(ModelError, match=rf"config\.json .*{message}"):
        read_json(tmp_path / "config.json")


def test_an_oversized_json_file_is_not_read(single):
    os.truncate(single / "config.json", MAX_JSON_BYTES + 1)
    with pytest.raises(ModelError, match="the limit is"):
        open_checkpoint(single)
