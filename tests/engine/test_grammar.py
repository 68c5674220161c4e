"""Grammars in the engine: exactness, endings, and what a slow or deadly one does to others."""

import json
import os
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from saltern import Grammar, InvalidRequest, StructuredOutputs, Tenant
from saltern.engine.grammar.matching import Matchers, build_trie
from saltern.engine.grammar.wire import Ask, Words
from tests.engine.rig import EOS, Rig, make_request
from tests.engine.targets import FAMILIES, compare_as_promised, make_backend
from tests.http.serving import wait_until
from tests.launch.commands import alive

pytestmark = pytest.mark.parity

REPEATS = r"((alpha|beta) gamma delta, ){4,6}end"
NEVER_COMPILES = "start: " + " | ".join(rf"/\pL{{{i}}}\w/" for i in range(1, 30_000))


def formed(prompt=9, *, max_tokens=60, n=1, salt=None, sampling=(), **form):
    settings = {"ignore_eos": False, "seed": 5, **dict(sampling)}
    grammar = StructuredOutputs(**form).as_grammar()
    return make_request(prompt, max_tokens=max_tokens, n=n, salt=salt, grammar=grammar, **settings)


def children(pid):
    found = set()
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = path.read_bytes().rpartition(b")")[2].split()[:2]
            if int(parent) == pid and state != b"Z":
                found.add(int(path.parent.name))
    return found


