"""A guessed step changes no answer, and spares the real one its work."""

import random
from array import array
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from saltern.backends.runner import NO_TOKEN, Score
from saltern.backends.torch.backend import TorchBackend
from saltern.backends.torch.plain import PlainKernels
from saltern.backends.torch.stepper import Launching
from saltern.contracts.progress import no_progress
from saltern.formats.vocabulary import Vocabulary
from tests.engine.rig import Rig
from tests.engine.variety import random_request, random_rig, repetitive_request
from tests.gpu.devices import CAPACITY, VOCAB, Stream, advance

VOCABULARY = Vocabulary([b"%d " % token for token in range(VOCAB)], frozenset())
AHEAD = Launching(warm_up=True, run_ahead=True)


class Counting(PlainKernels):
    rows = 0

    def attend(self, queries, layer, step):
        self.rows += len(queries) / 2  # the models have two layers
        return super().attend(queries, layer, step)


def count_forward(runner, kernels):
    """Return a list that gets the rows asked for and the rows computed, in each `forward`."""
    counts, forward = [], runner.forward

    def counted(slices):
        before = kernels.rows
        forward(slices)
        counts.append((sum(each.stop - each.start for each in slices), kernels.rows - before))

    runner.forward = counted
    return counts


def run_a_crowd(model, launching, seed, folder):
    pick, kernels = random.Random(seed), Counting()
    backend = TorchBackend(model, threads=1, kernels=kernels, launching=launching)

    def make_rig(threads, **options):
        disk = folder if options["enable_prefix_caching"] and seed % 2 else None
        return Rig(backend, VOCABULARY, kv_disk=disk, **options)

    speculative = pick.choice(["ngram", "none"])
    rig = random_rig(make_rig, pick, budgets=[33, 256], speculative=speculative)
    counts, kept = count_forward(rig.runner, kernels), []
    for _ in range(4):
        request = pick.choice([random_request, repetitive_request])(pick)
        sampling = replace(request.sampling, max_tokens=min(request.sampling.max_tokens, 30))
        sampling = replace(sampling, min_tokens=min(sampling.min_tokens, 10))
        prompt = tuple(token % VOCAB for token in request.prompt)
        priority = pick.choice([0, 0, -1])
        request = replace(request, prompt=prompt, sampling=sampling, priority=priority)
        kept.append(rig.add(replace(request, n=min(request.n, 2))))
        rig.step(pick.choice([0, 0, 3, 15]))
        if pick.random() < 0.2:
            rig.engine.abort(kept.pop(pick.randrange(len(kept))))
    rig.drain()
    rig.engine.close()
    answers = [rig.answers[group] for group in kept]
    assert not any(answer.error for answer in answers)
    choices = [a.of(i) for a, g in zip(answers, kept, strict=True) for i in range(g.request.n)]
    scores = [score for deltas in choices for delta in deltas for score in delta.scores or ()]
    return [[t for delta in deltas for t in delta.tokens] for deltas in choices], scores, counts


@pytest.mark.parametrize("seed", range(6))
def test_guesses_change_no_answer(small_models, seed, tmp_path):
    model = small_models[seed % 3]
    tokens, scores, counts = run_a_crowd(model, AHEAD, seed, tmp_path / "ahead")
    expected_tokens, expected, _ = run_a_crowd(model, Launching(), seed, tmp_path / "plain")

    assert tokens == expected_tokens
    assert [s.logprob for s in scores] == pytest.approx([s.logprob for s in expected], abs=1e-4)
    assert [len(s.top) for s in scores] == [len(s.top) for s in expected]
    assert any(computed < asked for asked, computed in counts)


@pytest.fixture
def both(small_models):
    """Run a script with and without guesses. Return the rows that each `forward` computed."""

    def run(script):
        results = []
        for launching in (Launching(), AHEAD):
            kernels = Counting()
            backend = TorchBackend(small_models[1], threads=1, kernels=kernels, launching=launching)
            with closing(backend.load(CAPACITY, no_progress)) as runner:
                counts = count_forward(runner, kernels)
                logits = b"".join(row for step in script(runner) for row in step)
            results.append(np.frombuffer(logits, np.float32))
        np.testing.assert_allclose(*results, atol=1e-4, equal_nan=False)
        return [computed for _, computed in counts]

    return run


def test_steady_decoding_is_all_guessed_across_blocks_and_windows(both):
    def script(runner):
        streams = [Stream(number, length) for number, length in enumerate((3, 15, 16, 30))]
        return [advance(runner, streams) for _ in range(24)]

    assert both(script) == [64, 4, *[0] * 22]


def test_only_a_newcomer_is_computed(both):
    def script(runner):
        a, b, c = Stream(0, 14), Stream(1, 5), Stream(2, 9)
        return [advance(runner, each) for each in ([a, b], [a, b], [b, c, a], [c, a], [a])]

    assert both(script) == [19, 2, 9, 2, 0]


@pytest.mark.parametrize("change", ["token", "block", "sequence", "draft", "sleep"])
def test_a_wrong_guess_is_not_used(both, change):
    def script(runner):
        one, other = Stream(0, 5), Stream(1, 6)
        advance(runner, [other]), advance(runner, [one]), advance(runner, [one])
        if change == "token":
            one.tokens[-1] ^= 1
        elif change == "block":
            runner.copy_block(one.blocks[0], 15)
            one.blocks[0] = 15
        elif change == "sequence":  # as a hand-off may, with the same blocks, position and token
            runner.copy_block(other.blocks[0], one.blocks[0])
            runner.copy_block(other.windows[0], one.windows[0])
            one.tokens = other.tokens[:6] + one.tokens[6:]
        elif change == "draft":
            one.tokens.append(7)
        else:
            runner.release(thorough=False)
            runner.restore()
            one.computed = 0
        return [advance(runner, [one]), advance(runner, [one])]

    assert both(script)[3] == {"draft": 2, "sleep": 7}.get(change, 1)


def test_nothing_is_guessed_past_the_last_token(small_models):
    kernels = Counting()
    backend = TorchBackend(small_models[1], threads=1, kernels=kernels, launching=AHEAD)
    with closing(backend.load(CAPACITY, no_progress)) as runner:
        kernels.rows, streams = 0, [Stream(0, 2, max_tokens=3), Stream(1, 62)]
        for _ in range(3):
            advance(runner, streams)
    assert kernels.rows == 4 + 64


def test_a_draw_without_a_token_harms_no_neighbour(both):
    def script(runner):
        banned, sound = Stream(0, 5, logprobs=1), Stream(1, 6, logprobs=2)
        advance(runner, [banned, sound])
        runner.forward([banned.slice(), sound.slice()])
        nothing = replace(banned.draw(0), mask=array("I", [0] * (VOCAB // 32)))
        failed, token = runner.sample([nothing, sound.draw(1)])
        assert failed == NO_TOKEN
        (prepared,), (_, asked) = (
            runner.score([Score(1, token, 2)]),
            runner.score([Score(1, token ^ 1, 0), Score(1, token, 2)]),
        )
        assert prepared == asked
        sound.tokens.append(token)
        return [advance(runner, [sound])]

    assert both(script) == [11, 2, 0]
