"""One engine behind a router, and the task that follows its cache, health and load."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Literal

from saltern.contracts.adapters import Adapter, stamp
from saltern.contracts.client import Load
from saltern.contracts.errors import SalternError
from saltern.contracts.handoff import Role
from saltern.contracts.kv_events import Created, EventPage
from saltern.contracts.operating.nodes import NodeStatus
from saltern.transport.remote.client import Description, RemoteEngine
from saltern.transport.routing.index import CacheView
from saltern.transport.routing.placement import Account

logger = logging.getLogger(__name__)

NodeState = Literal["up", "down", "refused"]
"""A refused engine answers, but is not of the model, fingerprint or role that is needed."""

_POLL_S = 1.0
_RETRY_S = 0.25
_BLOCKS_AT_ONCE = 2048  # of a snapshot, between two turns of the event loop


class Node:
    def __init__(self, engine: RemoteEngine, role: Role, changed: Callable[[], None]) -> None:
        """`changed` is called whenever its description or its trouble has."""
        self.engine = engine
        self.address = engine.address
        self.asked_role = role
        self.description: Description | None = None  # the last, even while it is down
        self.trouble = "It has not answered yet."  # empty while it works
        self.refusal = ""  # why the fleet cannot use it
        self.account = Account()
        self.load: Load | None = None
        self.requests = self.failures = 0
        self.tried = asyncio.Event()
        self._changed = changed
        self._following = False  # its events

    @property
    def role(self) -> Role:
        if self.description is None:
            return self.asked_role
        return self.description.role

    @property
    def extended(self) -> bool:
        return self.description is not None and self.description.extended

    @property
    def state(self) -> NodeState:
        return "down" if self.trouble else "refused" if self.refusal else "up"

    def lists(self, adapter: Adapter) -> bool:
        """Whether it has these weights, under any name."""
        listing = self.description.adapters if self.description else ()
        return any(each.adapter.digest == adapter.digest for each in listing)

    def status(self) -> NodeStatus:
        known = self.description
        return NodeStatus(
            address=self.address,
            role=self.role,
            up=self.state == "up",
            detail=self.trouble or self.refusal,
            model=known.model if known else "",
            fingerprint=known.info.fingerprint if known else "",
            unfinished=self.account.requests,
            cached_blocks=len(self.account.cache),
            requests=self.requests,
            failures=self.failures,
            load=self.load,
        )

    def set_trouble(self, trouble: str) -> None:
        """The next good health check clears it."""
        if trouble != self.trouble:
            self.trouble = trouble
            self._changed()

    async def until_up(self, timeout_s: float) -> None:
        """Or until the time has passed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self.trouble:
                    await asyncio.sleep(0.01)

    async def describe(self) -> Description:
        """Ask again, since its weights can be updated. Raises SalternError."""
        description = await self.engine.describe()
        if description != self.description:
            self.description = description
            self.account.slots = description.info.max_num_seqs
            self._changed()
        return description

    async def read_load(self) -> Load | None:
        before = self.account.requests
        try:
            self.load = load = await self.engine.load()
        except SalternError:
            return None
        own = max(before, self.account.requests)
        self.account.other_requests = max(0, load.running_requests + load.queued_requests - own)
        return load

    async def watch(self) -> None:
        """Runs until it is cancelled, and dials again after each loss."""
        while True:
            poller = asyncio.create_task(self._poll())
            try:
                await self._follow()
            except SalternError as error:
                trouble = str(error)
            except Exception as error:  # or the engine would never be tried again
                logger.exception("Following the engine %s has failed.", self.address)
                trouble = f"Following it has failed with {type(error).__name__}."
            finally:
                poller.cancel()
            self._following, self.load, self.account.cache = False, None, CacheView(0)
            self.set_trouble(trouble)
            self._note_tried()
            await asyncio.sleep(_RETRY_S)

    async def _follow(self) -> None:
        async with aclosing(self.engine.events()) as pages:
            async for page in pages:
                if not self._following or any(type(e.data) is Created for e in page.events):
                    self.account.cache = CacheView((await self.describe()).info.block_size)
                await self._apply(page)
                if not self._following:
                    await self._check()
                    self._following = True
                    self._note_tried()

    async def _apply(self, page: EventPage) -> None:
        cache, blocks = self.account.cache, 0
        for event in page.events:
            cache.apply(event.data)
            blocks += 0 if isinstance(event.data, Created) else len(event.data.hashes)
            if blocks > _BLOCKS_AT_ONCE:
                blocks = 0
                await asyncio.sleep(0)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_S if self.trouble else _POLL_S)
            if self._following:
                await self._check()

    async def _check(self) -> None:
        health = await self.engine.health()
        if health.ok and await self.read_load():
            known = self.description.adapters if self.description else ()
            if self.engine.adapters_stamp != stamp(known):
                with suppress(SalternError):  # the next check will try again
                    await self.describe()
        self.set_trouble("" if health.ok else health.detail or "It is not healthy.")

    def _note_tried(self) -> None:
        if not self.tried.is_set():
            self.tried.set()
            self._changed()
