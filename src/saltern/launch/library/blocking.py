"""Runs a coroutine for a caller that blocks."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

_Result = TypeVar("_Result")


def run_blocking(work: Coroutine[None, None, _Result]) -> _Result:
    """Ctrl-C cancels the work.

    The loop has a thread of its own, since the caller's may already run one, as in a notebook.
    """
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        task = loop.create_task(work)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
