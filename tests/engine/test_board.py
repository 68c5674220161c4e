"""The board, as separate processes see it."""

import subprocess
import sys

import pytest

from saltern.contracts.state.board import Board
from saltern.contracts.state.monitor import Processes

WRITER = """
import itertools, pathlib, sys
from saltern.contracts.state.board import Board
board = Board(pathlib.Path(sys.argv[1]))
board.beat(60, [7, 2**63 - 1])
board.set_open_requests(3)
for number in itertools.count(1):
    board.count("output_tokens")
    board.update(engine_restarts=number, detail=str(number) * (number % 100))
"""


@pytest.fixture
def board(tmp_path):
    return Board.create(tmp_path / "board")


def test_a_reader_sees_whole_facts_and_keeps_them_when_the_writer_is_killed(board, tmp_path):
    seen = set()
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "board"]) as writer:
        try:
            while len(seen) < 50:
                assert writer.poll() is None
                facts = board.processes()
                assert facts.detail == str(facts.engine_restarts) * (facts.engine_restarts % 100)
                assert facts.engine_restarts >= max(seen, default=0)
                seen.add(facts.engine_restarts)
        finally:
            writer.kill()
    assert board.load().queued_requests == 3

    death = board.record_death("killed", "SIGKILL")

    reader = Board(tmp_path / "board")
    assert (death.number, death.keys) == (1, (7, 2**63 - 1))
    assert reader.processes().deaths == (death,)
    assert reader.statistics().output_tokens >= max(seen)
    assert (reader.heartbeat(), reader.load().queued_requests) == (None, 3)
    assert (tmp_path / "board").stat().st_mode & 0o777 == 0o600


def test_health_follows_the_phase_the_heartbeat_and_draining(board):
    assert board.processes() == Processes()
    assert "loading" in board.health().detail
    board.update(phase="ready")
    board.beat(600)
    assert board.health().ok
    board.beat(-1)
    assert "stuck" in board.health().detail
    board.record_death("hang", "it hung")
    assert "restarting: it hung" in board.health().detail
    board.update(phase="ready")
    assert board.health().ok
    board.update(draining=True)
    assert "draining" in board.health().detail


def test_its_file_needs_no_more_disk_later(tmp_path):
    """A tenant's row does, and asks for it before it is written."""
    board = Board.create(path := tmp_path / "full")
    blocks = path.stat().st_blocks

    board.beat(1.0, range(4096))
    for _ in range(2):
        board.update(frontend_pids=tuple(range(100_000)))

    assert path.stat().st_blocks == blocks


def test_the_first_fatal_error_stays(board):
    board.update(phase="fatal", detail="first")

    board.update(phase="fatal", detail="second")
    board.record_death("crash", "SIGSEGV")
    board.update(phase="ready")

    assert (board.processes().phase, board.health().detail) == ("fatal", "first")


def test_the_largest_facts_fit_and_the_latest_deaths_are_kept(board):
    for _ in range(10):
        board.beat(1, range(2**63 - 5000, 2**63))
        board.record_death("crash", "\N{FLAMINGO}" * 10_000)

    assert [death.number for death in board.processes().deaths] == list(range(3, 11))


def test_a_value_on_a_bound_falls_in_that_bucket(board):
    for value in (0, 1, 2, 3, 10**9):
        board.observe("prompt_length", value)

    lengths = board.statistics().prompt_length

    assert lengths.bounds[:3] == (1, 2, 5)
    assert lengths.counts == (2, 1, 1, *[0] * (len(lengths.bounds) - 3), 1)
    assert sum(board.statistics().output_length.counts) == 0
