"""Generate, in each of the three roles, for OpenEngine's clients and for another saltern."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import grpc

from saltern.contracts.errors import (
    EngineError,
    InvalidRequest,
    SalternError,
    SessionInUse,
)
from saltern.contracts.handoff import AbandonSession, FreeSession, KvSession
from saltern.contracts.openengine import extension, schema
from saltern.contracts.request import ACCEPTED, Delta, Request
from saltern.frontends.adapters import Adapters
from saltern.frontends.allowance import MediaAllowance
from saltern.frontends.context import ServerContext
from saltern.frontends.grpc.aborts import Aborts
from saltern.frontends.grpc.adapters import chosen_adapter
from saltern.frontends.grpc.answer import Answer
from saltern.frontends.grpc.call import Call, CallerLeft, parse
from saltern.frontends.grpc.errors import check_model
from saltern.frontends.grpc.request import (
    PRIORITY,
    Order,
    read_kv_session,
    read_order,
    read_priority,
)
from saltern.frontends.pacing import VALUE_BYTES, TenantWorkers, Workers
from saltern.frontends.served import Job

MAX_ID_CHARACTERS = 256


@dataclass(slots=True)
class _State:
    """How far a call has got, which decides how it fails."""

    call: Call
    request_id: str = ""
    extended: bool = False
    adapter_name: str | None = None  # an extended request has its adapter already
    session: KvSession | None = None  # ours to abandon, until the engine has the request
    answer: Answer | None = None  # once it is accepted


class Generation:
    def __init__(self, context: ServerContext, aborts: Aborts) -> None:
        self._model = context.model
        self._aborts = aborts
        self._workers = Workers()
        self._media = MediaAllowance()

    async def generate(self, call: Call) -> None:
        state = _State(call)
        try:
            with self._media.holding(call.tenant_name) as reserve:
                await self._serve(state, reserve)
        except (CallerLeft, grpc.aio.BaseError):
            raise
        except Exception as error:
            if isinstance(error, SessionInUse):
                state.session = None  # it may be that of the request which this one repeats
            if not state.extended and state.answer is None:
                raise
            told = error if isinstance(error, SalternError) else call.fault(error)
            call.fields["ending"] = "error"
            if state.answer is None:
                await call.send(extension.write_reply(told))
            else:
                await call.reply(state.answer.failed(told))
        finally:
            if (answer := state.answer) is not None:
                call.fields["prompt_tokens"] = answer.prompt_tokens
                call.fields["cached_tokens"] = answer.cached_tokens
                call.fields["completion_tokens"] = answer.completion_tokens
            if state.session is not None:
                await self._aborts.let_go(AbandonSession(state.session))

    async def _serve(self, state: _State, reserve: Callable[[int], None]) -> None:
        call = state.call
        workers = TenantWorkers(self._workers, call.tenant_name)
        order = await self._read(state, workers, reserve)
        with self._opened(order.job.request, state) as request:
            call.fields["prompt_tokens"] = len(request.prompt)
            order = replace(order, job=replace(order.job, request=request))
            if state.extended:
                await self._relay(request, call)
            elif request.hold_kv:
                await self._prefill(order, state)
            else:
                await self._stream(order, state, workers)

    async def _read(
        self, state: _State, workers: TenantWorkers, reserve: Callable[[int], None]
    ) -> Order:
        call = state.call
        data = await call.request()
        with call.uploads.holding(call.tenant_name, len(data)):
            order = await workers.run(len(data), partial(self._prepare, data, state, reserve))
            return order if isinstance(order, Order) else await self._model.reader.run(order)

    def _prepare(
        self, data: bytes, state: _State, reserve: Callable[[int], None]
    ) -> Order | Callable[[], Order]:
        """Reading media may wait for a URL, so that is left to be done on another thread."""
        call, model = state.call, self._model
        message = parse(schema.GenerateRequest, data)
        state.extended = extension.is_extended(message)
        if not state.extended:
            state.session = read_kv_session(message, model)
        if (length := len(message.request_id)) > MAX_ID_CHARACTERS:
            text = f"request_id may have at most {MAX_ID_CHARACTERS} characters, got {length}"
            raise InvalidRequest(text, param="request_id")
        state.request_id = call.fields["request_id"] = message.request_id or uuid.uuid4().hex
        priority = read_priority(call.headers)
        if not state.extended:
            state.adapter_name = chosen_adapter(message, model)
            if model.speech is not None:
                reserve(model.speech.window_bytes)
            model = model.within(call.tenant_name, message.kv.cache_salt, reserve)
            read = partial(read_order, message, model, state.request_id, priority)
            return read if message.media else read()
        check_model(message.model, model.name)
        if priority:
            text = f"the header {PRIORITY} cannot be combined with extra.{extension.KEY}"
            raise InvalidRequest(text, param=PRIORITY)
        request = extension.read_request(message, operator=call.operator, tenant=call.caller.tenant)
        state.session = request.kv_session if model.info.role == "decode" else None
        if request.media:
            reserve(len(data))
        return Order(Job(request=request, n=request.n, logprobs=False), 0)

    @contextmanager
    def _opened(self, request: Request, state: _State) -> Iterator[Request]:
        """The request as the engine gets it, with its id, its weights and its adapter held."""
        created_s = time.monotonic()  # first, so that whoever finds the id can abort it
        tenant, monitor = request.tenant or state.call.caller.tenant, self._model.monitor
        name = None if tenant is None else tenant.name
        with ExitStack() as held:
            held.enter_context(monitor.holds.adapter(request.adapter))
            named = held.enter_context(Adapters(self._model).held(state.adapter_name, "lora_name"))
            if (adapter := named or request.adapter) is not None:
                state.call.fields["adapter"] = adapter.name
            handle = held.enter_context(self._aborts.opened(state.request_id, name))
            session, state.session = state.session, None
            if session is not None:
                held.enter_context(self._aborts.pulling(session, handle, name))
            fingerprint = held.enter_context(monitor.holds.weights())
            yield replace(
                request,
                adapter=adapter,
                tenant=tenant,
                session_id=handle,
                kv_session=session or request.kv_session,
                fingerprint=request.fingerprint or fingerprint,
                created_s=created_s,
            )

    async def _stream(self, order: Order, state: _State, workers: TenantWorkers) -> None:
        call, answer = state.call, Answer(order, self._model)
        per_token = VALUE_BYTES * (1 + (order.job.request.sampling.prompt_logprobs or 0))
        prompt_sent = False
        run = self._model.run if order.recording is None else order.recording.run
        async with aclosing(run(order.job)) as updates:
            async for result, choice in updates:
                if choice is None:
                    state.answer = answer
                    await call.accept()
                    continue
                if result.prompt_logprobs is not None and not prompt_sent:
                    prompt_sent, size_bytes = True, per_token * len(result.prompt_logprobs)
                    await call.send(await workers.run(size_bytes, partial(answer.prompt, result)))
                for response in answer.update(result, choice):
                    await call.reply(response)

    async def _prefill(self, order: Order, state: _State) -> None:
        answer = Answer(order, self._model)
        async with aclosing(self._deltas(order.job.request)) as deltas:
            async for delta in deltas:
                if delta == ACCEPTED:
                    state.answer = answer
                    await state.call.accept()
                elif delta.finish_reason is not None:
                    await state.call.reply(answer.prefilled(delta.prompt))
                    await anext(deltas, None)  # so that it knows the session to be delivered
                    return
        raise EngineError("The engine ended the request without a KV session.")

    async def _relay(self, request: Request, call: Call) -> None:
        async with aclosing(self._deltas(request)) as deltas:
            async for delta in deltas:
                await call.send(extension.write_reply(delta))

    async def _deltas(self, request: Request) -> AsyncGenerator[Delta, None]:
        """The engine's answer. A session is freed if its delta does not reach the caller."""
        async with aclosing(self._model.engine.generate(request)) as deltas:
            async for delta in deltas:
                if delta.prompt is None or (session := delta.prompt.kv_session) is None:
                    yield delta
                    continue
                self._aborts.note_given(session)
                try:
                    yield delta
                except (GeneratorExit, asyncio.CancelledError):
                    await self._aborts.let_go(FreeSession(session.id))
                    raise
