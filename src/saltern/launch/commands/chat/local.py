"""A model on this machine, as the one who answers in a chat."""

import asyncio
from collections.abc import Generator

from saltern.contracts.sampling import SamplingParams
from saltern.frontends.outputs import CompletionOutput
from saltern.frontends.served import ServedModel
from saltern.launch.commands.chat.speaker import Ending, Messages, Piece, Settings
from saltern.launch.library.arguments import new_id
from saltern.text.conversation import Conversation
from saltern.text.parsers.events import Reasoning, Text


class LocalSpeaker:
    def __init__(self, model: ServedModel, settings: Settings) -> None:
        model.info.require("generator")
        # A model without a template is refused here, before anything is typed.
        model.chat_prompt(Conversation(messages=[{"role": "user", "content": "Hi"}]))
        self.name = model.name
        self._model = model
        self._params = SamplingParams(**settings)

    def answer(self, messages: Messages) -> Generator[Piece | Ending, None, None]:
        conversation = Conversation(messages=messages)
        job = self._model.prepare_chat(conversation, self._params, request_id=new_id(), stream=True)
        updates = self._model.stream(job)

        async def next_change() -> CompletionOutput:
            return (await anext(updates))[1]

        with asyncio.Runner() as loop:  # it turns Ctrl-C into a cancellation, which aborts the job
            try:
                while True:
                    choice = loop.run(next_change())
                    for event in choice.events_diff:
                        if isinstance(event, Text | Reasoning):
                            yield Piece(event.text, reasoning=isinstance(event, Reasoning))
                    if choice.finish_reason is not None:
                        break
            finally:
                loop.run(updates.aclose())
        yield Ending(tokens=len(choice.token_ids), cut=choice.finish_reason == "length")
