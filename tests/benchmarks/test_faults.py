"""The fault benchmark, short and seeded."""

from benchmarks.faults import measure, serve_command
from benchmarks.shared.process import running


def test_streams_are_unchanged_by_kills_of_the_engine(tiny_model):
    with running(serve_command(str(tiny_model), clients=8, frontends=2)) as server:
        report = measure(server, streams=30, kills=5, clients=8, seed=1)
        load = server.ask("/load")

    assert report.wrong == []
    assert report.streams >= 30 and report.tokens > 500
    assert len(report.kills) == 5 and all(kill.open_streams for kill in report.kills)
    assert (load["running_requests"], load["queued_requests"], load["used_kv_blocks"]) == (0, 0, 0)
