"""Turns one output that grows in place into a series of outputs that stay as they were."""

import dataclasses
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cached_property

from saltern.frontends.outputs import CompletionOutput, Logprob, RequestOutput


async def snapshots(
    updates: AsyncGenerator[tuple[RequestOutput, CompletionOutput], None],
) -> AsyncGenerator[RequestOutput, None]:
    """In each output, only the choice that just changed has diffs."""
    at_rest: list[CompletionOutput] = []
    async with aclosing(updates):
        async for output, changed in updates:
            at_rest = at_rest or [ChoiceSnapshot(each, diffs=False) for each in output.outputs]
            choices = at_rest.copy()
            choices[changed.index] = ChoiceSnapshot(changed, diffs=True)
            at_rest[changed.index] = ChoiceSnapshot(changed, diffs=False)
            yield dataclasses.replace(output, outputs=choices)


class ChoiceSnapshot(CompletionOutput):
    """A choice only ever grows, so its past is a prefix, which is cut out when first read.

    Copying it for every token would take quadratic time.
    """

    def __init__(self, growing: CompletionOutput, *, diffs: bool) -> None:
        self._growing = growing
        self._tokens = len(growing.token_ids)
        self._characters = growing.text_diff_offset + len(growing.text_diff)
        super().__init__(
            index=growing.index,
            cumulative_logprob=growing.cumulative_logprob,
            finish_reason=growing.finish_reason,
            stop_reason=growing.stop_reason,
            spec_dec_counters=growing.spec_dec_counters,
            text_diff=growing.text_diff if diffs else "",
            text_diff_offset=growing.text_diff_offset if diffs else self._characters,
            token_ids_diff=growing.token_ids_diff if diffs else [],
            logprobs_diff=growing.logprobs_diff if diffs or growing.logprobs is None else [],
        )
        del self.token_ids, self.logprobs  # uncovers the properties below

    @cached_property
    def text(self) -> str:
        return self._growing.text[: self._characters]

    @cached_property
    def token_ids(self) -> list[int]:  # type: ignore[override]
        return self._growing.token_ids[: self._tokens]

    @cached_property
    def logprobs(self) -> list[dict[int, Logprob]] | None:  # type: ignore[override]
        logprobs = self._growing.logprobs
        return None if logprobs is None else logprobs[: self._tokens]
