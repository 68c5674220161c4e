"""Adapters in the kernels: what they compute, and that a batch changes none of it."""

import random
from array import array
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from saltern.contracts.errors import EngineError
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.lora import read_lora
from tests.backends.conftest import AWKWARD
from tests.backends.driving import load, mirrored, random_tokens
from tests.backends.random_models import write_decoder
from tests.tiny_lora import make_adapter

SAMPLES_FOLDER = Path(__file__).parents[1] / "formats/samples"
# Ranks that fill no whole vector, or several, and a product that only some adapters change.
KINDS = {
    1: {"rank": 3},
    2: {"rank": 20, "targets": ("q_proj", "v_proj", "up_proj")},
    3: {"rank": 16},
}


def add_adapters(runner, model, folder):
    for slot, kind in KINDS.items():
        adapter = make_adapter(folder / str(slot), model, seed=slot, **kind)
        runner.load_adapter(slot, read_lora(adapter, open_checkpoint(model)))


def piece(tokens, adapter, start=0, stop=None, place=0):
    blocks = array("i", range(24 * place, 24 * place + 24))
    made = mirrored(tokens, blocks, start, stop or len(tokens), 1)
    made.adapter = adapter
    return made


def alone(runner, tokens, adapter):
    runner.forward([piece(tokens, adapter)])
    return runner.logits(0)


@pytest.mark.parametrize("slot", KINDS)
def test_an_adapter_computes_what_its_merged_model_does(tmp_path, slot):
    def merge(tensors):
        for name, down in factors.items():
            if ".lora_A." in name:
                weight = name.removeprefix("base_model.model.").replace("lora_A.", "")
                tensors[weight] += 2 * factors[name.replace("lora_A", "lora_B")] @ down

    sizes = AWKWARD | {"hidden_size": 70, "dtype": "F16"}  # not a multiple of four
    model, tokens = write_decoder(tmp_path, **sizes), random_tokens(50, seed=0)
    with load(model) as runner:
        add_adapters(runner, model, tmp_path)
        adapted, plain = alone(runner, tokens, slot), alone(runner, tokens, 0)
    factors = load_file(tmp_path / str(slot) / "adapter_model.safetensors")
    with load(write_decoder(tmp_path / str(slot), edit=merge, **sizes)) as runner:
        merged = alone(runner, tokens, 0)

    assert np.abs(adapted - merged).max() < 0.03
    assert np.abs(plain - merged).max() > 1


@pytest.mark.parametrize("base", ["none", "int8", "int4", "llama-Q4_K_M", "qwen2-mixed"])
def test_no_batch_or_thread_count_changes_a_bit(awkward, tmp_path, base):
    model = SAMPLES_FOLDER / f"{base}.gguf" if "-" in base else awkward
    options = {} if "-" in base else {"quantization": base}
    chance = random.Random(0)
    lengths, slots = (150, 131, 40, 33, 21, 9, 7, 12, 5), (1, 2, 0, 3, 1, 0, 2, 1, 3)
    prompts = [array("i", chance.choices(range(256), k=length)) for length in lengths]
    with load(model, threads=1, **options) as runner:
        bare = alone(runner, prompts[2], 0).tobytes()
        add_adapters(runner, model, tmp_path)
        expected = [alone(runner, *pair).tobytes() for pair in zip(prompts, slots, strict=True)]
    assert expected[2] == bare

    with load(model, threads=3, **options) as runner:
        add_adapters(runner, model, tmp_path)
        for chunks in ((200,), (1, 1, 2, 3, 5, 30)):  # the first has more rows than a band
            done, found = [0] * len(prompts), {}
            while left := [number for number in range(len(prompts)) if number not in found]:
                chance.shuffle(left)
                stops = [min(lengths[n], done[n] + chance.choice(chunks)) for n in left]
                pairs = list(zip(left, stops, strict=True))
                runner.forward([piece(prompts[n], slots[n], done[n], stop, n) for n, stop in pairs])
                for row, (number, stop) in enumerate(pairs):
                    done[number] = stop
                    if stop == lengths[number]:
                        found[number] = runner.logits(row).tobytes()
            assert [found[number] for number in range(len(prompts))] == expected


def test_the_highest_rank_fits_in_a_full_step(tmp_path):
    model, tokens = write_decoder(tmp_path, num_hidden_layers=1), random_tokens(256, seed=0)
    adapter = make_adapter(tmp_path, model, rank=512, targets=("q_proj", "k_proj", "v_proj"))
    with load(model) as runner:
        runner.load_adapter(1, read_lora(adapter, open_checkpoint(model)))
        expected = alone(runner, tokens, 1)
        runner.forward([piece(tokens, 1, place=place) for place in range(4)])

        assert runner.logits(3).tobytes() == expected.tobytes()


def test_a_slot_outlasts_sleep_and_ends_when_it_is_emptied(awkward, tmp_path):
    tokens = random_tokens(9, seed=0)
    with load(awkward) as runner:
        add_adapters(runner, awkward, tmp_path)
        before = alone(runner, tokens, 1)
        runner.release(thorough=False)
        runner.restore()
        runner.unload_adapter(2)

        assert alone(runner, tokens, 1).tobytes() == before.tobytes()
        with pytest.raises(EngineError, match="slot 2, which is empty"):
            alone(runner, tokens, 2)
