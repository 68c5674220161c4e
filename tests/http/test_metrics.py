"""/metrics, read with Prometheus's own parser."""

import dataclasses
import os
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from saltern.contracts.state.board import Board
from tests.http.serving import COMPLETIONS, NAME, serve, wait_until


def families(server):
    response = server.http.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    return list(text_string_to_metric_families(response.text))


def scrape(server, name=NAME):
    values = {}
    for sample in (sample for family in families(server) for sample in family.samples):
        assert sample.labels.pop("model_name") == name
        values[" ".join([sample.name.removeprefix("saltern_"), *sample.labels.values()])] = (
            sample.value
        )
    return values


def test_metrics_agree_with_usage_on_every_frontend(server, tiny_served):
    ask = {"prompt": list(range(700, 740)), "n": 2, "max_tokens": 5, "ignore_eos": True}
    with serve(tiny_served) as other:
        before = scrape(server)
        usages = [each.reply(COMPLETIONS, **ask)["usage"] for each in (server, other)]
        wait_until(server.is_idle)
        after = scrape(server)
        assert scrape(other) == after
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached > 0
    expected = {
        "prompt_tokens_total": 80,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": cached,
        "generation_tokens_total": 20,
        "request_success_total length": 4,
        "request_success_total stop": 0,
        "request_queue_time_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 16,
        "e2e_request_latency_seconds_count": 2,
        "request_prompt_tokens_sum": 80,
        "request_prompt_tokens_bucket 20.0": 0,
        "request_prompt_tokens_bucket 50.0": 2,
        "request_prompt_tokens_bucket +Inf": 2,
        "request_generation_tokens_sum": 20,
    }
    assert {name: after[name] - before[name] for name in expected} == expected
    assert after["kv_cache_cached_blocks"] == server.http.get("/load").json()["cached_kv_blocks"]
    assert (after["engine_up"], after["num_requests_running"]) == (1, 0)


def test_process_facts_come_from_the_monitor(tiny_served):
    board, name = Board(), 'a "model"\\\n# HELP x'
    board.update(phase="ready", engine_pid=7, frontend_pids=(1, os.getpid()), engine_restarts=3)
    board.set_capacity(total_blocks=8, block_size=16)
    board.set_open_requests(5)
    board.set_usage(running_requests=1, used_blocks=2, cached_blocks=3)
    with serve(dataclasses.replace(tiny_served, name=name, monitor=board)) as server:
        info, values = server.http.get("/server_info").json(), scrape(server, name)
        assert (info["engine_pid"], info["frontend_pids"]) == (7, [1, os.getpid()])
        assert info["engine_restarts"] == values["engine_restarts_total"] == 3
        assert (values["num_requests_waiting"], values["kv_cache_usage_perc"]) == (4, 0.25)
        board.record_death("killed", "SIGKILL")
        assert server.http.get("/server_info").json()["engine_pid"] is None
        assert scrape(server, name)["engine_up"] == 0


def test_the_manual_lists_every_metric(server):
    manual = (Path(__file__).parents[2] / "docs/reference/monitoring.md").read_text()
    served = {family.name + "_total" * (family.type == "counter") for family in families(server)}
    assert set(re.findall(r"^\| `(saltern_\w+)`", manual, re.MULTILINE)) == served
