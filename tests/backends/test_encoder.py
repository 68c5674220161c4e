"""An input's bits do not depend on its neighbours, the threads, the tier or the room to spare."""

from array import array

import numpy as np
import pytest

from saltern.backends.cpu.abi import POOLINGS
from saltern.backends.encoding import Input
from saltern.contracts.errors import EngineError
from tests.backends.driving import VOCAB, load_encoder, random_input
from tests.backends.random_models import write_encoder
from tests.tiny import write_modules

# No size is a whole number of vectors, groups or strips.
AWKWARD = {
    "hidden_size": 57,
    "intermediate_size": 270,
    "num_attention_heads": 3,
    "max_position_embeddings": 302,
}
LONGEST = 300
# Around a tile of rows, a page of keys and a span.
INPUTS = [random_input(length) for length in (1, 2, 7, 13, 16, 17, 33, 257)]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("classifier"), **AWKWARD)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = write_encoder(tmp_path_factory.mktemp("embedder"), **AWKWARD)
    write_modules(folder, [("Pooling", {"pooling_mode": POOLINGS})])
    return folder


@pytest.fixture(params=["classifier", "embedder"])
def encoder(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_neighbours_threads_and_room_change_nothing(encoder, tier, quantization):
    def answer(steps, threads):
        rows = max(sum(len(each.tokens) for each in step) for step in steps)
        room = {"max_inputs": max(map(len, steps)), "max_rows": rows}  # none to spare
        with load_encoder(encoder, threads=threads, quantization=quantization, **room) as runner:
            return np.concatenate([runner.encode(step) for step in steps])

    alone = answer([[each] for each in INPUTS], threads=1)
    assert np.isfinite(alone).all() and len(np.unique(alone, axis=0)) == len(INPUTS)
    assert answer([INPUTS], threads=2).tobytes() == alone.tobytes()
    assert answer([INPUTS[::-1]], threads=5)[::-1].tobytes() == alone.tobytes()
    assert answer([INPUTS[:1] * 40], threads=2).tobytes() == alone[0].tobytes() * 40


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_portable_arithmetic_gives_the_same_bits(encoder, tier, quantization, monkeypatch):
    def answer():
        with load_encoder(encoder, quantization=quantization, arithmetic="portable") as runner:
            return runner.fingerprint, runner.encode(INPUTS).tobytes()

    on_this_tier = answer()
    monkeypatch.setenv("SALTERN_CPU_TIER", "scalar")
    assert on_this_tier == answer()


def test_whatever_changes_the_result_changes_the_fingerprint(tmp_path):
    changes = [{}, {"num_attention_heads": 1}, {"hidden_act": "relu"}, {"pad_token_id": 0}]
    cases = [(change, "mean") for change in changes] + [({}, "max"), ({}, "cls")]
    fingerprints, results = set(), set()
    for change, mode in cases:
        write_modules(
            write_encoder(tmp_path, **AWKWARD | change), [("Pooling", {"pooling_mode": mode})]
        )
        with load_encoder(tmp_path) as runner:
            fingerprints.add(runner.fingerprint)
            results.add(runner.encode(INPUTS[2:3]).tobytes())
    assert len(fingerprints) == len(results) == len(cases)


def test_no_types_are_zeros_and_released_memory_comes_back(embedder):
    tokens = random_input(LONGEST).tokens
    with load_encoder(embedder) as runner:
        expected = runner.encode([Input(tokens, array("i", [0] * LONGEST))]).tobytes()
        assert runner.encode([]).shape == (0, len(expected) // 4)
        runner.release(thorough=True)
        runner.restore()
        assert runner.encode([Input(tokens)]).tobytes() == expected
    with pytest.raises(EngineError, match="unloaded"):
        runner.encode(INPUTS)


@pytest.mark.parametrize(
    ("tokens", "types", "copies"),
    [
        ([], None, 1),
        ([VOCAB], None, 1),
        ([-1], None, 1),
        ([5], [2], 1),
        ([5], [-1], 1),
        ([5, 5], [0], 1),
        ([5] * (LONGEST + 1), None, 1),
        ([5], None, 65),
        ([5] * 205, None, 5),
    ],
)
def test_a_step_out_of_range_is_refused(classifier, tokens, types, copies):
    bad = Input(array("i", tokens), types and array("i", types))
    with load_encoder(classifier) as runner, pytest.raises(EngineError, match=r"range|types"):
        runner.encode([bad] * copies)
