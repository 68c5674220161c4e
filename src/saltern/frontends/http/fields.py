"""The request fields that several routes share. Ranges are checked later, by `ServedModel`."""

from typing import Annotated, ClassVar

from pydantic import Field

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_TOP_LOGPROBS
from saltern.contracts.sampling import SamplingParams
from saltern.frontends.http.body import Body, Items, Unsupported, described
from saltern.frontends.http.call import CallFields
from saltern.frontends.http.errors import quote
from saltern.frontends.served import ServedModel

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationFields(CallFields):
    """What chat and completions have in common."""

    stream_options: StreamOptions | None = None
    n: int | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True)] | None = None
    stop: Annotated[str | Items[str], described("a string or a list of strings")] | None = None
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = False
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    unsupported: ClassVar[Unsupported] = {
        "response_format": ({"type": "text"},),
        # vLLM's
        "allowed_token_ids": (),
        "bad_words": ([],),
        "guided_choice": (),
        "guided_grammar": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_whitespace_pattern": (),
        "kv_transfer_params": ({},),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "prompt_embeds": (),
        "structural_tag": (),
        "structured_outputs": ({},),
        "thinking_token_budget": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
        # LMDeploy's
        "image_data": ([],),
        "input_ids": ([],),
        "migration_request": (),
        "min_new_tokens": (0,),
        "preserve_cache": (False,),
        "repetition_ngram_size": (0,),
        "repetition_ngram_threshold": (0,),
        "return_logprob": (False,),
        "return_routed_experts": (False,),
        "with_cache": (False,),
    }

    def sampling_params(
        self, *, logprobs: int | None, prompt_logprobs: int | None
    ) -> SamplingParams:
        if self.spaces_between_special_tokens and not self.skip_special_tokens:
            raise InvalidRequest(
                "spaces_between_special_tokens is not supported by this server: "
                "the text holds only what the model wrote",
                param="spaces_between_special_tokens",
            )
        limit = self.max_completion_tokens
        return SamplingParams(
            n=self.n,
            best_of=self.best_of,
            max_tokens=self.max_tokens if limit is None else limit,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            include_stop_str_in_output=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )
