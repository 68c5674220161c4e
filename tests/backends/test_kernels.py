"""The schedule never changes the arithmetic, on any tier that this CPU runs."""

from array import array

import numpy as np
import pytest

from saltern.backends.cpu.library import available_tiers
from saltern.backends.runner import NO_TOKEN, Draw, Score
from saltern.contracts.errors import EngineError, InvalidOption
from saltern.contracts.request import Sampling
from tests.backends.driving import (
    POOL_TOKENS,
    VOCAB,
    load,
    logprobs,
    mirrored,
    random_tokens,
    run_alone,
)
from tests.backends.random_models import write_decoder
from tests.formats.samples.make import SAMPLES, SAMPLES_FOLDER


def test_tiers_with_one_fingerprint_give_the_same_bits(awkward_f16, tier, monkeypatch):
    tokens = random_tokens(600, seed=2)
    sampling = Sampling(max_tokens=1, temperature=1.5, top_p=0.95, repetition_penalty=1.2)
    draws = [Draw(0, sampling, choice, tokens, 500, 600) for choice in range(50)]

    def answer():
        with load(awkward_f16) as runner:
            return runner.fingerprint, run_alone(runner, tokens).tobytes(), runner.sample(draws)

    on_this_tier = answer()
    monkeypatch.setenv("SALTERN_CPU_TIER", "scalar")
    assert on_this_tier == answer()


def test_tiers_that_round_bf16_their_own_way_have_their_own_fingerprints(awkward, monkeypatch):
    answers = set()
    for tier in available_tiers():
        monkeypatch.setenv("SALTERN_CPU_TIER", tier)
        with load(awkward) as runner:
            answers.add((runner.fingerprint, run_alone(runner, random_tokens(70, 2)).tobytes()))
    assert len(answers) == len(dict(answers))
    assert len(answers) == 1 + len({"avx512_bf16", "amx"} & set(available_tiers()))


def test_chunks_threads_and_block_sizes_change_nothing(awkward, tier):
    tokens = random_tokens(570, seed=3)
    answers = set()
    cases = [(1024, 1, 16), (1, 2, 16), (17, 2, 16), (33, 3, 48), (49, 2, 16), (290, 7, 512)]
    for chunk, threads, block_size in cases + [(rows, 2, 32) for rows in range(2, 14)]:
        with load(awkward, threads=threads, block_size=block_size) as runner:
            answer = run_alone(runner, tokens, chunk=chunk, block_size=block_size)
            answers.add((runner.fingerprint, answer.tobytes()))
    assert len(answers) == 1


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_chunks_and_threads_change_nothing_when_quantized(awkward, tier, quantization):
    tokens, answers = random_tokens(150, seed=3), set()
    for chunk, threads in [(1024, 1), (1, 2), (2, 2), (7, 3), (65, 7)]:
        with load(awkward, threads=threads, quantization=quantization) as runner:
            answers.add((runner.fingerprint, run_alone(runner, tokens, chunk=chunk).tobytes()))
    assert len(answers) == 1


@pytest.mark.parametrize("name", SAMPLES)
def test_chunks_change_nothing_for_a_gguf_file(name):
    tokens = array("i", range(70))
    with load(SAMPLES_FOLDER / f"{name}.gguf") as runner:
        assert len({run_alone(runner, tokens, chunk=rows).tobytes() for rows in (1, 2, 70)}) == 1


