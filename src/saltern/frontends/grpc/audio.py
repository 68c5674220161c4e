"""The recording of a GenerateRequest. The request's prompt is that of Whisper's decoder."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.openengine import schema
from saltern.contracts.sampling import SamplingParams
from saltern.frontends.grpc.errors import Unsupported
from saltern.frontends.outputs import CompletionOutput, RequestOutput
from saltern.frontends.served import Job, ServedModel, Update
from saltern.frontends.speech.transcription import Transcription
from saltern.frontends.speech.window import hear, placeholders
from saltern.text.speech.mel import WINDOW, Samples

_PART = "media[0]"
_ONE_WINDOW = "at most 30 seconds of audio, and a prompt with the language and the task"


@dataclass(frozen=True, slots=True)
class Recording:
    """One that takes several requests, and is answered as if it took one."""

    transcription: Transcription
    samples: Samples
    timestamps: bool
    end: int  # the token

    async def run(self, job: Job) -> AsyncGenerator[Update, None]:
        """As `ServedModel.run`, for the transcription's own job with the caller's additions."""
        self.transcription.job, transcript = job, self.transcription.transcript
        choice = CompletionOutput(index=0, logprobs=[] if job.logprobs else None)
        result = RequestOutput(request_id=job.request.id, prompt_token_ids=[], outputs=[choice])
        async with aclosing(self.transcription.run(self.samples)) as pieces:
            async for piece in pieces:
                if piece is None:
                    yield result, None
                    continue
                text, segment = piece.segment.text, piece.segment
                if self.timestamps:
                    text = f"<|{segment.start:.2f}|>{text}<|{segment.end:.2f}|>"
                choice.extend(text, piece.token_ids, piece.logprobs)
                result.completion_tokens = len(choice.token_ids)
                yield result, choice
        choice.finish_reason = transcript.finish_reason
        choice.extend("", [self.end] if choice.finish_reason == "stop" else [], None)
        result.prompt_token_ids = [job.request.prompt[0]] * transcript.prompt_tokens  # a count
        result.cached_tokens, result.finished = transcript.cached_tokens, True
        result.completion_tokens = len(choice.token_ids)
        yield result, choice


def read_audio(
    message: schema.Message, model: ServedModel, params: SamplingParams, **settings: Any
) -> tuple[Job, Recording | None]:
    """It blocks. With one window and a whole prompt, nothing is left to decide: that is one job."""
    whisper, (source, uuid) = model.require_speech(), _item(message)
    param = message.WhichOneof("input") or "prompt"
    given = message.prompt if param == "prompt" else message.token_ids.ids
    tokens = model.encode_prompt(given, add_special_tokens=False)
    opening, rest = whisper.read_prompt(tokens, param)
    whole = opening.language is not None and tokens == [*whisper.prompt(opening), *rest]
    samples = model.reader.audio(source, part=_PART)
    if whole and len(samples) <= WINDOW:
        media = hear(model, samples, uuid).media
        job = model.prepare(
            [*placeholders(model), *tokens],
            replace(params, temperature=params.temperature or 0),
            media=(media,),
            prompt_param=param,
            **settings,
        )
        rules = whisper.rules(timestamps=opening.timestamps)
        request = replace(job.request, sampling=replace(job.request.sampling, transcript=rules))
        return replace(job, request=request), None
    if rest:
        raise InvalidRequest(
            f"text after {param}'s control tokens needs {_ONE_WINDOW}", param=param
        )
    if model.info.role == "prefill" or message.kv.HasField("session"):
        raise InvalidRequest(f"a hand-off needs {_ONE_WINDOW}", param="media")
    transcription = Transcription(model, opening, params, uuid=uuid, **settings)
    return transcription.job, Recording(transcription, samples, opening.timestamps, whisper.end)


def _item(message: schema.Message) -> tuple[str | bytes, str | None]:
    if (count := len(message.media)) != 1:
        text = f"media must hold one recording for a speech recognition model, got {count} items"
        raise InvalidRequest(text, param="media")
    (item,) = message.media
    if item.modality not in (schema.Modality.UNSPECIFIED, schema.Modality.AUDIO):
        raise Unsupported(_PART, ": its model takes only audio")
    if (source := item.WhichOneof("source")) is None:
        raise InvalidRequest(f"{_PART} needs url, data_uri or raw_bytes", param="media")
    return getattr(item, source), item.uuid or None
