"""From a model's name to a running engine with its tokenizer: the only code that knows both."""

import dataclasses
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from saltern.backends.cpu.backend import CpuBackend
from saltern.backends.machine import usable_memory_bytes
from saltern.backends.ops import Model
from saltern.backends.runner import Backend, Footprint
from saltern.contracts.client import EngineInfo
from saltern.contracts.options import EngineOptions, ModelOptions
from saltern.contracts.progress import Progress
from saltern.contracts.sampling import SamplingParams, model_defaults
from saltern.engine.core import Engine
from saltern.engine.local import LocalEngine
from saltern.engine.memory import MemoryPlan, plan_memory
from saltern.formats.checkpoint import GENERATION_CONFIG, Checkpoint, open_checkpoint
from saltern.formats.hub import find_model
from saltern.formats.json_file import read_json
from saltern.frontends.served import ServedModel
from saltern.models.registry import build_model, check_supported
from saltern.text.chat import load_chat_template
from saltern.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadedModel:
    served: ServedModel
    engine: LocalEngine  # whoever loaded the model closes this
    checkpoint: Checkpoint
    quantization: str | None


def find_supported(name: str, revision: str | None, progress: Progress) -> Path:
    """Find a model without downloading any weights, and check a folder's architecture."""
    source = find_model(name, revision=revision, weights=False, progress=progress)
    if source.is_dir():
        check_supported(read_json(source / "config.json"))
    return source


def quantization_in_force(checkpoint: Checkpoint, options: EngineOptions) -> str | None:
    """Name the types that the weights are served in, if they are quantized."""
    asked = None if options.quantization == "none" else options.quantization
    return "+".join(checkpoint.block_types) or asked


def plan_backend(model: Model, options: EngineOptions) -> tuple[Backend, MemoryPlan]:
    backend = CpuBackend(
        model,
        threads=options.threads,
        quantization=options.quantization,
        arithmetic=options.arithmetic,
    )
    plan = plan_memory(
        backend, options, max_positions=model.max_positions, usable_bytes=usable_memory_bytes()
    )
    return backend, plan


def load_model(
    name: str, model_options: ModelOptions, engine_options: EngineOptions, progress: Progress
) -> LoadedModel:
    """Start an engine. Packing the weights is slow, so every check comes before it."""
    find_supported(name, model_options.revision, progress)
    source = find_model(name, revision=model_options.revision, progress=progress)
    checkpoint = open_checkpoint(source)
    quantization = quantization_in_force(checkpoint, engine_options)
    model = build_model(checkpoint)
    tokenizer = Tokenizer(source, vocab_size=model.vocab_size)
    chat_template = load_chat_template(source, tokenizer, model_options.chat_template)
    defaults = _sampling_defaults(checkpoint, model_options)
    backend, plan = plan_backend(model, engine_options)

    eos_token_ids = checkpoint.eos_token_ids
    if tokenizer.eos_token_id is not None:
        eos_token_ids |= {tokenizer.eos_token_id}
    runner = backend.load(plan.capacity, progress)
    engine = LocalEngine(
        Engine(
            runner,
            plan,
            vocabulary=tokenizer.vocabulary,
            eos_token_ids=eos_token_ids,
            prefix_caching=engine_options.enable_prefix_caching,
            speculative=engine_options.speculative == "ngram",
        )
    )
    served = ServedModel(
        name=model_options.served_model_name or name,
        engine=engine,
        info=_engine_info(runner.fingerprint, model, backend.footprint, plan),
        tokenizer=tokenizer,
        chat_template=chat_template,
        defaults=defaults,
    )
    return LoadedModel(
        served=served, engine=engine, checkpoint=checkpoint, quantization=quantization
    )


def _sampling_defaults(checkpoint: Checkpoint, options: ModelOptions) -> SamplingParams:
    if options.generation_config == "none":
        return SamplingParams()
    origin = checkpoint.config_name if checkpoint.gguf_file else GENERATION_CONFIG
    defaults = model_defaults(checkpoint.generation_config, origin)
    for key in checkpoint.unapplied_sampling_keys:
        logger.warning("%s suggests %s, which saltern does not apply.", checkpoint.gguf_file, key)
    unset = dataclasses.asdict(SamplingParams())
    in_force = [
        f"{name}={value}"
        for name, value in dataclasses.asdict(defaults).items()
        if value != unset[name]
    ]
    if in_force:
        # A warning, so that it also shows in a program that has not set up logging.
        logger.warning(
            "Sampling defaults from %s: %s. "
            "Requests override them; --generation-config none turns them off.",
            origin,
            ", ".join(in_force),
        )
    return defaults


def _engine_info(
    fingerprint: str, model: Model, footprint: Footprint, plan: MemoryPlan
) -> EngineInfo:
    return EngineInfo(
        fingerprint=fingerprint,
        vocab_size=model.vocab_size,
        max_model_len=plan.capacity.max_model_len,
        max_num_seqs=plan.max_num_seqs,
        max_num_batched_tokens=plan.capacity.max_rows,
        block_size=plan.capacity.block_size,
        backend=footprint.backend,
        cpu_tier=footprint.cpu_tier,
        threads=footprint.threads,
        weight_bytes=plan.weight_bytes,
        kv_cache_bytes=plan.kv_cache_bytes,
        pid=os.getpid(),
    )
