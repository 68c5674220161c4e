"""Scales, caps, sinks, gatings and the rest, in one model that has them all."""

from array import array

import numpy as np
import pytest

from saltern.contracts.errors import ModelError
from tests.backends.driving import load, mirrored, random_tokens, run_alone
from tests.backends.motley import SETTINGS, Formulas, Motley

ROUNDING = 0.05  # the most that fixed point moves a logit; the mean is near 0.001
FIXED_POINT = {"arithmetic": "portable"}  # one tier would round the activations to BF16 instead


def largest_error(runner, model, tokens):
    blocks, logits = array("i", range(64)), []
    for start in range(0, len(tokens), 60):
        runner.forward([mirrored(tokens, blocks, start, start + 60, 60)])
        logits += map(runner.logits, range(60))
    return np.abs(logits - model(Formulas(tokens))).max()


def test_each_operation_follows_its_formula(motley, tier):
    with load(motley, **FIXED_POINT) as runner:
        assert largest_error(runner, motley, random_tokens(600, seed=1)) < ROUNDING


@pytest.mark.parametrize("name", [name for name in SETTINGS if name != "windows"])
def test_each_setting_changes_the_result_and_the_fingerprint(motley, name):
    changed = Motley(motley.tensors, **{name: SETTINGS[name] / 2})
    tokens = random_tokens(60, seed=2)
    with load(motley, **FIXED_POINT) as before, load(changed, **FIXED_POINT) as after:
        assert before.fingerprint != after.fingerprint
        assert largest_error(after, changed, tokens) < ROUNDING
        assert largest_error(before, changed, tokens) > 10 * ROUNDING


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_tiers_chunks_and_threads_change_nothing(motley, tier, quantization, monkeypatch):
    tokens, answers = random_tokens(570, seed=3), set()
    options = {"quantization": quantization, "arithmetic": "portable"}
    for chunk, threads, block_size in [(1, 2, 16), (7, 3, 48), (290, 7, 512), (1024, 1, 16)]:
        if threads == 1:
            monkeypatch.setenv("SALTERN_CPU_TIER", "scalar")
        with load(motley, threads=threads, block_size=block_size, **options) as runner:
            answer = run_alone(runner, tokens, chunk=chunk, block_size=block_size)
            answers.add((runner.fingerprint, answer.tobytes()))
    assert len(answers) == 1


def test_a_gate_and_an_up_of_two_formats_follow_the_gating(motley):
    """Rounding to four bits blurs the logits, but far less than a wrong limit would."""
    tokens = random_tokens(60, seed=4)
    with load(motley, quantization="int4") as runner:
        runner.forward([mirrored(tokens, array("i", range(4)), 0, 60, 60)])
        logits = np.array([runner.logits(row) for row in range(60)])
    right, wrong = (
        np.abs(logits - model(Formulas(tokens))).mean()
        for model in (motley, Motley(motley.tensors, limit=100))
    )
    assert right < wrong / 2


@pytest.mark.parametrize("name", ["score_scale", "score_cap", "logit_cap"])
@pytest.mark.parametrize("value", [0.0, -1.0, np.inf])
def test_a_scale_or_cap_that_is_not_positive_is_refused(motley, name, value):
    with pytest.raises(ModelError, match="must be a positive number"):
        load(Motley(motley.tensors, **{name: value}))
