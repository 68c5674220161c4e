"""An EngineClient for one OpenEngine server."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from saltern.contracts.adapters import Listing
from saltern.contracts.client import EngineInfo, Health, Load
from saltern.contracts.errors import (
    HANDOFF_ERRORS,
    SHUT_DOWN,
    EngineError,
    EngineLost,
    InvalidRequest,
    Overloaded,
)
from saltern.contracts.handoff import KvSession, Role
from saltern.contracts.kv_events import EventPage
from saltern.contracts.limits import MAX_BODY_BYTES
from saltern.contracts.openengine import extension, schema
from saltern.contracts.openengine.sessions import write_session
from saltern.contracts.request import ACCEPTED, Delta, Request
from saltern.transport.remote import standard
from saltern.transport.remote.link import POLL_S, Headers, Link, parse
from saltern.transport.remote.standard_events import StandardEvents
from saltern.transport.remote.target import Target

_ROLES: dict[int, Role] = {schema.EngineRole.PREFILL: "prefill", schema.EngineRole.DECODE: "decode"}
_LARGE_PAGE_BYTES = 2**18


@dataclass(frozen=True, slots=True, kw_only=True)
class Description:
    info: EngineInfo
    model: str  # its served name
    tokenizer: str  # the model's id, which may lead to its files
    instance_id: str
    role: Role
    extended: bool  # it is saltern, so it takes every setting and can continue an answer
    adapters: Listing = ()
    capabilities: schema.Message = field(default=None, repr=False, compare=False)


class RemoteEngine:
    """Usable from any event loop. It dials when first used, and again after each loss.

    A server that has gone is EngineLost at once, and one that hangs within 10 s. It resumes
    nothing itself.
    """

    def __init__(
        self, address: str, *, key: str | None = None, ca_file: Path | None = None
    ) -> None:
        """`address` is HOST:PORT, or grpcs://HOST:PORT for TLS. Raises InvalidOption."""
        self._target = Target.parse(address, key=key, ca_file=ca_file)
        self.address = self._target.address  # one spelling for each server
        self._pid = os.getpid()
        self._links: dict[asyncio.AbstractEventLoop, Link] = {}
        self._description: Description | None = None  # forgotten when the server may have changed
        self._closed = False
        self.adapters_stamp = ""  # of the server's listing, as of the last `load`

    async def describe(self) -> Description:
        """Ask the server what it is now. Raises EngineError."""
        server = await self._ask("GetServerInfo", schema.GetServerInfoRequest())
        if server.minimum_client_revision > schema.REVISION or not server.supported_models:
            raise EngineError(
                f"The engine at {self.address} serves no model to a client of OpenEngine's "
                f"revision {schema.REVISION}."
            )
        name, info = server.supported_models[0], extension.read_info(server)
        model = await self._ask("GetModelInfo", schema.GetModelInfoRequest(model=name))
        self._description = Description(
            info=info or standard.read_info(server, model),
            model=name,
            tokenizer=model.model_id or name,
            instance_id=server.instance_id,
            role=_ROLES.get(server.engine_role, "aggregated"),
            extended=info is not None,
            adapters=extension.read_adapters(server),
            capabilities=model.generation,
        )
        return self._description

    async def generate(
        self, request: Request, *, call_id: str | None = None
    ) -> AsyncGenerator[Delta, None]:
        """A server that is not saltern shows that it has accepted only by its first answer.

        `call_id` names it for `abort`. Callers' own ids may be equal, which a server may refuse.
        """
        server = self._description or await self.describe()
        message = schema.GenerateRequest(request_id=call_id or uuid.uuid4().hex, model=server.model)
        deltas = (
            self._extended(message, request)
            if server.extended
            else self._plain(message, request, server)
        )
        accepted, unfinished = False, request.open_choices
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    accepted = True
                    unfinished -= delta.finish_reason is not None
                    yield delta
            if unfinished or not accepted:
                raise EngineLost(f"The engine at {self.address} ended its answer early.")
        except (InvalidRequest, Overloaded) as error:
            if accepted and not isinstance(error, HANDOFF_ERRORS):
                raise EngineError(str(error)) from None
            if isinstance(error, InvalidRequest) and error.param in (None, "extra", "model"):
                self._description = None
            raise
        except EngineLost:
            self._description = None
            raise

    async def events(self) -> AsyncGenerator[EventPage, None]:
        """A snapshot of the cache, and then its changes until EngineLost. Call again after that."""
        server = await self.describe()
        pages = self._extended_events() if server.extended else self._plain_events()
        try:
            async with aclosing(pages):
                async for page in pages:
                    yield page
        except (InvalidRequest, Overloaded) as error:
            raise EngineError(f"The engine at {self.address} sends no events. {error}") from None
        raise EngineLost(f"The engine at {self.address} has ended its events.")

    async def health(self) -> Health:
        try:
            return await self._link().health()
        except EngineLost as error:
            return Health(False, str(error))

    async def load(self) -> Load:
        """Raises EngineError. What the server does not say is 0."""
        server = self._description or await self.describe()
        load = await self._ask("GetLoad", schema.GetLoadRequest())
        cached = load.attributes.fields[extension.CACHED_BLOCKS].number_value
        if server.extended:
            self.adapters_stamp = load.attributes.fields[extension.ADAPTERS].string_value
        return Load(
            running_requests=load.running_requests,
            queued_requests=load.queued_requests,
            used_kv_blocks=load.used_kv_blocks,
            cached_kv_blocks=int(cached) if server.extended else 0,
            total_kv_blocks=load.total_kv_blocks,
            kv_block_size=server.info.block_size,
            kv_sessions=load.active_kv_sessions,
        )

    async def abort(self, call_id: str) -> None:
        """End a request that has been accepted, and leave its stream open. Raises EngineError."""
        await self._ask("Abort", schema.AbortRequest(request_id=call_id))

    async def free_session(self, session: KvSession) -> None:
        """Tell the prefill engine that gave it out that nobody will pull it. Raises EngineError."""
        message = schema.AbortRequest()
        write_session(message.kv_session, session)
        await self._ask("Abort", message)

    def close(self) -> None:
        """Fail the open calls and all later ones. Any thread may call it."""
        self._closed = True
        if os.getpid() != self._pid:
            return  # the loops and their channels are the parent's
        self._drop_closed_loops()
        links, self._links = self._links, {}
        for loop, link in links.items():
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(link.end_calls, EngineLost(SHUT_DOWN))

    async def aclose(self) -> None:
        """Like `close`, and this loop's connection is gone when it returns."""
        link = self._links.pop(asyncio.get_running_loop(), None)
        self.close()
        if link is not None:
            await link.aclose(EngineLost(SHUT_DOWN))

    async def _extended(
        self, message: schema.Message, request: Request
    ) -> AsyncGenerator[Delta, None]:
        extension.write_request(message, request)
        async with aclosing(self._generate(message, ())) as replies:
            async for reply in replies:
                yield extension.read_reply(reply, Delta)

    async def _plain(
        self, message: schema.Message, request: Request, server: Description
    ) -> AsyncGenerator[Delta, None]:
        answer = standard.Answer(request)
        headers = standard.write_request(message, request, server.capabilities)
        first = [ACCEPTED]
        async with aclosing(self._generate(message, headers)) as replies:
            async for reply in replies:
                for delta in first + answer.add(parse(schema.GenerateResponse, reply)):
                    yield delta
                first = []

    def _generate(self, message: schema.Message, headers: Headers) -> AsyncGenerator[bytes, None]:
        data = message.SerializeToString()
        if len(data) > MAX_BODY_BYTES:  # its status would be that of an overload
            raise InvalidRequest(
                f"The request is too large to send: {len(data)} bytes, and the limit is "
                f"{MAX_BODY_BYTES}."
            )
        return self._link().stream("Generate", data, headers)

    async def _extended_events(self) -> AsyncGenerator[EventPage, None]:
        async with aclosing(
            self._subscribe(((extension.EVENTS_HEADER, extension.VERSION),))
        ) as replies:
            async for reply in replies:
                if len(reply) > _LARGE_PAGE_BYTES:  # a snapshot could hold up the loop
                    yield await asyncio.to_thread(extension.read_reply, reply, EventPage)
                else:
                    yield extension.read_reply(reply, EventPage)

    async def _plain_events(self) -> AsyncGenerator[EventPage, None]:
        events = StandardEvents()
        yield events.start()
        try:
            async with aclosing(self._subscribe(())) as replies:
                async for reply in replies:
                    response = parse(schema.SubscribeKvEventsResponse, reply)
                    if response.HasField("error"):
                        raise standard.read_error(response.error)
                    if (page := events.add(response.batch)).events:
                        yield page
        except InvalidRequest:  # it offers none, and so seems to have an empty cache while it lives
            yield events.start()
            while (await self.health()).ok:
                await asyncio.sleep(POLL_S)

    def _subscribe(self, headers: Headers) -> AsyncGenerator[bytes, None]:
        message = schema.SubscribeKvEventsRequest(include_snapshot=True)
        return self._link().stream("SubscribeKvEvents", message.SerializeToString(), headers)

    async def _ask(self, name: str, message: schema.Message) -> schema.Message:
        try:
            return await self._link().ask(name, message)
        except (InvalidRequest, Overloaded) as error:
            raise EngineError(f"The engine at {self.address} refused {name}: {error}") from None
        except EngineLost:
            self._description = None
            raise

    def _link(self) -> Link:
        if os.getpid() != self._pid:
            raise EngineLost("The client belongs to the process that this one was forked from.")
        if self._closed:
            raise EngineLost(SHUT_DOWN)
        loop = asyncio.get_running_loop()
        if loop not in self._links:
            self._drop_closed_loops()
            self._links[loop] = Link(self._target)
        return self._links[loop]

    def _drop_closed_loops(self) -> None:
        """A loop that was closed with requests open could not abort them."""
        for loop in self._links.copy():
            if loop.is_closed() and (link := self._links.pop(loop, None)):
                link.end_calls(EngineLost("The event loop has been closed."))
