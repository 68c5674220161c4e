"""LMDeploy's own route: one plain prompt in, and text with its token ids out."""

from collections.abc import Sequence
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response

from saltern.contracts.errors import InvalidRequest
from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.fields import SamplingFields, TopCount
from saltern.frontends.http.dialects.generation import Part, Stamp, answer
from saltern.frontends.http.dialects.logprobs import chosen_pairs, top_pairs
from saltern.frontends.http.dialects.media import ImageDataFields
from saltern.frontends.http.dialects.usage import Usage
from saltern.frontends.http.wire.access import require_service
from saltern.frontends.http.wire.body import Items, Unsupported, documented
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import event
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.http.wire.streams import UNTIL_DONE
from saltern.frontends.outputs import RequestOutput
from saltern.frontends.prompts.prompt import Prompt
from saltern.frontends.served import Job, ServedModel
from saltern.frontends.wording import respelled

DEFAULT_MAX_TOKENS = 128


class GenerateBody(SamplingFields, ImageDataFields):
    prompt: str | None = None
    input_ids: Items[int] | None = None
    add_special_tokens: bool = True
    top_logprobs_num: TopCount = 0

    unsupported: ClassVar[Unsupported] = {
        **{name: each for name, each in SamplingFields.unsupported.items() if name != "image_data"},
        "echo": (False,),
        "logprob_start_len": (-1,),
        "logprobs": (False,),
        "n": (1,),
        "prompt_logprobs": (),
        "sampling_params": ({},),  # SGLang's body, for a route of the same name
    }


def generate_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("generate", require_service(context))

    @router.post("/generate", openapi_extra=documented(GenerateBody))
    async def generate(request: Request) -> Response:
        """Continue a `prompt`, or `input_ids`, with no chat template."""
        return await answer(request, GenerateBody, _Generate, context, intake, id_prefix="gen-")

    @router.post("/v1/chat/interactive", include_in_schema=False)
    async def interactive() -> Response:
        raise InvalidRequest(
            "/v1/chat/interactive is deprecated, and this server keeps no conversations. "
            "Send the whole conversation to /v1/chat/completions; its start will be cached."
        )

    return router


class _Generate:
    framing = UNTIL_DONE

    def __init__(self, body: GenerateBody, model: ServedModel, stamp: Stamp) -> None:
        try:
            self.jobs = [_job(body, model, stamp.id)]
        except InvalidRequest as error:
            given = {"prompt": "input_ids"} if body.prompt is None and body.input_ids else {}
            raise respelled(error, body.spellings | given) from None
        self._body = body
        self._stamp = stamp

    def whole(self, parts: Sequence[Part], usage: Usage) -> object:
        return self._reply(parts[0], usage)

    def opening(self, result: RequestOutput, usage: Usage) -> bytes:
        return b""

    def events(self, part: Part, usage: Usage) -> bytes:
        return event(self._reply(part, usage))

    def closing(self, usage: Usage) -> bytes:
        return b""

    def _reply(self, part: Part, usage: Usage) -> dict[str, Any]:
        body, choice = self._body, part.choice
        meta: dict[str, Any] = {
            "id": self._stamp.id,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "finish_reason": choice.finish_reason and {"type": choice.finish_reason},
            "stop_reason": choice.stop_reason,
            "output_token_logprobs": chosen_pairs(part) if body.return_logprob else None,
            "routed_experts": None,
            "system_fingerprint": self._stamp.fingerprint,
        }
        if body.top_logprobs_num:
            meta["output_top_logprobs"] = top_pairs(part, body.top_logprobs_num)
        return {"text": part.text, "output_ids": part.tokens, "meta_info": meta}


def _job(body: GenerateBody, model: ServedModel, reply_id: str) -> Job:
    given = [prompt for prompt in (body.prompt, body.input_ids) if prompt is not None]
    if len(given) != 1:
        raise InvalidRequest("give exactly one of prompt and input_ids", param="prompt")
    if body.top_logprobs_num and not body.return_logprob:
        message = "top_logprobs_num needs return_logprob to be true"
        raise InvalidRequest(message, param="top_logprobs_num")
    param, framed = "prompt" if body.input_ids is None else "input_ids", body.add_special_tokens
    prompt: Prompt | list[int]
    if body.image_data:
        cut = body.truncation(model)
        prompt = body.with_images(given[0], model, param, cut, add_special_tokens=framed)
    else:
        prompt = body.prompt_tokens(given[0], model, add_special_tokens=framed)
    return model.prepare(
        prompt,
        body.sampling_params(logprobs=body.top_logprobs_num or None, prompt_logprobs=None),
        request_id=reply_id,
        cache_salt=body.cache_salt,
        priority=body.priority,
        stream=body.stream,
        default_max_tokens=DEFAULT_MAX_TOKENS,
        prompt_param=param,
    )
