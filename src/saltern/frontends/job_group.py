"""The prompts of one call, which the engine takes whole or not at all."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace

from saltern.frontends.outputs import RequestOutput
from saltern.frontends.served import Job, ServedModel, Update
from saltern.frontends.tasks import all_of


class JobGroup:
    """The first job asks for a place in the queue. If it gets one, the rest follow unasked.

    They enter a few at a time, enough to fill the engine's slots twice: thousands at once would
    fill the queue, and have every other caller refused.
    """

    def __init__(self, model: ServedModel, jobs: Sequence[Job], *, admitted: bool = False) -> None:
        """With `admitted`, not even the first is refused."""
        self._model = model
        self._jobs = jobs
        self._admitted = asyncio.Event()
        if admitted:
            self._admitted.set()
        choices = min(job.request.n for job in jobs)
        self._window = asyncio.Semaphore(2 * model.info.max_num_seqs // choices + 1)

    async def run(self, number: int) -> AsyncGenerator[Update, None]:
        """`ServedModel.run` for one job. If any job fails, the caller must close the others."""
        job = self._jobs[number]
        if number:
            await self._admitted.wait()
        if self._admitted.is_set():
            job = replace(job, request=replace(job.request, admitted=True))
        async with self._window, aclosing(self._model.run(job)) as updates:
            accepted = await anext(updates)
            self._admitted.set()
            yield accepted
            async for update in updates:
                yield update

    async def complete(self) -> list[RequestOutput]:
        """The results in order. The first failure cancels the rest."""
        return await all_of(map(self._complete, range(len(self._jobs))))

    async def _complete(self, number: int) -> RequestOutput:
        async with aclosing(self.run(number)) as updates:
            output, _ = await anext(updates)
            async for _ in updates:
                pass
        return output
