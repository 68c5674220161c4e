"""A model folder, from the user's side: rearranged it answers the same, damaged it says why."""

import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from saltern import LLM, SamplingParams

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def greedy_answer(folder):
    with LLM(str(folder)) as llm:
        [result] = llm.generate(["Salt is won from"], SamplingParams(temperature=0, max_tokens=12))
    return list(result.outputs[0].token_ids)


def failure_to_serve(folder):
    command = [sys.executable, "-m", "saltern", "serve", str(folder), "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


def test_the_index_decides_and_a_missing_shard_stops_the_start(folder):
    expected = greedy_answer(folder)
    weights = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    shards = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in shards if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    save_file({name: -tensor for name, tensor in tensors.items()}, weights)  # now stale
    assert greedy_answer(folder) == expected

    (folder / "part-1.safetensors").unlink()
    assert "part-1.safetensors is missing" in failure_to_serve(folder)


def test_generation_config_is_optional(folder):
    expected = greedy_answer(folder)
    (folder / "generation_config.json").unlink()
    assert greedy_answer(folder) == expected


@pytest.mark.parametrize(
    ("damage", "cause", "remedy"),
    [
        (lambda data: POINTER, "is a Git LFS pointer", "git lfs pull"),
        (lambda data: data[: len(data) // 2], "is cut short", "Download it again"),
        (lambda data: b"", "is empty", "Download it again"),
    ],
    ids=["pointer", "half", "empty"],
)
def test_unfinished_weights_stop_the_start(folder, damage, cause, remedy):
    weights = folder / "model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    message = failure_to_serve(folder)
    assert f"{weights} {cause}" in message
    assert remedy in message
