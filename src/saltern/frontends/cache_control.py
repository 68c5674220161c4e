"""An operator's hold on the prefix cache, for the routes and the Python API alike."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile, zip_longest
from typing import Any

from saltern.contracts.adapters import Adapter
from saltern.contracts.block_extras import Mark, mark_of
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.kv_events import Cursor, EventPage, KvEvent
from saltern.contracts.limits import MAX_PROMPTS
from saltern.contracts.operating.cache_commands import (
    Evict,
    GetUsage,
    ReadEvents,
    Reset,
    TakeEvents,
    Truncate,
)
from saltern.contracts.read_pace import ReadPace
from saltern.contracts.sampling_checks import check_token_ids
from saltern.contracts.tenancy import Namespace
from saltern.frontends.prompts.prompt import Prompt
from saltern.frontends.served import ServedModel

Conversation = Sequence[Mapping[str, Any]]

MAX_HISTORY_TOKENS = 1 << 20
"""Far beyond the context, since a history is often rewritten because it has outgrown that."""

_WAIT_S = 20.0


class CacheControl:
    """The `plan_` methods block, and only check, tokenize and decode. Drops count their blocks."""

    def __init__(self, model: ServedModel) -> None:
        self._info = model.info
        self._engine = model.control

    def plan_messages(
        self,
        namespace: Namespace,
        messages: Conversation,
        messages_to_retain: Conversation,
        render: Callable[..., Prompt],
        adapter: Adapter | None = None,
    ) -> Truncate:
        """`render` is `ServedModel.chat_prompt`, with the template's inputs filled in."""
        whole = _rendered(messages, "messages", render)
        retained = _rendered(messages_to_retain, "messages_to_retain", render)
        marks = self._marks(whole)
        if list(messages[: len(messages_to_retain)]) == list(messages_to_retain):
            keep = len(retained.tokens)
        else:  # its length would spare blocks that it cannot reuse
            pairs = zip(whole.tokens, retained.tokens, strict=False)
            keep = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
            for mark, other in zip_longest(marks, self._marks(retained)):
                if mark is not None and (other is None or mark.hash != other.hash):
                    keep = min(keep, mark.start)
        tokens = tuple(whole.tokens[: self._info.max_model_len])
        return Truncate(namespace, (tokens,), (keep,), adapter, marks)

    def plan_tokens(
        self,
        namespace: Namespace,
        prefixes: Sequence[Sequence[int]],
        num_tokens_to_keep: Sequence[int],
        adapter: Adapter | None = None,
    ) -> Truncate:
        _check_list(prefixes, "prefixes")
        _check_list(num_tokens_to_keep, "num_tokens_to_keep")
        if len(prefixes) > MAX_PROMPTS:
            message = f"prefixes may hold at most {MAX_PROMPTS} lists, got {len(prefixes)}"
            raise InvalidRequest(message, param="prefixes")
        if len(num_tokens_to_keep) != len(prefixes):
            raise InvalidRequest(
                f"num_tokens_to_keep needs a number for each of the {len(prefixes)} prefixes, "
                f"got {len(num_tokens_to_keep)}",
                param="num_tokens_to_keep",
            )
        checked = []
        for index, (prefix, keep) in enumerate(zip(prefixes, num_tokens_to_keep, strict=True)):
            _check_list(prefix, "prefixes", f"[{index}]")
            if type(keep) is not int or not 0 <= keep <= len(prefix):
                raise InvalidRequest(
                    f"num_tokens_to_keep[{index}] must be a whole number from 0 to {len(prefix)}, "
                    "the length of its prefix",
                    param="num_tokens_to_keep",
                )
            tokens = check_token_ids(prefix, self._info.vocab_size, param="prefixes")
            checked.append(tuple(tokens[: self._info.max_model_len]))
        return Truncate(namespace, tuple(checked), tuple(num_tokens_to_keep), adapter)

    async def truncate(self, plan: Truncate) -> int:
        return await self._engine.call(plan)

    async def evict(self, namespace: Namespace) -> int:
        return await self._engine.call(Evict(namespace))

    async def reset(self) -> int:
        return await self._engine.call(Reset())

    async def usage(self) -> list[dict[str, Any]]:
        """The largest namespace first."""
        return [
            {
                "tenant": each.namespace.tenant,
                "cache_salt": each.namespace.cache_salt,
                "blocks": each.blocks,
            }
            for each in await self._engine.call(GetUsage())
        ]

    async def take_events(self, wait_s: float = 0.0) -> list[KvEvent]:
        """The events since anybody last took them. If there are none, wait for one."""
        page = await self._engine.call(TakeEvents())
        if page.events or not wait_s:
            return page.events
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                while not page.events:
                    page = await self._engine.call(ReadEvents(page.cursor, _WAIT_S))
        return (await self._engine.call(TakeEvents())).events

    async def follow(self, after: Cursor | int | None) -> AsyncGenerator[EventPage, None]:
        """Pages without end, of which only the first may be empty. A number is an event's id."""
        if isinstance(after, int):  # ids rise across restarts, so the present epoch will do
            after = Cursor((await self._engine.call(ReadEvents())).cursor.epoch, after)
        page, pace = await self._engine.call(ReadEvents(after)), ReadPace()
        yield page
        while True:
            await asyncio.sleep(pace.pause_after(page))
            page = await self._engine.call(ReadEvents(page.cursor, _WAIT_S))
            if page.events:
                yield page

    def _marks(self, prompt: Prompt) -> tuple[Mark, ...]:
        """No block can hold a file that begins past the context, so none such is decoded."""
        files = tuple(each for each in prompt.files if each.starts[0] < self._info.max_model_len)
        pairs = zip(replace(prompt, files=files).media(), files, strict=True)
        return tuple(mark_of(media, file.tile_tokens) for media, file in pairs)


def _rendered(messages: Conversation, name: str, render: Callable[..., Prompt]) -> Prompt:
    _check_list(messages, name)
    try:
        return render(messages, max_tokens=MAX_HISTORY_TOKENS) if messages else Prompt([])
    except InvalidRequest as error:
        if error.param != "messages" or name == "messages":
            raise
        raise InvalidRequest(f"in {name}: {error}", param=name) from None


def _check_list(value: object, name: str, index: str = "") -> None:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes | bytearray):
        message = f"{name}{index} must be a list, got {type(value).__name__}"
        raise InvalidRequest(message, param=name)
