"""The base of the dialects whose reply is one message, and not a list of choices."""

from dataclasses import replace
from typing import Any, ClassVar

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.grammar.structured import StructuredOutputs
from saltern.contracts.sampling import SamplingParams
from saltern.frontends.http.dialects.fields import SamplingFields
from saltern.frontends.http.dialects.media import MediaFields
from saltern.frontends.http.wire.body import Unsupported


class SingleReplyFields(SamplingFields, MediaFields):
    allow_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    unsupported: ClassVar[Unsupported] = {
        **SamplingFields.unsupported,
        "best_of": (1,),
        "chat_template": (),
        "n": (1,),
        "prompt_logprobs": (),
        "truncate_prompt_tokens": (),
    }

    def params_with(
        self, answer_format: StructuredOutputs | None, *, logprobs: int | None = None
    ) -> SamplingParams:
        """`answer_format` is the dialect's own way to ask for structured output."""
        params = self.sampling_params(logprobs=logprobs, prompt_logprobs=None)
        if answer_format is None:
            return params
        if params.structured_outputs is not None:
            message = f"{answer_format.param} cannot be combined with another structured output"
            raise InvalidRequest(message, param=answer_format.param)
        return replace(params, structured_outputs=answer_format)
