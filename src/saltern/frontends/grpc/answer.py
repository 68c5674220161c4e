"""Spells one request's outputs as GenerateResponse messages."""

from collections.abc import Iterator
from typing import Any

from saltern.contracts.errors import InvalidRequest, SalternError, TransferFailed
from saltern.contracts.openengine import schema
from saltern.contracts.openengine.sessions import write_session
from saltern.contracts.request import PromptReport
from saltern.frontends.grpc.errors import error_event
from saltern.frontends.grpc.request import Order
from saltern.frontends.outputs import CompletionOutput, Logprob, RequestOutput
from saltern.frontends.served import ServedModel

_REASONS = {
    "stop": schema.FinishReason.STOP,
    "length": schema.FinishReason.LENGTH,
    "abort": schema.FinishReason.CANCELLED,
}


class Answer:
    """Only the last message has the usage."""

    def __init__(self, order: Order, model: ServedModel) -> None:
        self._request = order.job.request
        self._score_from = order.score_from
        self._pieces, self._eos = model.tokenizer.vocabulary.pieces, model.eos_token_ids
        self.prompt_tokens = len(self._request.prompt)
        self.cached_tokens = self.completion_tokens = 0

    def prompt(self, result: RequestOutput) -> bytes:
        assert result.prompt_logprobs is not None
        response, count = self._response(), self._request.sampling.prompt_logprobs
        scored = zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
        for position, (token, entry) in enumerate(scored):
            wanted = entry if position >= self._score_from else None
            self._add_token(response.prompt.tokens, token, wanted, count)
        return bytes(response.SerializeToString())

    def update(self, result: RequestOutput, choice: CompletionOutput) -> Iterator[schema.Message]:
        self.cached_tokens, self.completion_tokens = result.cached_tokens, result.completion_tokens
        self.prompt_tokens = len(result.prompt_token_ids)
        if choice.token_ids_diff or choice.text_diff:
            yield self._tokens(choice)
        if choice.finish_reason is not None:
            response = self._finished(choice)
            yield self._last(response) if result.finished else response

    def prefilled(self, report: PromptReport | None) -> schema.Message:
        self.cached_tokens = 0 if report is None else report.cached_tokens
        if report is None or report.kv_session is None:
            error = {"code": schema.ErrorCode.CANCELLED, "message": "The request was aborted."}
            return self._last(self._response(error=error))
        response = self._response()
        write_session(response.prefill_ready.kv_session, report.kv_session)
        return self._last(response)

    def failed(self, error: SalternError) -> schema.Message:
        """A session serves once, so a request whose transfer has failed cannot be sent again."""
        retryable = not isinstance(error, InvalidRequest | TransferFailed)
        return self._last(self._response(error=error_event(error, retryable=retryable)))

    def _tokens(self, choice: CompletionOutput) -> schema.Message:
        response = self._response(token={"output_index": choice.index, "text": choice.text_diff})
        entries, count = choice.logprobs_diff, self._request.sampling.logprobs
        for at, token in enumerate(choice.token_ids_diff):
            self._add_token(response.token.tokens, token, entries[at] if entries else None, count)
        return response

    def _finished(self, choice: CompletionOutput) -> schema.Message:
        reason = _REASONS[str(choice.finish_reason)]
        response = self._response(finished={"output_index": choice.index, "reason": reason})
        match = response.finished.stop_match
        if isinstance(choice.stop_reason, str):
            match.stop_text = choice.stop_reason
        elif choice.stop_reason is not None:
            match.stop_token_id = choice.stop_reason
        elif choice.finish_reason == "stop":
            if choice.token_ids and choice.token_ids[-1] in self._eos:
                match.eos_token_id = choice.token_ids[-1]
            else:  # only an end-of-sequence token could follow, so it was not computed
                response.finished.message = "The guide is complete."
                if self._eos:
                    match.eos_token_id = self._eos[0]
        return response

    def _add_token(
        self, tokens: Any, token: int, entry: dict[int, Logprob] | None, count: int | None
    ) -> None:
        info = tokens.add(token_id=token, token=self._pieces[token].decode(errors="replace"))
        if entry is None:
            return
        info.logprob, info.rank = entry[token].logprob, entry[token].rank
        for other, score in sorted(entry.items(), key=lambda item: item[1].rank)[:count]:
            info.candidates.add(
                token_id=other, logprob=score.logprob, token=score.decoded_token, rank=score.rank
            )

    def _response(self, **event: object) -> schema.Message:
        return schema.GenerateResponse(request_id=self._request.id, **event)

    def _last(self, response: schema.Message) -> schema.Message:
        usage = response.usage
        usage.prompt_tokens = self.prompt_tokens
        usage.completion_tokens = self.completion_tokens
        usage.total_tokens = usage.prompt_tokens + usage.completion_tokens
        usage.cached_prompt_tokens = self.cached_tokens
        return response
