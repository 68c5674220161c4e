"""The disk tier gives the same bits or a miss, and keeps to its bounds."""

import logging
import resource
import shutil
import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest

from saltern.contracts.errors import InvalidOption
from saltern.contracts.operating.cache_commands import Evict, GetUsage, Reset, Truncate
from saltern.contracts.tenancy import Namespace, Tenant
from tests.engine.rig import make_prompt, make_request
from tests.engine.targets import FAMILIES

pytestmark = pytest.mark.parity

A, B, C = (make_request(make_prompt(70, seed), max_tokens=2) for seed in range(3))  # 4 blocks each
SECRET = replace(A, cache_salt="hush-" * 200, tenant=Tenant("acme-corp"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def start(make_rig, folder):
    """Stop the last engine, and start another on its folder."""
    rigs = []

    def restart(**options):
        if rigs and not rigs[-1].runner.closed:
            rigs[-1].engine.close()
        rigs.append(make_rig(kv_disk=folder, **options))
        return rigs[-1]

    return restart


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING, "saltern")
    return lambda: [r.getMessage() for r in caplog.records if "KV disk" in r.getMessage()]


@pytest.fixture
def room_for(start, folder):
    """The size that holds so many blocks."""
    with pytest.raises(InvalidOption, match="cannot hold one block") as refusal:
        start(kv_disk_size=1)
    least = int(str(refusal.value).split()[-3])
    return lambda blocks: least + (blocks - 1) * (least - 3 * 4096)


def cached(rig, *requests):
    counts = []
    for request in requests:
        counts.append(rig.run(request)[0].prompt.cached_tokens)
        rig.settle()
    return counts


def call(rig, command):
    answer = Future()
    rig.engine.governor.obey(command, answer)
    return answer.result(30)


def usage(rig):
    return {each.namespace: each.blocks for each in call(rig, GetUsage())}


def blocks_in(folder):
    return sorted(folder.rglob("*.kv"))


def size_of(folder):
    return sum(
        max(p.stat().st_size, 512 * p.stat().st_blocks) for p in [folder, *folder.rglob("*")]
    )


def gate(rig, method):
    """Hold the disk's threads at one call of the runner. Return (reached, opened)."""
    reached, opened, real = threading.Event(), threading.Event(), vars(rig.runner)[method]

    def held(*arguments):
        reached.set()
        assert opened.wait(30)
        real(*arguments)

    setattr(rig.runner, method, held)
    return reached, opened


@pytest.mark.always("llama", "gpt_oss_mxfp4")
@pytest.mark.parity(*FAMILIES)
def test_blocks_outlive_memory_and_the_engine_with_the_same_bits(start, alone, warnings):
    rig = start(blocks=6)
    assert cached(rig, A, B, A) == [0, 0, 64]

    rig, requests = start(), [B, replace(B, n=3), replace(A, cache_salt="other"), A]
    loads, write = [], rig.runner.write_block
    rig.runner.write_block = lambda *arguments: (loads.append(1), write(*arguments))
    answers = rig.run(*requests)

    assert [answer.prompt.cached_tokens for answer in answers] == [64, 64, 0, 64]
    assert [a.exact() for a in answers] == [alone(r).exact() for r in requests]
    window_blocks = 2 * 3 if rig.runner.capacity.window else 0  # of 40 tokens before the 64th
    assert len(loads) == 8 + window_blocks and not warnings()


def test_the_folder_is_private_and_names_nobody(start, folder, monkeypatch, tmp_path):
    cached(start(), SECRET, B)
    for path in [folder, *folder.rglob("*")]:
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)
        data = str(path.relative_to(folder)).encode() + (
            b"" if path.is_dir() else path.read_bytes()
        )
        assert b"hush" not in data and b"acme" not in data
    assert len({path.stat().st_size for path in blocks_in(folder)}) == 2  # with a label, or none
    assert usage(start()) == {SECRET.namespace: 4, Namespace(): 4}

    monkeypatch.setenv("SALTERN_CACHE", str(tmp_path / "another key"))
    rig = start()
    assert (tmp_path / "another key" / "kv-disk.key").stat().st_mode & 0o777 == 0o600
    assert usage(rig) == {Namespace(): 4}
    assert cached(rig, SECRET) == [64]
    assert call(start(), Evict(SECRET.namespace)) == 4
    assert len(blocks_in(folder)) == 4


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[int(place * (len(data) - 1))] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "start": lambda path: flip(path, 0),
    "middle": lambda path: flip(path, 0.5),
    "end": lambda path: flip(path, 1),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path: path.write_bytes(b""),
    "removed": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("files", ["*.kv", "catalog"])
def test_damage_is_a_miss_and_one_line_and_heals(start, folder, alone, warnings, files, damage):
    rig = start()
    cached(rig, SECRET, B)
    rig.engine.close()
    for path in sorted(folder.rglob(files), reverse=True):
        DAMAGE[damage](path)

    answers = start().run(SECRET, B)

    assert sum(answer.prompt.cached_tokens for answer in answers) < 128
    assert [a.exact() for a in answers] == [alone(r).exact() for r in (SECRET, B)]
    assert cached(start(), SECRET, B) == [64, 64]
    assert len(warnings()) == 1


def test_sound_files_under_the_wrong_names_are_not_used(start, folder, alone):
    cached(start(), A)
    rig, paths = start(), sorted(blocks_in(folder), key=lambda path: path.stat().st_size)[:3]
    for path, data in zip(paths, [paths[i].read_bytes() for i in (1, 2, 0)], strict=True):
        path.write_bytes(data)

    (answer,) = rig.run(A)

    assert (answer.prompt.cached_tokens, answer.exact()) == (16, alone(A).exact())


