"""A batch's progress at a terminal."""

import asyncio
import io
import logging

import pytest

from saltern.frontends.batch_files.results import Tally
from saltern.frontends.tasks import running
from saltern.launch.commands.batch.display import Pace


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("kind", "before_the_log"), [("xterm", "\r\x1b[2K"), ("dumb", "/s\n")])
def test_progress_and_the_log_have_lines_of_their_own(served, monkeypatch, kind, before_the_log):
    terminal = Terminal()
    monkeypatch.setenv("TERM", kind)
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(logging.getLogger(), "handlers", [logging.StreamHandler(terminal)])
    monkeypatch.setattr("saltern.launch.commands.batch.display._LINE_EVERY_S", 0)

    async def watch():
        async with running([Pace(served, Tally(9)).show()]):
            for _ in range(5):
                await asyncio.sleep(0)
            logging.getLogger("saltern").warning("Restarting [the] engine.")

    asyncio.run(watch())
    assert "0/9, 0 errors" in terminal.getvalue()
    assert before_the_log + "Restarting [the] engine.\n" in terminal.getvalue()
