"""A router's engines, and which of them it can use.

A reply names its fingerprint before an engine is chosen, so the pool serves one at a time. It moves
to another, of the same model, only when no engine of the present one is left.
"""

import asyncio
import logging
import secrets
import threading
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from saltern.contracts.adapters import MAX_ADAPTERS, Listed, Listing
from saltern.contracts.errors import InvalidOption, SalternError
from saltern.contracts.handoff import Role
from saltern.contracts.operating.nodes import NodeStatus
from saltern.transport.remote.client import Description, RemoteEngine
from saltern.transport.remote.locate import locate
from saltern.transport.routing.node import Node, NodeState

logger = logging.getLogger(__name__)

MAX_NODES = 1024
_FIRST_TRY_S = 5.0
_DRAIN_POLL_S = 0.25


class Pool:
    """It implements `NodeTable`. One event loop adds and removes, and any thread may read."""

    def __init__(
        self, *, key: str | None, ca_file: Path | None, changed: Callable[[], None]
    ) -> None:
        self.members: tuple[Node, ...] = ()
        self.served: Description | None = None  # with the shortest context, and all the slots
        self.vocab_size: int | None = None  # of the router's tokenizer, once that is loaded
        self.on_added: Callable[[], Awaitable[None]] = partial(asyncio.sleep, 0)  # may refuse it
        self.held_up = ""  # why the router cannot use any engine yet
        self.instance = secrets.token_hex(8)
        self.urls: dict[str, str] = {}
        self._key, self._ca_file = key, ca_file
        self._changed = changed
        self._watchers: dict[Node, asyncio.Task[None]] = {}
        self._leaving: dict[Node, asyncio.Task[None]] = {}
        self._logged: dict[Node, NodeState] = {}
        self._lock = threading.RLock()

    @property
    def model(self) -> str:
        return self.served.model if self.served else ""

    def nodes(self) -> list[NodeStatus]:
        found = [node.status() for node in self.members]
        if self.held_up:
            return [replace(each, up=False, detail=each.detail or self.held_up) for each in found]
        return found

    async def locate(self, url: str) -> str:
        return await locate(url, key=self._key, ca_file=self._ca_file)

    async def add_node(self, address: str, role: Role | None = None) -> None:
        engine = self._engine(address)
        try:  # on a connection of its own, since that of a known engine may be waiting to redial
            known = await engine.describe()
        finally:
            await engine.aclose()
        if role not in (None, known.role):
            raise InvalidOption(f"The engine {engine.address} has the role {known.role}.")
        # Before it joins: one that registers itself asks every second, and would fill the log.
        refusal = self._unfit(known.role, known)
        if self.served is not None and self.usable(self.served.info.fingerprint):
            refusal = refusal or self._other_fingerprint(known)
        if refusal:
            raise InvalidOption(f"The engine {engine.address} cannot be used. {refusal}")
        new = self._find(engine.address) is None
        node = self.join(address, known.role)
        try:
            await node.until_up(_FIRST_TRY_S)
            if node.state != "up":
                detail = node.trouble or node.refusal
                raise InvalidOption(f"The engine {node.address} cannot be used. {detail}")
            await self.on_added()
        except SalternError:
            if new:
                await self.remove_node(address)
            raise

    async def remove_node(self, address: str) -> bool:
        if (node := self._find(self._engine(address).address)) is None:
            return False
        self.members = tuple(each for each in self.members if each is not node)
        self._watchers.pop(node).cancel()
        self._logged.pop(node, None)
        self._leaving[node] = asyncio.create_task(self._drain(node))
        logger.info("The engine %s has been removed.", node.address)
        self.review()
        return True

    def join(self, address: str, role: Role) -> Node:
        """Keep an engine, whether it answers or not. Raises InvalidOption."""
        engine = self._engine(address)
        if (node := self._find(engine.address)) is None:
            if len(self.members) >= MAX_NODES:
                raise InvalidOption(f"A router takes at most {MAX_NODES} engines.")
            node = Node(engine, role, self.review)
            self.members += (node,)
            self._watchers[node] = asyncio.create_task(node.watch())
        node.asked_role = role
        self.review()
        return node

    @staticmethod
    async def first_try(node: Node) -> None:
        try:
            await asyncio.wait_for(node.tried.wait(), _FIRST_TRY_S)
        except TimeoutError:
            logger.warning("The engine %s has not answered yet.", node.address)

    def usable(self, fingerprint: str, *, prefill: bool = False) -> list[Node]:
        """The working engines of a fingerprint. It may be an earlier one, for an open request."""
        return [
            node
            for node in self.members
            if (known := node.description) is not None
            and not node.trouble
            and known.info.fingerprint == fingerprint
            and (known.role == "prefill") == prefill
            and not (node.refusal and self._unfit(node.asked_role, known))
        ]

    def adapters(self) -> Listing:
        """Those of the engines that generate. Where they differ on a name, the first decides.

        Engines that are down come last, so a request gets 503 for a while, and not 404.
        """
        found: dict[str, Listed] = {}
        for node in sorted(self.members, key=lambda each: each.state != "up"):
            if node.description is not None and node.role != "prefill" and not node.refusal:
                for each in node.description.adapters:
                    found.setdefault(each.adapter.name, each)
        return tuple(found.values())[:MAX_ADAPTERS]

    def why_none(self) -> str:
        """For callers, who have no business with addresses."""
        if not any(node.role != "prefill" for node in self.members):
            return "The router has no engine to generate with."
        return "None of the router's engines can serve. Its log and /nodes/status say why."

    def review(self) -> None:
        """Work out again what is served, and by whom."""
        with self._lock:
            before = self.served
            self._choose()
            for node in self.members:
                if (known := node.description) is not None:
                    node.refusal = self._unfit(node.asked_role, known) or self._other_fingerprint(
                        known
                    )
                self._note_state(node)
            if before and self.served and before.info.fingerprint != self.served.info.fingerprint:
                logger.warning("The fingerprint is now %s.", self.served.info.fingerprint)
            self._changed()

    async def aclose(self) -> None:
        nodes = (*self.members, *self._leaving)
        tasks = [*self._watchers.values(), *self._leaving.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(node.engine.aclose() for node in nodes))

    def _engine(self, address: str) -> RemoteEngine:
        return RemoteEngine(address, key=self._key, ca_file=self._ca_file)

    def _find(self, address: str) -> Node | None:
        return next((node for node in self.members if node.address == address), None)

    def _choose(self) -> None:
        fit = {
            node: known
            for node in self.members
            if (known := node.description) and known.role != "prefill"
            if not self._unfit(node.asked_role, known)
        }
        working = [known for node, known in fit.items() if not node.trouble]
        if not working:
            return
        present = self.served and self.served.info.fingerprint
        lead = next((each for each in working if each.info.fingerprint == present), working[0])
        if self.served is not None and lead.info.fingerprint == present:
            lead = replace(lead, model=self.served.model, tokenizer=self.served.tokenizer)
        # Those that are down count too, or the context would change with each loss.
        infos = [each.info for each in fit.values()]
        infos = [each for each in infos if each.fingerprint == lead.info.fingerprint]
        info = replace(
            lead.info,
            max_model_len=min(each.max_model_len for each in infos),
            max_num_seqs=sum(each.max_num_seqs for each in infos),
        )
        self.served = replace(lead, info=info)

    def _unfit(self, asked_role: Role, known: Description) -> str:
        info, served = known.info, self.served
        if info.encode_limits is not None:
            return "It serves an encoder, and a router only generates."
        if (asked_role == "prefill") != (known.role == "prefill"):
            flag = "--prefill" if known.role == "prefill" else "--engine"
            return f"Its role is {known.role}, so it belongs under {flag}."
        if known.extended and self.vocab_size not in (None, info.vocab_size):
            return f"Its vocabulary has {info.vocab_size} tokens, not {self.vocab_size}."
        same_weights = served and known.extended and info.fingerprint == served.info.fingerprint
        if served and not same_weights and known.model != served.model:
            return f"It serves the model {known.model!a}, not {served.model!a}."
        return ""

    def _other_fingerprint(self, known: Description) -> str:
        if self.served is None or known.info.fingerprint == self.served.info.fingerprint:
            return ""
        return (
            f"Its fingerprint is {known.info.fingerprint!a}, not {self.served.info.fingerprint!a}. "
            "Engines need the same weights, backend and quantization, and on CPUs of different "
            "tiers --arithmetic portable."
        )

    def _note_state(self, node: Node) -> None:
        state = node.state
        if not node.tried.is_set() or self._logged.get(node) == state:
            return
        self._logged[node] = state
        if state != "up":
            detail = node.trouble or node.refusal
            logger.warning("The engine %s is %s. %s", node.address, state, detail)
            return
        logger.info("The engine %s is up, with the role %s.", node.address, node.role)
        if node.role == "aggregated" and any(each.role == "prefill" for each in self.members):
            logger.warning("It computes its own prompts. A hand-off needs --role decode.")
        # It has no work to make up for, or it would draw prefixes from all the others.
        others = [each for each in self.members if each is not node and each.state == "up"]
        least = min((each.account.work for each in others if each.role == node.role), default=0)
        node.account.work = max(node.account.work, least)

    async def _drain(self, node: Node) -> None:
        while True:
            await asyncio.sleep(_DRAIN_POLL_S)  # the first also lets it be told of freed sessions
            if not node.account.requests:
                break
        await node.engine.aclose()
        del self._leaving[node]
