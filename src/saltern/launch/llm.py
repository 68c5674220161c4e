"""`LLM`: a model served inside the caller's own process."""

import asyncio
import atexit
import os
import uuid
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from saltern.contracts.client import EngineClient
from saltern.contracts.errors import EngineError, InvalidOption, InvalidRequest
from saltern.contracts.limits import MAX_PROMPTS
from saltern.contracts.options import DEFAULT_MODEL, EngineOptions, ModelOptions, ServerOptions
from saltern.contracts.sampling import PLAIN_PROMPT_MAX_TOKENS, SamplingParams
from saltern.frontends.outputs import RequestOutput
from saltern.frontends.served import Job, ServedModel
from saltern.launch.blocking import run_all
from saltern.launch.progress import show_progress
from saltern.launch.snapshots import snapshots
from saltern.launch.wiring import load_model

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Loads a hub id, a folder or a GGUF file, and generates from it. Any thread may call it.

    The keywords are the model, compute and capacity options of `saltern serve`.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        _check_names(options)
        self._loaded = load_model(
            os.fspath(model), ModelOptions.pick(options), EngineOptions.pick(options), show_progress
        )
        self._shut_down = False
        # Not when this object is collected: its engine may live on in a ServerContext.
        atexit.register(self.shutdown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    @property
    def engine(self) -> EngineClient:
        return self._loaded.engine

    @property
    def served(self) -> ServedModel:
        """What a `ServerContext` takes, to serve this model over HTTP."""
        return self._loaded.served

    @property
    def hf_model_dir(self) -> Path:
        return self._loaded.checkpoint.folder

    @property
    def hf_model_config(self) -> Mapping[str, Any]:
        """The contents of config.json, or a GGUF file's metadata in the same terms."""
        return self._loaded.checkpoint.config

    @property
    def encode_limits(self) -> None:
        """The limits of an encoder. A model that generates has none."""
        return None

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        cache_salt: str | None = None,
    ) -> list[RequestOutput]:
        """Continue one prompt (text or token ids) or a list of them. Always returns a list."""
        self._check_open()
        single = isinstance(prompts, str) or _holds(prompts, Integral)
        batch = _batch(prompts, "prompts", single=single)
        jobs = [
            self._completion_job(prompt, each, cache_salt, stream=False)
            for prompt, each in zip(batch, _spread(params, len(batch)), strict=True)
        ]
        return run_all(self.served.complete, jobs)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        cache_salt: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        allow_special_tokens: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or a list of them. Always returns a list."""
        self._check_open()
        batch = _batch(messages, "messages", single=not _holds(messages, list, tuple))
        jobs = []
        for conversation, each in zip(batch, _spread(params, len(batch)), strict=True):
            prompt = self.served.encode_chat(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                allow_special_tokens=allow_special_tokens,
                chat_template_kwargs=chat_template_kwargs,
            )
            job = self.served.prepare(
                prompt, each, request_id=_new_id(), cache_salt=cache_salt, prompt_param="messages"
            )
            jobs.append(job)
        return run_all(self.served.complete, jobs)

    async def generate_async(
        self, prompt: Prompt, params: SamplingParams | None = None, *, cache_salt: str | None = None
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield the output so far each time it grows. Closing the iterator aborts the request.

        An item never changes once yielded, and its diffs hold only what is new in it.
        """
        self._check_open()
        (each,) = _spread(params, 1)
        job = await asyncio.to_thread(self._completion_job, prompt, each, cache_salt, stream=True)
        async with aclosing(snapshots(self.served.stream(job))) as outputs:
            async for output in outputs:
                yield output

    def shutdown(self) -> None:
        """Stop the engine and free its memory. Open and later calls raise `EngineError`."""
        self._shut_down = True
        self._loaded.engine.close()
        atexit.unregister(self.shutdown)

    def _check_open(self) -> None:
        if self._shut_down:
            raise EngineError("This LLM has been shut down.")

    def _completion_job(
        self, prompt: Prompt, params: SamplingParams, cache_salt: str | None, *, stream: bool
    ) -> Job:
        return self.served.prepare(
            self.served.encode_prompt(prompt),
            params,
            request_id=_new_id(),
            cache_salt=cache_salt,
            stream=stream,
            default_max_tokens=PLAIN_PROMPT_MAX_TOKENS,
        )


def _check_names(options: Mapping[str, object]) -> None:
    # Accepting a key that guards nothing would be worse than refusing it.
    if network := [each.name for each in ServerOptions.describe() if each.name in options]:
        raise InvalidOption(
            f"LLM opens no socket, so {', '.join(network)} would do nothing. Use `saltern serve`, "
            "or run saltern.frontends.http.create_app(ServerContext(model=llm.served, "
            "api_key=..., admin_key=...)) in your own web server."
        )
    known = [each.name for each in ModelOptions.describe() + EngineOptions.describe()]
    if unknown := sorted(options.keys() - known):
        raise InvalidOption(
            f"LLM has no option {', '.join(unknown)}. Its options are {', '.join(known)}."
        )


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
