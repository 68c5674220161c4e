"""`LLM`: a model for a Python program, in its own process or in a worker."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

from saltern.contracts.adapters import Adapter
from saltern.contracts.sampling import PLAIN_PROMPT_MAX_TOKENS, SamplingParams
from saltern.contracts.tenancy import Tenant
from saltern.frontends.adapters import Adapters
from saltern.frontends.job_group import JobGroup
from saltern.frontends.outputs import RequestOutput
from saltern.frontends.served import Job
from saltern.frontends.speech.transcription import Transcription
from saltern.launch.library.arguments import as_batch, as_tenant, holds, new_id, spread
from saltern.launch.library.blocking import run_blocking
from saltern.launch.library.controls import Controls
from saltern.launch.library.encoding import Encoding
from saltern.launch.library.snapshots import snapshots
from saltern.launch.library.speech import Audio, transcribe_all
from saltern.launch.library.waves import in_waves
from saltern.text.conversation import Conversation
from saltern.text.speech.transcript import Transcript
from saltern.text.speech.whisper import Task

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM(Encoding, Controls):
    """Loads a hub id, a folder or a GGUF file, and runs it. Any thread may call it.

    The keywords are the options of `saltern serve`, `config` among them. It listens only
    if it is given a `port`, and takes no option from a variable.
    `attach_to` shares another process's engine, given its `multi_frontend_attach_info()`.
    """

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        adapter: str | None = None,
        cache_salt: str | None = None,
        tenant: Tenant | str | None = None,
        priority: int = 0,
    ) -> list[RequestOutput]:
        """Continue one prompt (text or token ids) or a list of them. Always returns a list."""
        self._check_generator()
        single = isinstance(prompts, str) or holds(prompts, Integral)
        batch = as_batch(prompts, "prompts", single=single)
        jobs = [
            self._completion_job(prompt, each, cache_salt, tenant, priority, stream=False)
            for prompt, each in zip(batch, spread(params, len(batch)), strict=True)
        ]
        return self._complete([jobs], adapter)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        adapter: str | None = None,
        cache_salt: str | None = None,
        tenant: Tenant | str | None = None,
        priority: int = 0,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        enable_thinking: bool | None = None,
        reasoning_effort: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        allow_special_tokens: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or a list of them. Always returns a list."""
        self._check_generator()
        batch = as_batch(messages, "messages", single=not holds(messages, list, tuple))
        makers, owner = [], as_tenant(tenant)
        served = self.served.within(None if owner is None else owner.name, cache_salt)
        for history, each in zip(batch, spread(params, len(batch)), strict=True):
            conversation = Conversation(
                messages=history,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                enable_thinking=enable_thinking,
                reasoning_effort=reasoning_effort,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                allow_special_tokens=allow_special_tokens,
                chat_template_kwargs=chat_template_kwargs,
                mm_processor_kwargs=mm_processor_kwargs,
                media_io_kwargs=media_io_kwargs,
            )
            make = partial(
                served.prepare_chat,
                conversation,
                each,
                request_id=new_id(),
                cache_salt=cache_salt,
                tenant=owner,
                priority=priority,
            )
            makers.append(make)
        most_tile_bytes = served.vision.max_tile_bytes if served.vision else 0
        return self._complete(in_waves(makers, most_tile_bytes), adapter)

    async def generate_async(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        adapter: str | None = None,
        cache_salt: str | None = None,
        tenant: Tenant | str | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the output so far each time it grows. Closing the iterator aborts the request.

        An item never changes once yielded, and its diffs hold only what is new in it.
        """
        self._check_generator()
        (each,) = spread(params, 1)
        job = await asyncio.to_thread(
            self._completion_job, prompt, each, cache_salt, tenant, priority, stream=True
        )
        with Adapters(self.served).held(adapter, "adapter") as held:
            async with aclosing(snapshots(self.served.stream(_adapted(job, held)))) as outputs:
                async for output in outputs:
                    yield output

    def transcribe(
        self,
        audio: Audio | Sequence[Audio],
        params: Params = None,
        *,
        language: str | None = None,
        task: Task = "transcribe",
        prompt: str = "",
        timestamps: bool = False,
        fallback: bool = True,
        cache_salt: str | None = None,
        tenant: Tenant | str | None = None,
        priority: int = 0,
    ) -> list[Transcript]:
        """The words of one recording or a list of them. Always returns a list.

        Each is a path, a file's bytes, or an array of samples at 16 kHz.
        """
        self._check_open()
        opening = self.served.require_speech().opening(prompt, language, task, timestamps)
        batch = as_batch(audio, "audio", single=not isinstance(audio, list | tuple))
        works = [
            Transcription(
                self.served,
                opening,
                each,
                request_id=new_id(),
                fallback=fallback,
                cache_salt=cache_salt,
                tenant=as_tenant(tenant),
                priority=priority,
            )
            for each in spread(params, len(batch))
        ]
        return run_blocking(transcribe_all(self.served, batch, works))

    def _complete(self, waves: Iterable[list[Job]], adapter: str | None) -> list[RequestOutput]:
        """A call that blocks waits its turn, however long the queue is."""
        results = []
        with Adapters(self.served).held(adapter, "adapter") as held:
            for jobs in waves:
                batch = JobGroup(self.served, [_adapted(job, held) for job in jobs], admitted=True)
                results += run_blocking(batch.complete())
        return results

    def _completion_job(
        self,
        prompt: Prompt,
        params: SamplingParams,
        cache_salt: str | None,
        tenant: Tenant | str | None,
        priority: int,
        *,
        stream: bool,
    ) -> Job:
        return self.served.prepare(
            self.served.encode_prompt(prompt),
            params,
            request_id=new_id(),
            cache_salt=cache_salt,
            tenant=as_tenant(tenant),
            priority=priority,
            stream=stream,
            default_max_tokens=PLAIN_PROMPT_MAX_TOKENS,
        )


def _adapted(job: Job, adapter: Adapter | None) -> Job:
    return job if adapter is None else replace(job, request=replace(job.request, adapter=adapter))
