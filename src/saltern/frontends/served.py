"""The one path from a caller's input to outputs, for the Python API and every route."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from saltern.contracts.client import EngineClient, Health, wrong_kind
from saltern.contracts.errors import EngineError, InvalidRequest
from saltern.contracts.limits import MAX_PRIORITY, MAX_TOKENIZED, MIN_PRIORITY
from saltern.contracts.media import Media
from saltern.contracts.operating.control import EngineControl
from saltern.contracts.request import ACCEPTED, Request
from saltern.contracts.sampling import SamplingParams
from saltern.contracts.state.monitor import EngineMonitor
from saltern.contracts.tenancy import Namespace, Tenant
from saltern.formats.media.reader import MediaReader
from saltern.frontends.collector import Collector
from saltern.frontends.encoding import ServedEncoder
from saltern.frontends.outputs import CompletionOutput, RequestOutput
from saltern.frontends.probe import probe
from saltern.frontends.prompts.prompt import Prompt
from saltern.frontends.prompts.prompter import Prompter
from saltern.frontends.prompts.truncation import Truncation
from saltern.text.conversation import Conversation
from saltern.text.parsers.markup import ReplyPlan
from saltern.text.parsers.parser import ReplyParser
from saltern.text.speech.whisper import Whisper

Update = tuple[RequestOutput, CompletionOutput | None]
"""A request's one growing output, with the choice that just changed. None means accepted."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A request that has passed every check, and has not started."""

    request: Request
    n: int  # the choices to return: fewer than request.n under best_of
    logprobs: bool  # whether the caller asked for them
    new_parser: Callable[[], ReplyParser] | None = None  # makes one for each choice


