"""Text to token ids and back, in vLLM's shapes."""

from fastapi import APIRouter, Request, Response

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.sampling import check_token_ids
from saltern.frontends.http.access import require_service
from saltern.frontends.http.body import Body, Items, documented
from saltern.frontends.http.call import check_model
from saltern.frontends.http.context import ServerContext
from saltern.frontends.http.intake import Intake
from saltern.frontends.http.logprobs import token_name
from saltern.frontends.http.replies import json_response
from saltern.frontends.http.router import group_router
from saltern.frontends.http.template_fields import Messages, TemplateFields
from saltern.frontends.served import ServedModel

# Far beyond the context, since callers count tokens to learn whether a text fits.
MAX_TOKENS = 1 << 20


class TokenizeBody(TemplateFields):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    model: str | None = None
    tokens: Items[int]


def tokens_router(context: ServerContext, intake: Intake) -> APIRouter:
    router = group_router("tokens", require_service(context))

    @router.post("/tokenize", openapi_extra=documented(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        """The tokens that a prompt or a conversation becomes."""
        body, size_bytes = await intake.read(request, TokenizeBody)
        lanes = intake.lanes_of(request)
        return await lanes.run(size_bytes, lambda: _tokenize(body, context.model))

    @router.post("/detokenize", openapi_extra=documented(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        """The text of some tokens, special ones included."""
        body, size_bytes = await intake.read(request, DetokenizeBody)
        lanes = intake.lanes_of(request)
        return await lanes.run(size_bytes, lambda: _detokenize(body, context.model))

    return router


def _tokenize(body: TokenizeBody, model: ServedModel) -> Response:
    check_model(body.model, model)
    if body.prompt is not None and body.messages is None:
        special = body.add_special_tokens is not False
        tokens = model.encode_prompt(body.prompt, add_special_tokens=special, max_tokens=MAX_TOKENS)
    elif body.messages is not None and body.prompt is None:
        tokens = body.encode_messages(body.messages, model, max_tokens=MAX_TOKENS)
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
    check_model(body.model, model)
    if len(body.tokens) > MAX_TOKENS:
        message = f"tokens may hold at most {MAX_TOKENS} ids, got {len(body.tokens)}"
        raise InvalidRequest(message, param="tokens")
    return json_response({"prompt": model.tokenizer.decode(body.tokens)})
