"""The request fields that several routes share. Ranges are checked later, by `ServedModel`."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.limits import MAX_TOKENIZED, MAX_TOP_LOGPROBS
from saltern.contracts.sampling import SamplingParams
from saltern.frontends.http.dialects.call import CallFields
from saltern.frontends.http.dialects.migration import MigrationFields
from saltern.frontends.http.dialects.structured import StructuredFields
from saltern.frontends.http.wire.body import Body, Items, Unsupported, described
from saltern.frontends.http.wire.streams import UNTIL_DONE, Framing
from saltern.frontends.prompts.truncation import Side, Truncation
from saltern.frontends.served import ServedModel
from saltern.frontends.wording import quote

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

_WITHOUT_COMMENTS = replace(UNTIL_DONE, keep_alive=lambda: b"\n")


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(CallFields, StructuredFields):
    """What chat, completions and /generate have in common."""

    n: int | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    min_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    repetition_ngram_size: int | None = None
    repetition_ngram_threshold: int | None = None
    logit_bias: Annotated[dict[str, float], Field(fail_fast=True)] | None = None
    allowed_token_ids: Items[int] | None = None
    stop: Annotated[str | Items[str], described("a string or a list of strings")] | None = None
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    # Either way the text is what the model wrote, as it is in LMDeploy with a tokenizer.json.
    spaces_between_special_tokens: bool = True
    return_logprob: bool = False
    truncate_prompt_tokens: int | None = None
    truncation_side: Side = "left"

    unsupported: ClassVar[Unsupported] = {
        # vLLM's
        "bad_words": ([],),
        "kv_transfer_params": ({},),
        "length_penalty": (1,),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "multi_modal_data": ({},),
        "prompt_embeds": (),
        "repetition_detection": (),
        "structural_tag": (),
        "thinking_token_budget": (),
        "use_beam_search": (False,),
        "vllm_xargs": ({},),
        # LMDeploy's
        "image_data": ([],),
        "migration_request": (),
        "preserve_cache": (False,),
        "return_routed_experts": (False,),
        "with_cache": (False,),
        # SGLang's
        "audio_data": ([],),
        "video_data": ([],),
    }

    @property
    def spellings(self) -> dict[str, str]:
        """The other names that this request used, which its errors should use too."""
        names = {"max_tokens": "max_completion_tokens", "min_tokens": "min_new_tokens"}
        return {ours: name for ours, name in names.items() if name in self.model_fields_set}

    def sampling_params(
        self, *, logprobs: int | None, prompt_logprobs: int | None
    ) -> SamplingParams:
        return SamplingParams(
            n=self.n,
            best_of=self.best_of,
            max_tokens=self._max_tokens(),
            min_tokens=self.min_tokens if self.min_new_tokens is None else self.min_new_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            repetition_ngram_size=self.repetition_ngram_size,
            repetition_ngram_threshold=self.repetition_ngram_threshold,
            logit_bias=self.logit_bias,
            allowed_token_ids=self.allowed_token_ids,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            include_stop_str_in_output=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            logprobs=0 if logprobs is None and self.return_logprob else logprobs,
            prompt_logprobs=prompt_logprobs,
            structured_outputs=self.constraint(),
        )

    def truncation(self, model: ServedModel) -> Truncation | None:
        """-1 keeps as much of the prompt as leaves room for the answer that was asked for."""
        keep, context = self.truncate_prompt_tokens, model.info.max_model_len
        if keep is None:
            return None
        if keep == -1:
            answer = self._max_tokens() or self.min_new_tokens or self.min_tokens or 1
            keep = min(max(context + 1 - answer, 1), context)
        if not 1 <= keep <= context:
            raise InvalidRequest(
                f"truncate_prompt_tokens must be -1, or from 1 to the maximum context length of "
                f"{context} tokens, got {quote(keep)}",
                param="truncate_prompt_tokens",
            )
        return Truncation(keep, self.truncation_side)

    def prompt_tokens(
        self, prompt: str | list[int], model: ServedModel, *, add_special_tokens: bool = True
    ) -> list[int]:
        """A plain prompt, cut if the request allows that."""
        truncation = self.truncation(model)
        if truncation is None or not prompt:
            return model.encode_prompt(prompt, add_special_tokens=add_special_tokens)
        return truncation.cut(
            model.encode_prompt(
                prompt, add_special_tokens=add_special_tokens, max_tokens=MAX_TOKENIZED
            )
        )

    def _max_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class GenerationFields(SamplingFields, MigrationFields):
    """What only chat and completions have in common."""

    stream_options: StreamOptions | None = None
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    kwargs: SkipJsonSchema[Any] = None  # sent by LMDeploy's APIClient alone, with every request

    unsupported: ClassVar[Unsupported] = {
        name: neutral
        for name, neutral in {**SamplingFields.unsupported, "input_ids": ([],)}.items()
        if name not in ("with_cache", "preserve_cache", "migration_request")
    }

    @property
    def framing(self) -> Framing:
        """That client takes a comment for a chunk, and skips an empty line."""
        return UNTIL_DONE if self.kwargs is None else _WITHOUT_COMMENTS
