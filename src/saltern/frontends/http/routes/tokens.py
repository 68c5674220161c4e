"""Text to token ids and back, and how likely a text is, in vLLM's and LMDeploy's shapes."""

import math
import uuid
from functools import partial
from typing import Annotated, ClassVar

from fastapi import APIRouter, Request, Response

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_PROMPTS, MAX_TOKENIZED
from saltern.contracts.sampling import SamplingParams
from saltern.contracts.sampling_checks import check_token_ids
from saltern.frontends.context import ServerContext
from saltern.frontends.http.dialects.call import CallFields, choose_model
from saltern.frontends.http.dialects.generation import group_of
from saltern.frontends.http.dialects.logprobs import token_name
from saltern.frontends.http.dialects.media import prepared
from saltern.frontends.http.dialects.template_fields import Messages, TemplateFields
from saltern.frontends.http.dialects.ticket import Ticket
from saltern.frontends.http.wire.access import require_service
from saltern.frontends.http.wire.body import Body, Items, Unsupported, described, documented
from saltern.frontends.http.wire.errors import unavailable
from saltern.frontends.http.wire.intake import Intake
from saltern.frontends.http.wire.replies import json_response
from saltern.frontends.http.wire.request_log import note
from saltern.frontends.http.wire.router import group_router
from saltern.frontends.http.wire.streams import while_connected
from saltern.frontends.outputs import RequestOutput
from saltern.frontends.served import Job, ServedModel
from saltern.frontends.wording import respelled
from saltern.text.conversation import Conversation
from saltern.text.tokenizer import TokenLimit

_AS_INPUT = {"prompt": "input", "messages": "input"}


class TokenizeBody(TemplateFields):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Items[int]


class EncodeBody(Body):
    model: str | None = None
    input: Annotated[str | Items[str], described("a string or a list of strings")]
    do_preprocess: bool = False
    add_bos: bool = True


class PerplexityBody(CallFields):
    input: Annotated[str | Items[int], described("a string or a list of token ids")]

    unsupported: ClassVar[Unsupported] = {"stream": (False,)}


