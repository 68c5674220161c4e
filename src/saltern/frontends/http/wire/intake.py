"""Receives request bodies, within limits on size, on time, and on the memory of all together."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing

from fastapi import Request

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_BODY_BYTES
from saltern.frontends.allowance import FREE_BYTES, FULL, Allowance, MediaAllowance
from saltern.frontends.http.wire.access import caller_of, has_foreign_origin
from saltern.frontends.http.wire.body import BodyT, parse_body
from saltern.frontends.http.wire.errors import HttpError
from saltern.frontends.http.wire.json_text import Outline
from saltern.frontends.http.wire.router import when_answered
from saltern.frontends.http.wire.streams import ClientLeft
from saltern.frontends.pacing import VALUE_BYTES, TenantWorkers, Workers

MIN_BYTES_PER_S = 8 * 1024


class Intake:
    """What the routes of one server share, to read bodies and to do the work that they cause."""

    def __init__(self, client_timeout_s: float) -> None:
        self._workers = Workers()
        self._timeout_s = client_timeout_s
        self._allowance = Allowance()
        self._media = MediaAllowance()

    def workers_of(self, request: Request) -> TenantWorkers:
        return TenantWorkers(self._workers, _tenant_name(request))

    def media_of(self, request: Request) -> Callable[[int], None]:
        """A function that takes memory for decoded media until the request is answered."""
        held = ExitStack()
        when_answered(request, held.close)
        return held.enter_context(self._media.holding(_tenant_name(request)))

    async def read(
        self, request: Request, kind: type[BodyT], *, optional: bool = False
    ) -> tuple[BodyT, int]:
        """The body, and about how many bytes of memory it takes. An optional one defaults to {}.

        Handlers call this themselves. FastAPI would read the body before checking the key, parse
        it on the event loop, and answer 422.
        """
        _check_headers(request)
        data, size_bytes = await self._receive(request, Outline())
        if optional and not data:
            data += b"{}"
        workers = self.workers_of(request)
        return await workers.run(size_bytes, lambda: parse_body(data, kind)), size_bytes

    async def read_bytes(self, request: Request) -> bytearray:
        """A body that is not JSON."""
        data, _ = await self._receive(request, None)
        return data

    async def stream(self, request: Request, limit_bytes: int) -> AsyncGenerator[bytes, None]:
        """The body's pieces as they come, for a caller that does not keep them in memory."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal() and float(declared) > limit_bytes:
            raise _too_large(declared, limit_bytes)
        patience_s, more, length = self._timeout_s, True, 0
        while more:
            chunk, more, waited_s = await self._next_chunk(request, patience_s)
            patience_s = min(patience_s - waited_s + len(chunk) / MIN_BYTES_PER_S, self._timeout_s)
            length += len(chunk)
            if length > limit_bytes:
                raise _too_large(f"at least {length}", limit_bytes)
            yield chunk

    async def next_chunk(self, request: Request) -> tuple[bytes, bool]:
        """One piece of the body, and whether more follow."""
        chunk, more, _ = await self._next_chunk(request, self._timeout_s)
        return chunk, more

    async def _receive(self, request: Request, outline: Outline | None) -> tuple[bytearray, int]:
        data, held_bytes = bytearray(), 0
        tenant = _tenant_name(request)

        def release() -> None:
            self._allowance.give_back(tenant, held_bytes)

        when_answered(request, release)  # not sooner: the parsed body lives as long
        async with aclosing(self.stream(request, MAX_BODY_BYTES)) as chunks:
            async for chunk in chunks:
                size_bytes = len(data) + len(chunk)
                if outline is None:
                    size_bytes *= 2  # a form's file is copied out of it
                else:
                    outline.feed(chunk)
                    size_bytes += outline.values * VALUE_BYTES
                if size_bytes > FREE_BYTES:
                    if not self._allowance.take(tenant, size_bytes - held_bytes):
                        raise HttpError(429, FULL, headers={"Retry-After": "1"})
                    held_bytes = size_bytes
                data += chunk
        return data, size_bytes

    async def _next_chunk(self, request: Request, patience_s: float) -> tuple[bytes, bool, float]:
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            async with asyncio.timeout(patience_s):
                message = await request.receive()
        except TimeoutError:
            rule = f"{self._timeout_s:g} s behind a pace of {MIN_BYTES_PER_S} bytes a second"
            raise HttpError(
                408, f"the body came too slowly: it fell {rule}", headers={"Connection": "close"}
            ) from None
        if message["type"] != "http.request":
            raise ClientLeft
        return message.get("body", b""), message.get("more_body", False), clock() - started


def _tenant_name(request: Request) -> str | None:
    tenant = caller_of(request).tenant
    return None if tenant is None else tenant.name


def _check_headers(request: Request) -> None:
    # `curl -d` labels JSON as a form. So can any web page, without the browser asking us first.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json" and has_foreign_origin(request):
        raise InvalidRequest("Content-Type must be application/json from another origin")


def _too_large(size: str, limit_bytes: int) -> HttpError:
    limit = f"{limit_bytes} bytes ({limit_bytes >> 20} MiB)"
    return HttpError(413, f"the body may be at most {limit}, got {size}")
