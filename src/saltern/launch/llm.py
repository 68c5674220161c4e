"""`LLM`: a model for a Python program, in its own process or in a worker."""

import asyncio
import atexit
import os
import threading
import time
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import numpy as np
import numpy.typing as npt

from saltern.contracts.client import EngineClient, Health
from saltern.contracts.encoding import EncodeLimits, EncodeRequest
from saltern.contracts.errors import SHUT_DOWN, EngineError, InvalidOption, InvalidRequest
from saltern.contracts.limits import MAX_PROMPTS
from saltern.contracts.options import (
    DEFAULT_MODEL,
    Seconds,
)
from saltern.contracts.sampling import PLAIN_PROMPT_MAX_TOKENS, SamplingParams
from saltern.contracts.tenancy import Tenant
from saltern.frontends import discovery
from saltern.frontends.batch import Batch
from saltern.frontends.cache_control import CacheControl
from saltern.frontends.encoding import Inputs, Rows, Texts
from saltern.frontends.kv_json import event_json
from saltern.frontends.outputs import RequestOutput
from saltern.frontends.served import Job, ServedModel, check_priority
from saltern.launch.blocking import run_blocking
from saltern.launch.governor import ResourceGovernor
from saltern.launch.hosting import (
    attach_info,
    host,
    in_anothers_worker,
)
from saltern.launch.snapshots import snapshots
from saltern.text.conversation import Conversation
from saltern.text.inputs import Cut

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Loads a hub id, a folder or a GGUF file, and runs it. Any thread may call it.

    The keywords are the options of `saltern serve`, but for those that need a port.
    `attach_to` shares another process's engine, given its `multi_frontend_attach_info()`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        engine_in_worker_process: bool | None = None,
        attach_to: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        if attach_to is None:
            self._hosted = host(os.fspath(model), engine_in_worker_process, options)
        elif options or model != DEFAULT_MODEL or engine_in_worker_process is not None:
            raise InvalidOption("attach_to takes no model and no options: its engine has them.")
        else:
            self._hosted = in_anothers_worker(attach_to)
        self._lock = threading.RLock()
        self._fatal_error: BaseException | None = None
        self._shutdown_started = False
        # Not when this object is collected: its engine may live on in a ServerContext.
        atexit.register(self.shutdown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    @property
    def engine(self) -> EngineClient:
        return self.served.engine

    @property
    def served(self) -> ServedModel:
        """What a `ServerContext` takes, to serve this model over HTTP."""
        return self._hosted.served

    @property
    def hf_model_dir(self) -> Path:
        return self._hosted.checkpoint.folder

    @property
    def hf_model_config(self) -> Mapping[str, Any]:
        """The contents of config.json, or a GGUF file's metadata in the same terms."""
        return self._hosted.checkpoint.config

    @property
    def encode_limits(self) -> EncodeLimits | None:
        """What one step of an encoder holds. A model that generates has no such limits."""
        return self.served.info.encode_limits

    @property
    def engine_in_worker_process(self) -> bool:
        return self._hosted.directory is not None

    @property
    def multi_frontend_ipc_dir(self) -> str | None:
        """The private directory of the engine's worker, while there is one."""
        directory = self._hosted.directory
        if directory is None or self._shutdown_started or self.fatal_error is not None:
            return None
        return str(directory.path)

    @property
    def shutdown_started(self) -> bool:
        return self._shutdown_started

    @property
    def fatal_error(self) -> BaseException | None:
        """The first error that stopped the engine for good, if one has."""
        with self._lock:
            facts = self.served.monitor.processes()
            if self._fatal_error is None and not self._shutdown_started and facts.phase == "fatal":
                self._fatal_error = EngineError(facts.detail)
            return self._fatal_error

    def record_fatal_error(self, error: BaseException) -> None:
        """Stop the engine, failing open and later calls. Only the first error is kept."""
        with self._lock:
            if self.fatal_error is not None:
                return
            self._fatal_error = error
        self._hosted.stop(_why_stopped(error))

    def multi_frontend_attach_info(self) -> dict[str, str]:
        """For `LLM(attach_to=...)` in another process of this user. It can be sent as JSON."""
        if self._hosted.directory is None:
            raise InvalidOption(
                "There is nothing to attach to: this engine has no worker process. "
                "Start it with LLM(..., engine_in_worker_process=True)."
            )
        if self.multi_frontend_ipc_dir is None:
            raise InvalidOption("There is nothing to attach to: the engine has stopped.")
        return attach_info(self._hosted.directory)

    def health(self) -> Health:
        """What /health answers. It never waits for the engine."""
        return run_blocking(self.served.health())

    def health_generate(self) -> Health:
        """What /health_generate answers, after running a token."""
        return run_blocking(self.served.health(generate=True))

    @property
    def resource_governor(self) -> ResourceGovernor:
        self.served.info.require("generator")
        return ResourceGovernor(self.served)

    def get_kv_cache_capacity(self) -> dict[str, int]:
        """The size of the cache in memory, under TensorRT-LLM's names."""
        self.served.info.require("generator")
        load = run_blocking(self.engine.load())
        blocks, size = load.total_kv_blocks, load.kv_block_size
        return {"maxNumBlocks": blocks, "tokensPerBlock": size, "maxNumTokens": blocks * size}

    def get_kv_cache_load(self) -> dict[str, Any]:
        """The blocks that live requests hold, under TensorRT-LLM's names. It never waits."""
        self.served.info.require("generator")
        load = run_blocking(self.engine.load())
        totals = {
            "timestampUnixNanos": time.time_ns(),
            "usedKvBlocks": load.used_kv_blocks,
            "totalKvBlocks": load.total_kv_blocks,
        }
        rank = {"rank": 0, **totals, "runningRequests": load.running_requests}
        return {**totals, "ranks": [rank]}

    def get_openengine_discovery(self) -> dict[str, Any]:
        """What gRPC's clients learn of an engine, as plain values under OpenEngine's names."""
        self.served.info.require("generator")
        return {
            "server": discovery.server_facts(self.served),
            "model": discovery.model_facts(self.served, str(self.hf_model_dir)),
            "kv_event_sources": discovery.event_sources(self.served.info),
        }

    def get_kv_cache_events(self, timeout: float | None = None) -> list[dict[str, Any]]:
        """The cache's events since the last call. If there are none, wait `timeout` seconds."""
        self._check_generator()
        try:
            wait_s = 0.0 if timeout is None else Seconds(0).check(timeout)
        except ValueError as error:
            raise InvalidRequest(f"timeout {error}", param="timeout") from None
        events = run_blocking(CacheControl(self.served).take_events(wait_s))
        return [msgspec.to_builtins(event_json(each, self.served.info)) for each in events]

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        cache_salt: str | None = None,
        tenant: Tenant | str | None = None,
        priority: int = 0,
    ) -> list[RequestOutput]:
        """Continue one prompt (text or token ids) or a list of them. Always returns a list."""
        self._check_generator()
        single = isinstance(prompts, str) or _holds(prompts, Integral)
        batch = _batch(prompts, "prompts", single=single)
        jobs = [
            self._completion_job(prompt, each, cache_salt, tenant, priority, stream=False)
            for prompt, each in zip(batch, _spread(params, len(batch)), strict=True)
        ]
        return self._complete(jobs)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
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
        batch = _batch(messages, "messages", single=not _holds(messages, list, tuple))
        jobs, owner = [], _tenant(tenant)
        served = self.served.within(None if owner is None else owner.name, cache_salt)
        for history, each in zip(batch, _spread(params, len(batch)), strict=True):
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
            job = served.prepare_chat(
                conversation,
                each,
                request_id=_new_id(),
                cache_salt=cache_salt,
                tenant=owner,
                priority=priority,
            )
            jobs.append(job)
        return self._complete(jobs)

    async def generate_async(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        cache_salt: str | None = None,
        tenant: Tenant | str | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the output so far each time it grows. Closing the iterator aborts the request.

        An item never changes once yielded, and its diffs hold only what is new in it.
        """
        self._check_generator()
        (each,) = _spread(params, 1)
        job = await asyncio.to_thread(
            self._completion_job, prompt, each, cache_salt, tenant, priority, stream=True
        )
        async with aclosing(snapshots(self.served.stream(job))) as outputs:
            async for output in outputs:
                yield output

    def encode(
        self,
        texts: Inputs,
        *,
        dimensions: int | None = None,
        add_special_tokens: bool = True,
        truncate_prompt_tokens: int | None = None,
        truncation_side: Literal["left", "right"] = "right",
        use_activation: bool | None = None,
        tenant: Tenant | str | None = None,
        priority: int = 0,
    ) -> npt.NDArray[np.float32]:
        """A row for each text or list of token ids: its embedding, or a score for each label."""
        self._check_open()
        request = self.served.require_encoder().prepare(
            texts,
            Cut(tokens=truncate_prompt_tokens, side=truncation_side),
            request_id=_new_id(),
            param="texts",
            add_special_tokens=add_special_tokens,
            dimensions=dimensions,
            activation=use_activation,
        )
        rows = self._encode(request, tenant, priority)
        return np.frombuffer(rows.data, np.float32).reshape(-1, rows.width)

    def score(
        self,
        queries: Texts,
        documents: Texts,
        *,
        truncate_prompt_tokens: int | None = None,
        truncation_side: Literal["left", "right"] = "right",
        use_activation: bool | None = None,
        tenant: Tenant | str | None = None,
        priority: int = 0,
    ) -> npt.NDArray[np.float32]:
        """Score each document against one query, or its own. Several labels give each a row."""
        self._check_open()
        scoring = self.served.require_encoder().prepare_scores(
            queries,
            documents,
            Cut(tokens=truncate_prompt_tokens, side=truncation_side),
            request_id=_new_id(),
            params=("queries", "documents"),
            activation=use_activation,
        )
        rows = self._encode(scoring.request, tenant, priority)
        scores = np.array(scoring.scores(rows), np.float32)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Open and later calls raise `EngineError`."""
        with self._lock:
            error = self.fatal_error
            self._shutdown_started = True
        self._hosted.stop(_why_stopped(error))
        self._hosted.wait()
        self.served.reader.close()
        atexit.unregister(self.shutdown)

    def _check_open(self) -> None:
        error = self.fatal_error
        if error is not None or self._shutdown_started:
            raise EngineError(_why_stopped(error)) from error

    def _check_generator(self) -> None:
        self._check_open()
        self.served.info.require("generator")

    def _encode(self, request: EncodeRequest, tenant: Tenant | str | None, priority: int) -> Rows:
        check_priority(priority)
        request = replace(request, tenant=_tenant(tenant), priority=priority, admitted=True)
        return run_blocking(self.served.require_encoder().run(request))

    def _complete(self, jobs: Sequence[Job]) -> list[RequestOutput]:
        """A call that blocks waits its turn, however long the queue is."""
        return run_blocking(Batch(self.served, jobs, admitted=True).complete())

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
            request_id=_new_id(),
            cache_salt=cache_salt,
            tenant=_tenant(tenant),
            priority=priority,
            stream=stream,
            default_max_tokens=PLAIN_PROMPT_MAX_TOKENS,
        )


