"""The encoder runs between steps, once for a tile, and changes no answer."""

import random
from concurrent.futures import Future
from dataclasses import replace
from itertools import pairwise

import pytest

from saltern.contracts.errors import InvalidRequest, Overloaded
from saltern.contracts.media import Media, MediaShape, Tile
from saltern.contracts.operating.cache_commands import Evict, Reset
from saltern.contracts.state.board import Board
from saltern.contracts.tenancy import Namespace, Tenant
from saltern.engine.media import feed
from saltern.engine.scheduling.queue_bound import QueueBound
from saltern.engine.scheduling.timing import LONGEST_PAUSE
from tests.engine.clock import sixteen_bit
from tests.engine.onlooker import SHAPE, SeeingRig, first_logprob, showing
from tests.engine.script import scripted_rig

SOUND = MediaShape(modalities=("audio",), tile_bytes=8, tile_tokens=1536, leads=True)


def of(tenant, request):
    return replace(request, tenant=Tenant(tenant))


def cached(rig, request, shape=SHAPE):
    (answer,) = rig.run(request)
    assert answer.deltas[0].scores[0].logprob == first_logprob(request, shape)
    return answer.prompt.cached_tokens


def test_a_second_question_skips_the_encoder_and_another_image_never_matches():
    rig = SeeingRig()
    assert (cached(rig, showing(35, "abc", 30, uuid="u")), rig.encoded) == (0, "abc")
    assert (cached(rig, showing(35, "abc", 31, uuid="v")), rig.encoded) == (96, "")
    assert (cached(rig, showing(35, "abd", 30, uuid="u")), rig.encoded) == (32, "d")
    assert (cached(rig, showing(35, "xyz", 30, uuid="u")), rig.encoded) == (32, "xyz")
    assert (cached(rig, showing(35, "abc", 30)), rig.encoded) == (112, "")
    assert cached(rig, replace(showing(35, "abc", 30), media=())) == 32
    first = showing(35, "abc", 30)
    for other in (of("t", first), replace(first, cache_salt="s")):
        assert (cached(rig, other), rig.encoded) == (0, "abc")
    assert (cached(rig, replace(first, bypass_prefix_cache=True)), rig.encoded) == (0, "abc")


def test_the_place_of_a_tile_is_part_of_the_key():
    rig, request = SeeingRig(), showing(2, "ab", 30)
    a, b = request.media[0].tiles
    for tiles in ((a, b), (replace(a, start=1), b), (a, replace(b, start=24))):
        assert cached(rig, replace(request, media=(Media(modality="image", tiles=tiles),))) == 0


def test_rows_are_dropped_with_their_namespace_and_last_tiles_outlast_others(monkeypatch):
    monkeypatch.setattr(feed, "RECENT_BYTES", 2 * 4 * SHAPE.tile_tokens)
    rig = SeeingRig(max_num_batched_tokens=32, max_num_seqs=4)
    rig.run(showing("abc", 5), showing("defghijklm", 5))
    assert rig.encoded and (cached(rig, showing("abc", 6)), rig.encoded) == (48, "")
    for command, again in ((Evict(Namespace(tenant="t")), ""), (Evict(Namespace()), "c")):
        rig.engine.obey(command, Future())
        rig.run(showing("c", 5))
        assert rig.encoded == again
    rig.engine.obey(Reset(), Future())
    for length, letter in enumerate("cxyc"):
        rig.run(showing(length, letter, 5))
    assert rig.encoded == "cxyc"  # two others have pushed it out


@pytest.mark.parametrize("caching", [True, False])
def test_requests_that_wait_together_share_a_tile(caching):
    rig = SeeingRig(enable_prefix_caching=caching)
    rig.run(showing(3, "aab", 9, n=3), showing(5, "ba", 9))
    assert sorted(rig.encoded) == ["a", "b"]
    rig.run(showing(4, "a", 9))
    assert rig.encoded == ("" if caching else "a")