class GrammarRig(Rig):
    """It knows the processes that its engine has started."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        before = children(os.getpid())
        self.run(formed(regex="warm"))
        (self.forker,) = children(os.getpid()) - before

    def run_noting_process(self, request, *, tokens):
        """Run a request with a new grammar part of the way."""
        before = children(self.forker)
        group = self.add(request)
        while len(self.answers[group].tokens()) < tokens:
            self.step()
        (process,) = children(self.forker) - before
        return self.answers[group], process


@pytest.fixture(scope="module")
def rig(target, model_of, vocabulary):
    with pytest.MonkeyPatch.context() as patch:
        backend = compare_as_promised(make_backend(target.backend, model_of(target)), patch)
        rig = GrammarRig(backend, vocabulary, blocks=256)
        yield rig
        rig.engine.close()


def test_choices_drafts_preemption_and_neighbours_change_no_bit(rig, make_rig):
    requests = [formed(20, n=3, regex=REPEATS), formed(7, json_object=True), make_request(30)]
    expected = [rig.run(request)[0] for request in requests]
    tight = make_rig(blocks=8, max_positions=96, max_num_batched_tokens=16, speculative="ngram")

    answers = tight.run(*requests)

    assert [each.exact() for each in answers] == [each.exact() for each in expected]
    assert tight.engine.board.statistics().preemptions > 0
    assert len({answers[0].text(i) for i in range(3)}) > 1

    greedy = formed(max_tokens=80, regex="(red green blue, ){20}", sampling={"temperature": 0})
    (drafted,) = tight.run(greedy)
    assert drafted.exact() == rig.run(greedy)[0].exact()
    assert drafted.counters().accepted > 0


@pytest.mark.always("llama", "gpt_oss_mxfp4")
@pytest.mark.parity(*FAMILIES)
def test_an_answer_resumes_from_any_point(rig):
    request = formed(n=2, max_tokens=40, regex=r"(é|🦩|ab){3}\.", sampling={"stop": ("abx",)})
    (whole,) = rig.run(request)
    for cut in range(1, len(whole.deltas)):
        first = replace(whole, deltas=whole.deltas[:cut])
        (rest,) = rig.run(first.resumed(request))
        assert replace(whole, deltas=first.deltas + rest.deltas).exact() == whole.exact()


def test_where_a_grammar_may_end_the_usual_rules_decide(rig, vocabulary):
    comma = vocabulary.pieces.index(b",")

    def answer(regex, max_tokens=8, bias=EOS, **sampling):
        sampling["logit_bias"] = ((bias, 100.0),)
        (result,) = rig.run(formed(regex=regex, max_tokens=max_tokens, sampling=sampling))
        return len(result.tokens()), *result.ending()

    assert answer(r"\d{2,}") == (3, "stop", None)  # each digit is a token, and so is the end
    assert answer(r"\d{2,}", min_tokens=5) == (6, "stop", None)
    assert answer(r"\d{2,}", ignore_eos=True) == (8, "length", None)
    assert answer(r"\d{2,}", bias=comma, stop_token_ids=(comma,)) == (3, "stop", comma)
    assert answer(r"\d{3}", ignore_eos=True, min_tokens=8) == (3, "stop", None)
    assert answer(r"\d,\d", stop_token_ids=(comma,)) == (2, "stop", comma)
    assert answer(r"\d77\d", stop=("77",))[1:] == ("stop", "77")
    assert answer(r"\d{3}", max_tokens=0) == (0, "length", None)
    assert answer("") == (0, "stop", None)


def test_a_rule_that_stops_at_the_ending_token_does_not_end_the_answer(rig):
    lark = 'start: text "c"\ntext[stop=""]: /[ab]*/'
    (answer,) = rig.run(
        formed(grammar=lark, max_tokens=4, sampling={"logit_bias": ((EOS, 100.0),)})
    )
    assert EOS not in answer.tokens()
    assert answer.text().endswith(b"c") or answer.ending() == ("length", None)


def test_a_grammar_that_fails_in_mid_answer_takes_no_other_with_it(rig, vocabulary):
    one, two = (((vocabulary.pieces.index(digit), 100.0),) for digit in (b"1", b"2"))
    lark = 'start: "1" /[^\\s\\S]/ | "2" "3" "4" "5"'
    failed, sharing, plain = rig.run(
        formed(n=2, grammar=lark, sampling={"logit_bias": one}),
        formed(grammar=lark, sampling={"logit_bias": two}),
        make_request(9),
    )
    assert "structured_outputs cannot be enforced after 1 tokens" in str(failed.error)
    assert (sharing.text(), len(plain.tokens())) == (b"2345", 8)


def test_a_grammar_that_overflows_the_stack_is_refused(rig):
    chain = "".join(f'A{i}: "a" A{i + 1}\n' for i in range(40_000))
    refused, plain = rig.run(formed(grammar=f'start: A0\n{chain}A40000: "b"'), make_request(9))
    assert isinstance(refused.error, InvalidRequest)
    assert "nested too deeply" in str(refused.error)
    assert len(plain.tokens()) == 8


def test_others_run_while_a_grammar_compiles_and_an_abort_ends_its_process(rig):
    before = children(rig.forker)
    slow = rig.add(formed(salt="slow", grammar=NEVER_COMPILES))
    rig.step()
    wait_until(lambda: children(rig.forker) - before)
    (process,) = children(rig.forker) - before
    others = [rig.add(make_request(9)), rig.add(formed(regex="quick"))]
    while not all(group.finished for group in others):
        rig.step()

    assert rig.answers[others[1]].text() == b"quick"
    assert rig.engine.load().queued_requests == 1
    rig.engine.abort(slow)
    assert rig.engine.idle
    wait_until(lambda: process not in children(rig.forker))


@pytest.mark.parametrize("prompt", [12, 13, 14])  # the late token is at, and around, a block's end
def test_a_choice_sits_out_while_its_mask_is_late(rig, prompt):
    request = formed(prompt, max_tokens=12, salt=f"late {prompt}", regex=REPEATS)
    answer, process = rig.run_noting_process(request, tokens=2)
    os.kill(process, signal.SIGSTOP)
    plain = rig.add(make_request(9, max_tokens=20))
    while not plain.finished:
        rig.step()
    assert len(answer.tokens()) <= 3
    assert len(rig.runner.steps[-1]) == 1

    os.kill(process, signal.SIGCONT)
    rig.drain()
    assert answer.exact() == rig.run(replace(request, cache_salt=None))[0].exact()


def test_another_process_takes_over_from_one_that_is_killed(rig):
    request = formed(n=2, salt="killed", regex=REPEATS)
    answer, process = rig.run_noting_process(request, tokens=3)
    os.kill(process, signal.SIGKILL)
    rig.drain()
    assert answer.exact() == rig.run(request)[0].exact()


def test_a_new_grammar_takes_an_unused_process_or_replaces_a_dead_one(rig):
    _, process = rig.run_noting_process(formed(salt="heir", regex=r"\d{9}"), tokens=2)
    rig.drain()
    before = children(rig.forker)
    (answer,) = rig.run(formed(salt="heir", regex="second"))
    assert answer.text() == b"second"
    assert children(rig.forker) <= before

    os.kill(process, signal.SIGKILL)
    wait_until(lambda: not alive(process))
    (answer,) = rig.run(formed(salt="heir", regex="third"))
    assert answer.text() == b"third"


def test_a_grammar_is_shared_only_within_a_tenant_and_a_salt_and_few_are_kept(rig):
    request = formed(max_tokens=2, salt="shared", regex="shared [a-z]+")

    def new_processes(*requests):
        before = children(rig.forker)
        assert all(answer.error is None for answer in rig.run(*requests))
        return len(children(rig.forker) - before)

    assert new_processes(*[request] * 40) == 1
    assert new_processes(request) == 0
    assert new_processes(replace(request, cache_salt="other")) == 1
    assert new_processes(replace(request, tenant=Tenant(name="acme"))) == 1

    answers = rig.run(*(formed(regex=f"{number}") for number in range(24)))
    assert [answer.text() for answer in answers] == [b"%d" % number for number in range(24)]
    wait_until(lambda: len(children(rig.forker)) <= 16)


def test_a_grammar_may_name_a_token_and_text_never_matches_a_special_one(rig):
    named = make_request(9, grammar=Grammar('start: <|im_start|> <[1000]> "7"'))
    spelled = formed(choice=["<|im_start|>"], sampling={"logit_bias": ((1, 100.0),)})
    first, second = rig.run(named, spelled)
    assert first.tokens()[:2] == [1, 1000]
    assert second.text() == b"<|im_start|>"
    assert 1 not in second.tokens()


def test_byte_fallback_and_unused_ids():
    pieces = [b"<s>", b"", *(bytes([byte]) for byte in range(256)), b"a", b" a", "é".encode()]
    trie = build_trie(Words(pieces, special=[0]))

    def allowed(regex, *tokens):
        matchers = Matchers(trie, StructuredOutputs(regex=regex).as_grammar().lark)
        (mask,) = matchers.answer(Ask(0, list(tokens), [])).masks
        bits = int.from_bytes(mask.bits, "little")
        return [piece for token, piece in enumerate(pieces) if bits >> token & 1]

    assert allowed("a|é") == [b"a", b"\xc3", b"a", "é".encode()]
    assert allowed("é", 2 + 0xC3) == [b"\xa9"]
    assert not {b"<s>", b"", b"\xff"} & set(allowed("(?s:.*)"))


def test_a_vacated_engine_holds_no_process_and_starts_them_again(rig):
    processes = {rig.forker, *children(rig.forker)}
    rig.engine.vacate()
    assert rig.forker not in children(os.getpid())
    wait_until(lambda: not any(map(alive, processes)))

    (answer,) = rig.run(formed(json={"type": "boolean"}))
    assert isinstance(json.loads(answer.text()), bool)