@dataclass(frozen=True, slots=True, kw_only=True)
class ServedModel(Prompter):
    """The calls that make prompts and jobs block, and start no work in the engine."""

    engine: EngineClient
    control: EngineControl
    monitor: EngineMonitor
    defaults: SamplingParams
    encoder: ServedEncoder | None = None  # unless the model is a generator
    eos_token_ids: tuple[int, ...] = ()
    reader: MediaReader = field(default_factory=MediaReader)
    speech: Whisper | None = None  # if it is a transcriber

    def require_encoder(self) -> ServedEncoder:
        if self.encoder is None:
            raise wrong_kind(self.info.kind, "embedder", "cross_encoder")
        return self.encoder

    def require_speech(self) -> Whisper:
        if self.speech is None:
            raise wrong_kind(self.info.kind, "transcriber")
        return self.speech

    def prepare_chat(
        self,
        conversation: Conversation,
        params: SamplingParams,
        *,
        prompt: Prompt | Sequence[int] | None = None,
        truncation: Truncation | None = None,
        **settings: Any,
    ) -> Job:
        """A job whose choices come parsed, and whose calls obey the tool choice.

        A `prompt` from `encode_prompt` stands in for the conversation's own. `settings` go to
        `prepare`.
        """
        if prompt is None and truncation is not None:
            prompt = self.chat_prompt(conversation, max_tokens=MAX_TOKENIZED).truncated(truncation)
        elif prompt is None:
            prompt = self.chat_prompt(conversation)
        plan = ReplyPlan(params)
        if self.chat_template is not None:
            tokens = prompt.tokens if isinstance(prompt, Prompt) else prompt
            plan = self.chat_template.plan_reply(conversation, tokens, params)
        job = self.prepare(prompt, plan.params, **{"prompt_param": "messages", **settings})
        return replace(job, new_parser=plan.new_parser)

    def prepare(
        self,
        prompt: Prompt | Sequence[int],
        params: SamplingParams,
        *,
        request_id: str,
        media: tuple[Media, ...] = (),
        cache_salt: str | None = None,
        tenant: Tenant | None = None,
        priority: int = 0,
        stream: bool = False,
        default_max_tokens: int | None = None,
        prompt_param: str = "prompt",
    ) -> Job:
        """Check a request and fill in its defaults.

        `default_max_tokens` applies if neither the request nor the model sets a length. None means
        the rest of the context. A `Prompt` brings its own media, which is decoded after all checks.
        """
        given = prompt.tokens if isinstance(prompt, Prompt) else prompt
        tokens = self._checked_prompt(given, self._limit(None), prompt_param)
        if not tokens:
            raise InvalidRequest(f"{prompt_param} must not be empty", param=prompt_param)
        Namespace(cache_salt=cache_salt)  # checks it
        check_priority(priority)
        sampling = params.resolve(
            self.defaults,
            vocab_size=self.info.vocab_size,
            room=self._checked_room(len(tokens), params),
            default_max_tokens=default_max_tokens,
        )
        n = params.n or 1
        best_of = params.best_of or n
        if best_of > n and sampling.logprobs is None:
            sampling = replace(sampling, logprobs=0)
        request = Request(
            id=request_id,
            prompt=tuple(tokens),
            sampling=sampling,
            n=best_of,
            media=media,
            cache_salt=cache_salt,
            tenant=tenant,
            priority=priority,
        )
        job = Job(request=request, n=n, logprobs=params.logprobs is not None)
        if stream:
            _check_streamable(job)
        if isinstance(prompt, Prompt) and (decoded := prompt.media()):
            return replace(job, request=replace(request, media=decoded))
        return job

    async def run(self, job: Job) -> AsyncGenerator[Update, None]:
        """The first update says that the job is accepted, unless Overloaded is raised instead.

        Closing aborts the job.
        """
        collector = Collector(
            job.request,
            self.tokenizer.vocabulary.pieces,
            logprobs=job.logprobs,
            new_parser=job.new_parser,
        )
        async with aclosing(self.engine.generate(job.request)) as deltas:
            async for delta in deltas:
                accepted = not delta.tokens and delta == ACCEPTED  # the second test is slow
                yield collector.output, None if accepted else collector.add(delta)
        if not collector.output.finished:
            raise EngineError("The engine ended the request before every choice had finished.")
        if job.n < job.request.n:
            collector.keep_best(job.n)

    async def stream(
        self, job: Job
    ) -> AsyncGenerator[tuple[RequestOutput, CompletionOutput], None]:
        """The updates of `run` that change a choice."""
        _check_streamable(job)
        async with aclosing(self.run(job)) as updates:
            async for output, changed in updates:
                if changed is not None:
                    yield output, changed

    async def health(self, *, generate: bool = False) -> Health:
        """Never waits for the engine, unless `generate` asks it to prove itself with a token."""
        health = await self.engine.health()
        if not (generate and health.ok):
            return health
        encoder = None if self.encoder is None else self.encoder.client
        return await probe(self.engine, self.monitor, encoder, self.info.media)

    def _checked_room(self, prompt_length: int, params: SamplingParams) -> int:
        context = self.info.max_model_len
        room = context + 1 - prompt_length  # the last token is never fed back
        for name, count in (("max_tokens", params.max_tokens), ("min_tokens", params.min_tokens)):
            if count is not None and count > room:
                raise InvalidRequest(
                    f"the prompt's {prompt_length} tokens plus {name} {count} make "
                    f"{prompt_length + count}, but the maximum context length is {context} tokens: "
                    f"{name} can be at most {room} for this prompt",
                    param=name,
                )
        return room


def check_priority(priority: object) -> None:
    if type(priority) is not int or not MIN_PRIORITY <= priority <= MAX_PRIORITY:
        message = "priority must be an integer from -2**63 to 2**63 - 1"
        raise InvalidRequest(message, param="priority")


def _check_streamable(job: Job) -> None:
    if job.request.n > job.n:
        raise InvalidRequest(
            f"best_of ({job.request.n}) above n ({job.n}) cannot be streamed, "
            "since the best choices are known only at the end",
            param="best_of",
        )
