"""Shows slow start-up work on standard error: a bar on a terminal, plain lines elsewhere."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from saltern.contracts.option_kinds import format_size
from saltern.contracts.progress import Advance

logger = logging.getLogger(__name__)

_LINES_PER_TASK = 4


def show_progress(label: str, total_bytes: int) -> AbstractContextManager[Advance]:
    if sys.stderr is not None and sys.stderr.isatty():
        return _bar(label, total_bytes)
    return _lines(label, total_bytes, lambda line: print(line, file=sys.stderr, flush=True))


def log_progress(label: str, total_bytes: int) -> AbstractContextManager[Advance]:
    return _lines(label, total_bytes, logger.info)


@contextmanager
def _bar(label: str, total_bytes: int) -> Iterator[Advance]:
    from rich import console, progress  # a start that has nothing to show does not pay for it

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=total_bytes)
        yield lambda done_bytes: bar.advance(task, done_bytes)


@contextmanager
def _lines(label: str, total_bytes: int, show: Callable[[str], None]) -> Iterator[Advance]:
    so_far_bytes = 0
    lines = 0

    def advance(done_bytes: int) -> None:
        nonlocal so_far_bytes, lines
        so_far_bytes += done_bytes
        due = min(so_far_bytes * _LINES_PER_TASK // max(total_bytes, 1), _LINES_PER_TASK)
        if due > lines:
            lines = due
            show(f"{label}: {100 * lines // _LINES_PER_TASK}%")

    show(f"{label} ({format_size(total_bytes)})")
    yield advance
