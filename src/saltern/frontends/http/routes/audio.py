"""OpenAI's transcriptions and translations."""

import math
import uuid
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, WithJsonSchema

from saltern.contracts.errors import EngineError, InvalidRequest
from saltern.contracts.sampling import SamplingParams
from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.call import CallFields, check_model
from saltern.frontends.http.dialects.ticket import Ticket
from saltern.frontends.http.wire.access import has_foreign_origin, require_service
from saltern.frontends.http.wire.body import Unsupported, checked_body, documented
from saltern.frontends.http.wire.errors import HttpError
from saltern.frontends.http.wire.form import FORM, boundary_of, parse_form
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import event, json_response
from saltern.frontends.http.wire.request_log import note
from saltern.frontends.http.wire.router import group_router, when_answered
from saltern.frontends.http.wire.streams import Events, EventStream, interleave, while_connected
from saltern.frontends.served import ServedModel
from saltern.frontends.speech.transcription import Transcription
from saltern.text.speech.languages import NAMES
from saltern.text.speech.mel import Samples
from saltern.text.speech.transcript import Transcript
from saltern.text.speech.whisper import Task

_LISTS = frozenset(("include", "languages", "timestamp_granularities"))
_FALSE = ("false", "False", "0")
_TEXT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class AudioBody(CallFields):
    model_config = ConfigDict(strict=False)  # every field of a form is text

    unsupported: ClassVar[Unsupported] = {
        "keywords": (),
        "known_speaker_names": (),
        "known_speaker_references": (),
        # The routes for text take these.
        "logit_bias": (),
        "max_tokens": (),
        "stop": (),
        # The rest are vLLM's.
        "hotwords": (),
        "length_penalty": ("1", "1.0"),
        "max_completion_tokens": (),
        "n": ("1",),
        "stream_continuous_usage_stats": _FALSE,
        "to_language": (),
        "use_beam_search": _FALSE,
    }

    file: Annotated[
        bytes, Field(repr=False), WithJsonSchema({"type": "string", "format": "binary"})
    ]
    session_id: Annotated[int, Field(ge=-(2**63), lt=2**63)] = -1  # text would pass as a label
    language: str | None = None
    languages: tuple[str, ...] = ()
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: tuple[Literal["segment"], ...] = ()
    include: tuple[Literal["logprobs"], ...] = ()
    chunking_strategy: Literal["auto"] = "auto"
    temperature: Annotated[float, Field(ge=0, le=1)] = 0
    temperature_fallback: bool = True
    seed: int | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None

    def prepare(self, model: ServedModel, task: Task, reply_id: str) -> Transcription:
        self._check_format()
        whisper = model.require_speech()
        if self.language is not None and self.languages:
            raise InvalidRequest("languages cannot be combined with language", param="languages")
        timestamps = self.response_format not in ("json", "text")
        opening = whisper.opening(self.prompt, self.language, task, timestamps)
        shared = SamplingParams.__dataclass_fields__.keys() & type(self).model_fields.keys()
        return Transcription(
            model,
            opening,
            SamplingParams(**{name: getattr(self, name) for name in shared}),
            request_id=reply_id,
            languages=[whisper.language_code(each, "languages") for each in self.languages],
            fallback=self.temperature_fallback,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )

    def _check_format(self) -> None:
        for name, formats in (
            ("timestamp_granularities", ("verbose_json",)),
            ("include", ("json",)),
            ("stream", ("json", "text")),
        ):
            if getattr(self, name) and self.response_format not in formats:
                rule = f"a response_format of {' or '.join(formats)}, got {self.response_format}"
                raise InvalidRequest(f"{name} needs {rule}", param=name)


def audio_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("audio", require_service(context))

    @router.post("/v1/audio/transcriptions", openapi_extra=documented(AudioBody, media_type=FORM))
    async def transcriptions(request: Request) -> Response:
        """The words of a recording, in its own language. Needs a speech recognition model."""
        return await _answer(request, "transcribe", context, intake)

    @router.post("/v1/audio/translations", openapi_extra=documented(AudioBody, media_type=FORM))
    async def translations(request: Request) -> Response:
        """The words of a recording, in English. Needs a speech recognition model."""
        return await _answer(request, "translate", context, intake)

    return router