def test_sequences_that_share_blocks_get_their_own_answers(awkward, tier):
    trunk = random_tokens(800, seed=4)
    # Each branch keeps this many of the trunk's tokens, and computes that many in the last step.
    cuts = [(768, 1), (512, 5), (768, 1), (256, 1), (496, 2), (0, 1), (512, 40), (768, 3)]
    with load(awkward) as runner:
        branches = [trunk[:kept] + random_tokens(50, seed=i) for i, (kept, _) in enumerate(cuts)]
        expected = [run_alone(runner, tokens).tobytes() for tokens in branches]
        run_alone(runner, trunk)
        last_step = []
        for i, ((kept, last), tokens) in enumerate(zip(cuts, branches, strict=True)):
            blocks = array("i", [*range(kept // 16), *range(100 + 4 * i, 104 + 4 * i)])
            runner.forward([mirrored(tokens, blocks, kept, len(tokens) - last, 0)])
            last_step.append(mirrored(tokens, blocks, len(tokens) - last, len(tokens), 1))
        runner.forward(last_step)
        assert [logprobs(runner, row).tobytes() for row in range(len(cuts))] == expected


def test_more_spans_than_spare_slots_change_nothing(awkward):
    tokens = random_tokens(1900, seed=5)
    with load(awkward) as runner:
        expected = run_alone(runner, tokens).tobytes()
        shared = list(range(1888 // 16))
        runner.forward(
            [mirrored(tokens, array("i", [*shared, 200 + i]), 1888, 1900, 1) for i in range(40)]
        )
        assert {logprobs(runner, row).tobytes() for row in range(40)} == {expected}


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_overflow_fails_its_own_row_and_leaves_nothing_behind(tmp_path, tier, quantization):
    def overflow_on_token_zero(tensors):
        tensors["model.embed_tokens.weight"][:, :32] = 0  # a whole block stays exactly zero
        tensors["model.embed_tokens.weight"][0, 0] = 5
        tensors["model.layers.0.input_layernorm.weight"][0] = 3e38

    write_decoder(tmp_path, model_type="llama", edit=overflow_on_token_zero)
    good, bad = random_tokens(21, seed=6), array("i", [0] * 64)
    with load(tmp_path, quantization=quantization) as runner:
        expected = run_alone(runner, good).tobytes()
        runner.forward(
            [
                mirrored(bad, array("i", range(4)), 0, 64, 1),
                mirrored(good, array("i", [8, 9]), 0, 21, 1),
            ]
        )
        assert runner.sample([Draw(0, Sampling(max_tokens=1), 0, bad, 64, 64)]) == [NO_TOKEN]
        assert runner.score([Score(0, 1, 2)]) == [None]
        assert logprobs(runner, 1).tobytes() == expected
        assert run_alone(runner, good).tobytes() == expected  # in the blocks that now hold NaN


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_integer_sums_hold_when_every_product_has_one_sign(tmp_path, tier, quantization):
    def align(tensors):
        for name, weight in tensors.items():
            weight.fill(1 if weight.ndim == 1 else 1 / 64)
            if name == "lm_head.weight":
                weight *= np.linspace(-1, 1, VOCAB)[:, None]

    write_decoder(tmp_path, model_type="llama", hidden_size=512, head_dim=256, edit=align)
    logits = np.linspace(-1, 1, VOCAB) * 512 / 64  # the last norm gives all ones
    expected = logits - np.log(np.exp(logits).sum())
    with load(tmp_path, quantization=quantization) as runner:
        got = run_alone(runner, random_tokens(300, seed=7))
    assert np.sum(np.exp(expected) * (expected - got)) < 0.001


@pytest.mark.parametrize(
    ("tokens", "blocks", "start", "stop", "wanted"),
    [
        ([VOCAB], [0], 0, 1, 1),
        ([-1], [0], 0, 1, 1),
        ([1], [POOL_TOKENS // 16], 0, 1, 1),
        ([1], [-1], 0, 1, 1),
        ([1] * 17, [0], 0, 17, 1),
        ([1], [0], 0, 2, 1),
        ([1], [0], 0, 1, 2),
        ([1] * 65, range(5), 0, 65, 65),
        ([1] * 1025, range(65), 0, 1025, 1),
    ],
)
def test_a_slice_out_of_range_is_refused(awkward, tokens, blocks, start, stop, wanted):
    with load(awkward) as runner, pytest.raises(EngineError, match="out of range"):
        runner.forward([mirrored(array("i", tokens), array("i", blocks), start, stop, wanted)])


def test_a_closed_runner_refuses_work(awkward):
    with load(awkward) as runner:
        pass
    with pytest.raises(EngineError, match="unloaded"):
        run_alone(runner, random_tokens(3, seed=0))


def test_an_unknown_tier_is_refused_with_the_choices(awkward, monkeypatch):
    monkeypatch.setenv("SALTERN_CPU_TIER", "sse9")
    with pytest.raises(InvalidOption, match=r"'sse9'.*scalar"):
        load(awkward)