def test_a_burst_of_questions_about_one_image_computes_it_once():
    rig = SeeingRig(max_num_batched_tokens=64, max_num_seqs=8)
    answers = rig.run(*(showing(35, "abcdefgh", length) for length in range(5, 10)))
    assert rig.encoded == "abcdefgh"
    assert [each.prompt.cached_tokens for each in answers] == [0, *[192] * 4]


@pytest.mark.parametrize("seed", range(6))
def test_answers_hold_under_chunks_preemption_drafts_aborts_and_resuming(seed):
    chance, window = random.Random(seed), 24 if seed % 3 == 2 else None
    small = {"blocks": 20, "max_num_batched_tokens": chance.choice((8, 48)), "max_num_seqs": 4}
    rig = SeeingRig(window=window, speculative="ngram", enable_prefix_caching=seed != 3, **small)
    requests = [
        of(
            chance.choice("st"),
            showing(
                *chance.choices((3, 16, "a", "ab", "cab", "d"), k=4),
                gap=chance.randint(0, 1),
                n=chance.choice((1, 3)),
                max_tokens=40,
                prompt_logprobs=chance.choice((None, None, 1)),
            ),
        )
        for _ in range(16)
    ]
    groups = []
    for request in requests:
        groups.append(rig.add(request))
        rig.step(chance.randint(0, 12))
        if chance.random() < 0.4:  # as after a restart, with the same answer to go on
            old = groups[-1]
            if rest := rig.answers[old].resumed(request, suspect=chance.random() < 0.5):
                rig.engine.abort(old)
                groups[-1] = rig.add(rest)
                rig.answers[groups[-1]] = rig.answers[old]
    rig.drain()
    assert rig.engine.board.statistics().preemptions
    for request, group in zip(requests, groups, strict=True):
        answer = rig.answers[group]
        assert answer.of(0)[0].scores[0].logprob == first_logprob(request)
        assert answer.exact() == SeeingRig().run(request)[0].exact()


def test_streams_flow_and_a_short_prompt_overtakes_while_the_encoder_has_most_of_the_time():
    rig = SeeingRig(step_ms=sixteen_bit, stage_ms=30, max_num_batched_tokens=64, max_num_seqs=4)
    rig.encoder.stages = 40
    rig.add(showing(5, max_tokens=400))
    rig.step(20)
    times_s = []
    rig.runner.before_step = lambda: times_s.append(rig.clock())
    image = rig.add(showing(35, "abcdef", 5, max_tokens=1))
    rig.step(2)
    text = rig.add(showing(35, 6, max_tokens=1))
    while not image.finished:
        rig.step()
    assert rig.answers[text].last_step < 30
    assert max(b - a for a, b in pairwise(times_s)) < 2 * LONGEST_PAUSE * 0.016
    assert times_s[-1] - times_s[0] < 1.5 * 6 * 40 * 0.030


def test_tenants_take_turns_at_the_encoder_and_a_prompt_holds_few_rows():
    rig, held = SeeingRig(max_num_batched_tokens=64, max_num_seqs=4), []
    heavy = rig.add(of("heavy", showing("abcdefghijkl", 5)))
    rig.add(of("heavy", showing("mno", 1)))
    rig.step(3)
    rig.add(of("light", showing("XY", 5)))
    rig.runner.before_step = lambda: held.extend(len(each.rows) for each in heavy.running)
    rig.drain()
    order = rig.encoded
    assert (order.index("X"), order.index("Y")) == (1, 3)
    assert 0 < max(held) <= 4