async def _answer(request: Request, task: Task, context: ServerContext, intake: Intake) -> Response:
    model, workers = context.model, intake.workers_of(request)
    model.require_speech()
    body = await _read(request, context, intake)
    check_model(body.model, model)
    ticket = Ticket(request, model, body.session)
    reply_id = f"audio-{body.request_id or uuid.uuid4().hex}"
    work = await workers.run(len(body.prompt), partial(body.prepare, model, task, reply_id))
    work.job = ticket.applied_to(work.job)
    note(request.scope, reply_id=reply_id)
    when_answered(request, partial(_note_usage, request, work.transcript))
    intake.media_of(request)(model.require_speech().window_bytes)
    decode = partial(model.reader.audio, body.file, part="file")
    samples = await while_connected(request.receive, model.reader.run(decode))
    reply = _Reply(body, task, model, work.transcript)
    if body.stream:
        events = reply.events(work, samples, ticket)
        return EventStream(interleave([events], keep_alive_s=context.keep_alive_s))
    await while_connected(request.receive, work.complete(samples))
    ticket.release()
    return await workers.run(16 * len(work.transcript.token_ids), reply.whole)


async def _read(request: Request, context: ServerContext, intake: Intake) -> AudioBody:
    # Any web page can post a form, without the browser asking us first. It cannot add a key.
    if has_foreign_origin(request) and context.keyring.empty:
        allowed = {origin.lower() for origin in context.allowed_origins}
        if not allowed & {"*", request.headers["origin"].lower()}:
            raise HttpError(403, "a form from another origin needs --allowed-origins, or a key")
    boundary = boundary_of(request.headers.get("content-type", ""))
    data = await intake.read_bytes(request)
    return await intake.workers_of(request).run(
        len(data), lambda: checked_body(parse_form(data, boundary, lists=_LISTS), AudioBody)
    )


def _note_usage(request: Request, transcript: Transcript) -> None:
    if transcript.duration:
        note(
            request.scope,
            audio_s=round(transcript.duration, 2),
            prompt_tokens=transcript.prompt_tokens,
            cached_tokens=transcript.cached_tokens,
            completion_tokens=len(transcript.token_ids),
        )


class _Reply:
    def __init__(
        self, body: AudioBody, task: Task, model: ServedModel, transcript: Transcript
    ) -> None:
        self._format, self._scored = body.response_format, bool(body.include)
        self._task, self._transcript = task, transcript
        self._pieces = model.tokenizer.vocabulary.pieces

    def whole(self) -> Response:
        transcript = self._finished()
        if (media_type := _TEXT_TYPES.get(self._format)) is not None:
            write = {"srt": transcript.srt, "vtt": transcript.vtt}.get(self._format)
            return Response(write() if write else f"{transcript.text}\n", media_type=media_type)
        usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
        fields = {"text": transcript.text, "usage": usage}
        if self._format == "json":
            return json_response({**fields, **self._languages(), **self._logprobs(0)})
        code = "en" if self._task == "translate" else transcript.language or "en"
        details = {
            "task": self._task,
            "language": NAMES.get(code, code),
            "duration": transcript.duration,
            "segments": transcript.segments,
        }
        return json_response({**details, **fields})

    async def events(self, work: Transcription, samples: Samples, ticket: Ticket) -> Events:
        sent = 0
        async with aclosing(work.run(samples)) as pieces:
            async for piece in pieces:
                if piece is None:
                    yield b""  # accepted, so the status is known
                    continue
                scores, sent = self._logprobs(sent), sent + len(piece.token_ids)
                yield event({"type": "transcript.text.delta", "delta": piece.text, **scores})
        ticket.release()
        transcript = self._finished()
        read, written = transcript.prompt_tokens, len(transcript.token_ids)
        counts = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        fields = {"text": transcript.text, "usage": {"type": "tokens", **counts}}
        yield event(
            {"type": "transcript.text.done", **fields, **self._languages(), **self._logprobs(0)}
        )

    def _finished(self) -> Transcript:
        """No format can mark a transcript as partial, so none is sent."""
        if self._transcript.finish_reason == "abort":
            raise EngineError("An operator aborted the request before the recording's end.")
        return self._transcript

    def _languages(self) -> dict[str, Any]:
        code = self._transcript.language
        return {"languages": [] if code is None else [{"code": code}]}

    def _logprobs(self, first: int) -> dict[str, Any]:
        if not self._scored:
            return {}
        pieces = (self._pieces[token] for token in self._transcript.token_ids[first:])
        entries = [
            {"token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}
            for piece, logprob in zip(pieces, self._transcript.logprobs[first:], strict=True)
        ]
        return {"logprobs": entries}
