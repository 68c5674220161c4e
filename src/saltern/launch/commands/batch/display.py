"""Shows how far a batch is on standard error: a bar on a terminal, plain lines elsewhere."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

from rich import console, progress, table

from saltern.frontends.batch_files.results import Tally
from saltern.frontends.served import ServedModel

_BAR_EVERY_S = 0.5
_LINE_EVERY_S = 10


def say(text: str) -> None:
    """It may quote a file, which must not steer the terminal. A lost reader stops no batch."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    with suppress(OSError):
        print(shown, file=sys.stderr, flush=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Pace:
    """Of this run, from the moment that the model has loaded."""

    def __init__(self, model: ServedModel, tally: Tally) -> None:
        self._model, self._tally = model, tally
        self._started_s, self._done_at_start = time.monotonic(), tally.done
        self._generates = model.encoder is None

    async def show(self) -> None:
        """Until it is cancelled."""
        screen = console.Console(stderr=True)
        if sys.stderr is not None and sys.stderr.isatty() and screen.is_interactive:
            with _bar(screen, self._tally) as draw, _logging_above():
                while True:
                    draw(self._status())
                    await asyncio.sleep(_BAR_EVERY_S)
        while True:
            await asyncio.sleep(_LINE_EVERY_S)
            say(self._status())

    def summary(self) -> str:
        totals = self._model.monitor.statistics()
        tokens = counted(totals.prompt_tokens, "prompt token")
        if self._generates:
            tokens += (
                f" ({totals.cached_prompt_tokens:,} cached), {totals.output_tokens:,} generated"
            )
        requests = counted(self._tally.done - self._done_at_start, "request")
        return f"Ran {requests} in {self._elapsed_s():.2f} s: {tokens}, {self._speed()}."

    def _status(self) -> str:
        tally = self._tally
        parts = [f"{tally.done:,}/{tally.total:,}", counted(tally.errors, "error"), self._speed()]
        if done := tally.done - self._done_at_start:
            left_s = self._elapsed_s() * (tally.total - tally.done) / done
            parts.append(f"{timedelta(seconds=round(left_s))} left")
        return ", ".join(parts)

    def _speed(self) -> str:
        totals = self._model.monitor.statistics()
        tokens = totals.output_tokens if self._generates else totals.prompt_tokens
        return f"{tokens / self._elapsed_s():,.0f} tokens/s"

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._started_s


@contextmanager
def _bar(screen: console.Console, tally: Tally) -> Iterator[Callable[[str], None]]:
    with progress.Progress(
        progress.BarColumn(bar_width=None, table_column=table.Column(ratio=1)),
        progress.TextColumn("{task.description}", markup=False),
        console=screen,
        auto_refresh=False,
        expand=True,
        transient=True,  # the summary takes its place
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=tally.total, completed=tally.done)
        yield lambda status: bar.update(
            task, completed=tally.done, description=status, refresh=True
        )


@contextmanager
def _logging_above() -> Iterator[None]:
    """A bar replaces `sys.stderr` with a stream that prints above it. Handlers hold the old one."""
    with ExitStack() as undo:
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.StreamHandler):
                undo.callback(handler.setStream, handler.stream)
                handler.setStream(sys.stderr)
        yield