def test_a_stage_beats_and_blames_only_those_that_wait_for_its_tile():
    board, seen = Board(), []
    rig = SeeingRig(board=board, hang_timeout_s=1.0)
    stream, image = rig.add(showing(5, max_tokens=100)), rig.add(showing("a", 5))
    rig.encoder.on_stage = lambda: seen.append((board.heartbeat(), board.load().running_requests))
    rig.step(2)
    assert seen and not seen[0][0].overdue and seen[0][1] == 2
    rig.engine.abort(image)
    count = len(seen)
    rig.step(3)
    assert len(seen) == count and not stream.finished
    poison = rig.add(showing("b", 5))
    rig.encoder.on_stage = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        rig.step(5)
    assert board.record_death("killed", "").keys == (poison.request.key,)


def test_leading_placeholders_take_whole_steps_beside_streams():
    rig = SeeingRig(SOUND, blocks=256, max_positions=1984, step_ms=sixteen_bit)
    first, second = (showing(tile, 4, shape=SOUND, gap=0, max_tokens=60) for tile in "ab")
    rig.add(first)
    rig.step(20)
    before = len(rig.runner.steps)
    assert cached(rig, second, SOUND) == 0
    chunks = [b - a for step in rig.runner.steps[before:] for a, b in step if a < 1536]
    assert chunks[:6] == [255] * 6 and len(chunks) == 7
    assert rig.encoded == "ab"
    assert (cached(rig, showing("b", 9, shape=SOUND, gap=0), SOUND), rig.encoded) == (1536, "")


def tiled(*starts, data=bytes(8), **fields):
    tiles = tuple(Tile(start=start, data=data) for start in starts)
    return Media(**{"modality": "image", "tiles": tiles} | fields)


@pytest.mark.parametrize(
    ("media", "words"),
    [
        ([tiled(0, data=bytes(9))], "must have 8 bytes"),
        ([tiled(-1)], "starts at -1"),
        ([tiled(31)], "starts at 31"),
        ([tiled(0, 19)], r"Tile 1 of media\[0\]"),
        ([tiled(30), tiled(0)], r"Tile 0 of media\[1\]"),
        ([tiled()], "no tiles"),
        ([tiled(0, modality="audio")], "takes image and video"),
        ([tiled(0, uuid="u" * 1025)], "uuid"),
        ([tiled(0, uuid="\N{FLAMINGO}" * 257)], "1 to 1024 bytes"),
        ([tiled(0, uuid="\ud83e")], "of UTF-8"),
    ],
)
def test_tiles_that_do_not_fit_are_refused(media, words):
    with pytest.raises(InvalidRequest, match=words):
        SeeingRig().add(replace(showing(50), media=tuple(media)))


def test_a_model_refuses_media_that_it_lacks_and_prompts_without_those_that_it_needs():
    with pytest.raises(InvalidRequest, match="only text"):
        scripted_rig().add(showing("a", 5))
    rig = SeeingRig(SOUND, blocks=256, max_positions=4000)
    for parts in ((1600,), ("a",), (1, "a", 4), ("aa", 4)):
        with pytest.raises(InvalidRequest, match="one tile of audio"):
            rig.add(showing(*parts, shape=SOUND, gap=0))
    with pytest.raises(InvalidRequest, match="prompt_logprobs"):
        rig.add(showing("a", 4, shape=SOUND, prompt_logprobs=0))


def test_the_tiles_of_open_requests_are_bounded_by_tenant():
    engine, bound = SeeingRig().engine, QueueBound(100, Board(), max_tile_bytes=4 * 16)

    def fill(tenant):
        groups = []
        with pytest.raises(Overloaded, match="decoded media"):
            for _ in range(10):
                group = engine.prepare(of(tenant, showing("ab", 5)))
                bound.check(group, 4, 0)
                bound.enter(group)
                groups.append(group)
        return groups

    filled = [fill(tenant) for tenant in "abcd"]
    assert list(map(len, filled)) == [4, 2, 2, 0]
    bound.check(engine.prepare(showing(5)), 4, 0)
    for group in (group for groups in filled for group in groups):
        bound.leave(group)
    bound.check(engine.prepare(showing("abcdefghi", 5)), 4, 0)  # or it could never be served
    assert len(fill("d")) == 4