def _why_stopped(error: BaseException | None) -> str:
    if error is None:
        return SHUT_DOWN
    if isinstance(error, EngineError):
        return str(error)
    return f"The engine was stopped by a fatal error: {type(error).__name__}: {error}"


def _tenant(given: Tenant | str | None) -> Tenant | None:
    return given if given is None or isinstance(given, Tenant) else Tenant(given)


def _new_id() -> str:
    return uuid.uuid4().hex


def _holds(items: object, *kinds: type) -> bool:
    return isinstance(items, Sequence) and len(items) > 0 and isinstance(items[0], kinds)


def _batch(given: object, name: str, *, single: bool) -> Sequence[Any]:
    if single:
        return [given]
    if not isinstance(given, Sequence):
        raise InvalidRequest(f"{name} must be a list, got {type(given).__name__}", param=name)
    if not 1 <= len(given) <= MAX_PROMPTS:
        raise InvalidRequest(
            f"{name} must hold 1 to {MAX_PROMPTS} items, got {len(given)}", param=name
        )
    return given


def _spread(params: object, count: int) -> Sequence[SamplingParams]:
    """Give each of `count` prompts its parameters."""
    if params is None:
        params = SamplingParams()
    if isinstance(params, SamplingParams):
        return [params] * count
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise InvalidRequest("params must be a SamplingParams or a list of them", param="params")
    if len(params) != count:
        raise InvalidRequest(f"got {len(params)} params for {count} prompts", param="params")
    return params
