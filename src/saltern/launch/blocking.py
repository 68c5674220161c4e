"""Runs coroutines for a caller that blocks."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def run_all(
    work: Callable[[_Item], Coroutine[None, None, _Result]], items: Sequence[_Item]
) -> list[_Result]:
    """Run `work` on all the items at once. An error or Ctrl-C cancels whatever is left.

    The loop has a thread of its own, since the caller's may already run one, as in a notebook.
    """

    async def gather() -> list[_Result]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(work(item)) for item in items]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        task = loop.create_task(gather())
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)
