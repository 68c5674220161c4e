"""Registers the model's card, from which Dynamo's frontend learns how to serve it."""

from dataclasses import dataclass
from pathlib import Path

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import Endpoint

from saltern.frontends.served import ServedModel
from saltern.text.parsers.markup import find_markup

# Dynamo's names for our parsers.
_CALLS = {"hermes": "hermes", "llama3": "llama3_json", "mistral": "mistral", "harmony": "harmony"}
_THINKING = {"think": "qwen3", "mistral": "mistral", "harmony": "gpt_oss"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Card:
    folder: Path  # with the tokenizer, the template and config.json
    template_file: Path | None  # in place of the folder's
    tool_call_parser: str | None  # as in the options, where None is found from the template
    reasoning_parser: str | None
    prefix_caching: bool


async def register(model: ServedModel, card: Card, endpoint: Endpoint) -> None:
    config = ModelRuntimeConfig()
    config.context_length = model.info.max_model_len
    config.total_kv_blocks = (await model.engine.load()).total_kv_blocks
    config.max_num_seqs = model.info.max_num_seqs
    config.max_num_batched_tokens = model.info.max_num_batched_tokens
    config.enable_local_indexer = config.kv_event_publishing_enabled = card.prefix_caching
    config.tool_call_parser, config.reasoning_parser = _parser_names(model, card)
    routes = ModelType.Completions
    if model.chat_template is not None:
        routes |= ModelType.Chat
    worker_type, needs = WorkerType.Aggregated, []
    if model.info.role == "prefill":
        worker_type, needs, routes = WorkerType.Prefill, [[WorkerType.Decode]], ModelType.Prefill
    elif model.info.role == "decode":  # alone it computes prompts too, so it meets its own need
        worker_type, needs = WorkerType.Decode, [[WorkerType.Prefill], [WorkerType.Decode]]
    await register_model(
        ModelInput.Tokens,
        routes,
        endpoint,
        str(card.folder),
        model.name,
        worker_type=worker_type,
        needs=needs,
        kv_cache_block_size=model.info.block_size,
        runtime_config=config,
        custom_template_path=card.template_file and str(card.template_file),
    )


def _parser_names(model: ServedModel, card: Card) -> tuple[str | None, str | None]:
    """Of the model's tool calls and of its reasoning, which Dynamo's frontend parses."""
    if model.chat_template is None:
        return None, None
    source = model.chat_template.source
    calls, thinking = find_markup(
        source,
        model.tokenizer.vocabulary,
        shows_tools="tools" in source,
        tool_call_parser=card.tool_call_parser,
        reasoning_parser=card.reasoning_parser,
    ).names
    return _CALLS.get(calls), _THINKING.get(thinking)
