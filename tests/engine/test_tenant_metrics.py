"""Each tenant's figures, from the engine through the board to Prometheus's text."""

import re
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client.exposition import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from saltern.contracts.errors import Overloaded
from saltern.contracts.limits import MAX_TENANT_CHARACTERS, MAX_TENANTS
from saltern.contracts.state.board import Board
from saltern.contracts.tenancy import Tenant
from saltern.engine.thread import EngineThread
from saltern.frontends.metrics import EngineCollector
from tests.engine.script import plain_request, scripted_rig

ODD = 'a "b"\\\n# HELP \0 é'


def ask(name, prompt, **options):
    return replace(plain_request(prompt, **options), tenant=Tenant(name))


def families(board, **only):
    text = generate_latest(EngineCollector(board, "model", **only)).decode()
    return list(text_string_to_metric_families(text))


def scrape(board, tenant):
    samples = [sample for family in families(board, tenant=tenant) for sample in family.samples]
    assert all(sample.labels["tenant"] == tenant for sample in samples)
    return {sample.name.removeprefix("saltern_tenant_"): sample.value for sample in samples}


def test_a_tenant_sees_its_own_figures_across_a_restart(tmp_path):
    reader = Board.create(tmp_path / "board")
    for _ in range(2):
        reader.record_death("killed", "SIGKILL")
        assert not scrape(reader, ODD).get("kv_cache_cached_blocks")
        rig = scripted_rig(board=Board(tmp_path / "board"))
        for name in (ODD, "other", ODD):
            rig.run(ask(name, 40, n=2, max_tokens=3))
        rig.engine.post_usage()

    expected = {
        "kv_cache_cached_blocks": 2,
        "requests_finished_total": 4,
        "prompt_tokens_total": 160,
        "prefix_cache_hits_total": 64,
        "generation_tokens_total": 24,
        "time_to_first_token_seconds_count": 4,
    }
    assert expected.items() <= scrape(reader, ODD).items()
    assert scrape(reader, "other")["prefix_cache_hits_total"] == 0
    assert scrape(reader, "unseen") == {}
    everyone = {s.labels.get("tenant") for family in families(reader) for s in family.samples}
    assert everyone == {ODD, "other", None}


def test_running_waiting_and_refused_requests_are_counted_for_their_tenant():
    rig, entered, gate = scripted_rig(max_num_seqs=1), threading.Event(), threading.Event()
    rig.runner.before_step = lambda: (entered.set(), gate.wait(30))
    rig.runner.runner.close = lambda: None
    thread, board = EngineThread(rig.engine, max_queued_requests=2), rig.engine.board
    thread.submit(ask("flood", 5), lambda news: None, 0)
    entered.wait(30)

    with pytest.raises(Overloaded):
        for stream in range(1, 9):
            thread.submit(ask("flood", 5), lambda news: None, stream)
    thread.submit(ask("light", 5), lambda news: None, 9)
    seen = [scrape(board, name) for name in ("flood", "light")]
    thread.stop()
    gate.set()
    thread.wait()

    names = ("num_requests_running", "num_requests_waiting", "requests_refused_total")
    assert [[each[name] for name in names] for each in seen] == [[1, 2, 1], [0, 1, 0]]
    assert scrape(board, "flood")["num_requests_running"] == 0


def test_an_idle_tenants_blocks_fall_when_another_takes_them():
    rig = scripted_rig(blocks=8)
    for name, length in (("idle", 100), ("other", 120)):
        rig.run(ask(name, length, max_tokens=1))
        rig.engine.post_usage()

    tenants = rig.engine.board.statistics().tenants

    assert (tenants["idle"].cached_blocks, tenants["other"].cached_blocks) == (0, 7)


def test_rows_take_space_only_when_used_and_stop_at_the_limit(tmp_path, caplog):
    board = Board.create(path := tmp_path / "board")
    unused = path.stat().st_blocks
    names = [f"{i:04}".ljust(MAX_TENANT_CHARACTERS, "🧂") for i in range(MAX_TENANTS + 2)]

    for number, name in enumerate(names):
        board.tenants.count(name, "output_tokens", number)

    tenants = Board(path).statistics().tenants
    assert list(tenants) == names[:MAX_TENANTS]
    assert tenants[names[MAX_TENANTS - 1]].output_tokens == MAX_TENANTS - 1
    assert len(caplog.records) == 1
    assert path.stat().st_blocks > 1.5 * unused


def test_a_tenant_gets_no_row_when_the_file_cannot_grow(tmp_path, caplog):
    board = Board.create(path := tmp_path / "board")
    path.unlink()

    board.tenants.count("a", "output_tokens")

    assert not board.statistics().tenants
    assert "no metrics of their own" in caplog.text


def test_the_manual_lists_every_tenant_metric():
    board = Board()
    board.tenants.count("a", "output_tokens")
    manual = (Path(__file__).parents[2] / "docs/reference/monitoring.md").read_text()

    served = {f.name + "_total" * (f.type == "counter") for f in families(board, tenant="a")}

    assert served == set(re.findall(r"`(saltern_tenant_\w+)`", manual))