def test_another_models_blocks_are_unused_and_give_way(start, folder, room_for, warnings):
    cached(start(block_size=32), A)
    (theirs,) = folder.iterdir()
    mine = [folder / "notes.kv", theirs / "notes", folder / ("0" * 64 + ".kv")]
    for path in mine:
        path.touch()

    assert cached(start(), A) == [0] and len(warnings()) == 1
    assert cached(start(block_size=32), A) == [64]
    assert cached(start(kv_disk_size=room_for(8)), B) == [0]

    assert list(theirs.iterdir()) == [theirs / "notes"] and all(path.exists() for path in mine)


def test_the_least_recently_used_leaves_go_first_across_restarts(start, folder, room_for):
    size = room_for(10)
    assert cached(start(kv_disk_size=size), A, B, A) == [0, 0, 64]
    cached(start(kv_disk_size=size), C)
    assert len(blocks_in(folder)) == 10 and size_of(folder) <= size
    assert cached(start(kv_disk_size=size), A, C, B) == [64, 64, 32]

    assert cached(start(kv_disk_size=room_for(3)), B) == [48]
    assert len(blocks_in(folder)) == 3 and size_of(folder) <= room_for(3)
    assert cached(start(), B) == [48]


def test_a_tenant_keeps_to_its_share(start, folder, room_for):
    rig, half = start(kv_disk_size=room_for(12)), Tenant("t", max_cache_share=0.5)
    cached(rig, A, *(replace(request, tenant=half) for request in (A, B, C)))
    rig = start()
    assert usage(rig) == {Namespace(): 4, Namespace(tenant="t"): 6}

    cached(rig, replace(A, tenant=Tenant("t", max_cache_share=0)))
    assert usage(rig) == {Namespace(): 4} and len(blocks_in(folder)) == 4


def test_dropped_blocks_are_gone_when_the_answer_comes(start, folder):
    cached(start(block_size=32), SECRET)
    cached(start(), SECRET, B, C)
    rig = start()

    assert call(rig, Evict(SECRET.namespace)) == 4 and len(blocks_in(folder)) == 8
    (catalog,) = folder.rglob("catalog")
    assert A.prompt[0].to_bytes(4, "little") not in catalog.read_bytes()
    assert call(rig, Truncate(Namespace(), (B.prompt,), (16,))) == 3 and len(blocks_in(folder)) == 5
    rig = start()
    assert cached(rig, SECRET, B, C) == [0, 16, 64]
    assert call(rig, Reset()) == 12 and not blocks_in(folder) and not any(catalog.read_bytes())


def test_a_full_disk_is_one_line_and_writing_resumes(start, folder, warnings):
    rig, limits = start(blocks=6), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        counts = cached(rig, A, B, C, C)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert counts == [0, 0, 0, 64] and not blocks_in(folder)
    assert cached(rig, C) == cached(start(), C) == [64]
    assert len(warnings()) == 1


def test_a_removed_folder_is_one_line_and_is_made_again(start, folder, warnings):
    cached(start(), A, B)
    rig = start()
    shutil.rmtree(folder)

    assert cached(rig, A, C) == [0, 0]
    assert usage(rig) == {Namespace(): 8}
    assert cached(start(), A, B, C) == [64, 0, 64] and len(warnings()) == 1


def test_a_block_that_is_reused_before_it_is_copied_is_not_written(start, alone):
    rig = start(blocks=5)
    reached, opened = gate(rig, "read_block")
    rig.run(A)
    assert reached.wait(30)
    rig.run(B)
    opened.set()

    answers = start().run(A, B)

    assert [answer.prompt.cached_tokens for answer in answers] == [0, 64]
    assert [a.exact() for a in answers] == [alone(r).exact() for r in (A, B)]


def test_streams_go_on_during_a_load(start, alone):
    cached(start(), A)
    rig = start()
    _, opened = gate(rig, "write_block")
    stream = rig.add(make_request(5, max_tokens=20))
    reader = rig.add(A)
    rig.step(25)
    assert stream.finished and not rig.answers[reader].deltas

    opened.set()
    rig.drain()
    assert rig.answers[reader].exact() == alone(A).exact()
    assert rig.answers[reader].prompt.cached_tokens == 64


@pytest.mark.parametrize("event", ["abort", "evict", "urgent", "tenant"])
def test_an_interrupted_load_leaks_nothing(start, alone, event):
    other = replace(B, tenant=Tenant("t")) if event == "tenant" else replace(B, priority=-1)
    cached(start(), A, other)
    rig = start(blocks=6)
    _, opened = gate(rig, "write_block")
    reader = rig.add(A)
    rig.step()
    assert rig.engine.load().used_kv_blocks == 5
    if event == "evict":
        assert call(rig, Evict(Namespace())) == 8
    opened.set()
    if event == "abort":
        rig.engine.abort(reader)

    (answer,) = rig.run(other)

    assert answer.exact() == alone(other).exact()
    assert answer.prompt.cached_tokens == (0 if event == "evict" else 64)
    assert event == "abort" or rig.answers[reader].exact() == alone(A).exact()


def test_a_folder_serves_one_engine_at_a_time(start, make_rig, folder):
    start()
    with pytest.raises(InvalidOption, match="another engine is using it"):
        make_rig(kv_disk=folder)