def tokens_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("tokens", require_service(context))

    @router.post("/tokenize", openapi_extra=documented(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        """The tokens that a prompt or a conversation becomes."""
        body, size_bytes = await intake.read(request, TokenizeBody)
        work = partial(_tokenize, body)
        return await prepared(request, intake, context.model, body, size_bytes, work)

    @router.post("/detokenize", openapi_extra=documented(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        """The text of some tokens, special ones included."""
        body, size_bytes = await intake.read(request, DetokenizeBody)
        workers = intake.workers_of(request)
        return await workers.run(size_bytes, lambda: _detokenize(body, context.model))

    @router.post("/v1/encode", openapi_extra=documented(EncodeBody))
    async def encode(request: Request) -> Response:
        """The tokens of one text or several. `do_preprocess` makes each a user's message."""
        body, size_bytes = await intake.read(request, EncodeBody)
        workers = intake.workers_of(request)
        return await workers.run(size_bytes, lambda: _encode(body, context.model))

    @router.post("/get_ppl", openapi_extra=documented(PerplexityBody))
    async def get_ppl(request: Request) -> Response:
        """The mean cross-entropy of a text, in nats. Its exponential is the perplexity."""
        model = context.model
        model.info.require("generator")
        body, size_bytes = await intake.read(request, PerplexityBody)
        job = await intake.workers_of(request).run(size_bytes, lambda: _scoring_job(body, model))
        batch = group_of(Ticket(request, model, body.session, chosen=body.model), model, [job])
        (result,) = await while_connected(request.receive, batch.complete())
        note(request.scope, prompt_tokens=len(result.prompt_token_ids))
        return json_response({"ppl": _cross_entropy(result)})

    return router


def _tokenize(body: TokenizeBody, model: ServedModel) -> Response:
    choose_model(body.model, model)
    if body.prompt is not None and body.messages is None:
        special = body.add_special_tokens is not False
        tokens = model.encode_prompt(
            body.prompt, add_special_tokens=special, max_tokens=MAX_TOKENIZED
        )
    elif body.messages is not None and body.prompt is None:
        tokens = body.encode_messages(body.messages, model, max_tokens=MAX_TOKENIZED)
    else:
        raise InvalidRequest("give exactly one of prompt and messages", param="prompt")
    pieces = model.tokenizer.vocabulary.pieces
    # A tokenizer may have ids that its model has no row for. Generating refuses them too.
    check_token_ids(tokens, len(pieces), param="messages" if body.prompt is None else "prompt")
    names = [token_name(pieces[token]) for token in tokens] if body.return_token_strs else None
    return json_response(
        {
            "count": len(tokens),
            "max_model_len": model.info.max_model_len,
            "tokens": tokens,
            "token_strs": names,
        }
    )


def _detokenize(body: DetokenizeBody, model: ServedModel) -> Response:
    choose_model(body.model, model)
    if len(body.tokens) > MAX_TOKENIZED:
        message = f"tokens may hold at most {MAX_TOKENIZED} ids, got {len(body.tokens)}"
        raise InvalidRequest(message, param="tokens")
    return json_response({"prompt": model.tokenizer.decode(body.tokens)})


def _encode(body: EncodeBody, model: ServedModel) -> Response:
    choose_model(body.model, model)
    texts = [body.input] if isinstance(body.input, str) else body.input
    if len(texts) > MAX_PROMPTS:
        message = f"input may list at most {MAX_PROMPTS} texts, got {len(texts)}"
        raise InvalidRequest(message, param="input")
    encoded, total = [], 0
    for text in texts:
        encoded.append(_encode_one(text, body, model))
        total += len(encoded[-1])
        TokenLimit(MAX_TOKENIZED, "tokenizing limit").check(total, param="input")
    if isinstance(body.input, str):
        return json_response({"input_ids": encoded[0], "length": total})
    return json_response({"input_ids": encoded, "length": list(map(len, encoded))})


def _encode_one(text: str, body: EncodeBody, model: ServedModel) -> list[int]:
    try:
        if body.do_preprocess:
            model.info.require("generator")
            conversation = Conversation(messages=[{"role": "user", "content": text}])
            tokens = model.encode_chat(conversation, max_tokens=MAX_TOKENIZED)
        else:
            tokens = model.encode_prompt(text, max_tokens=MAX_TOKENIZED)
    except InvalidRequest as error:
        raise respelled(error, _AS_INPUT) from None
    tokenizer = model.tokenizer
    if body.add_bos or "bos_token" not in tokenizer.named_tokens:
        return tokens
    bos = tokenizer.encode(tokenizer.named_tokens["bos_token"], add_special_tokens=False)
    return tokens[1:] if tokens[:1] == bos else tokens


def _scoring_job(body: PerplexityBody, model: ServedModel) -> Job:
    choose_model(body.model, model)
    try:
        tokens = model.encode_prompt(body.input)
    except InvalidRequest as error:
        raise respelled(error, _AS_INPUT) from None
    if len(tokens) < 2:
        message = f"input needs 2 tokens or more, as nothing predicts the first; got {len(tokens)}"
        raise InvalidRequest(message, param="input")
    return model.prepare(
        tokens,
        SamplingParams(max_tokens=0, prompt_logprobs=0),
        request_id=f"ppl-{uuid.uuid4().hex}",
        cache_salt=body.cache_salt,
        priority=body.priority,
    )


def _cross_entropy(result: RequestOutput) -> float:
    if result.prompt_logprobs is None:
        raise unavailable("the request was aborted before its text had been scored")
    scored = zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
    logprobs = [scores[token].logprob for token, scores in scored if scores is not None]
    return -math.fsum(logprobs) / len(logprobs)
