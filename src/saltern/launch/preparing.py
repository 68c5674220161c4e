"""Fetches a model and checks it. Packing the weights is slow, so every check comes before it.

For an engine worker this is a process of its own, which then exits. So the engine holds no
tokenizer and no hub client, and its first start is the same as every restart.
"""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from saltern.contracts.options import EngineOptions, ModelOptions
from saltern.contracts.progress import Progress
from saltern.contracts.sampling import SamplingParams, model_defaults
from saltern.formats.checkpoint import GENERATION_CONFIG, Checkpoint, open_checkpoint
from saltern.formats.hub import find_model
from saltern.formats.json_file import read_json
from saltern.launch.directory import Directory
from saltern.launch.manifest import Manifest, write_facts
from saltern.launch.parent import Parent, unwinding_on_sigterm
from saltern.models.registry import build_model, check_supported
from saltern.text.chat import load_chat_template
from saltern.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, kw_only=True)
class Prepared:
    manifest: Manifest
    checkpoint: Checkpoint
    tokenizer: Tokenizer


def main(parent: Parent) -> int:
    settings = parent.settings
    directory = Directory(Path(settings["directory"]))
    with unwinding_on_sigterm(), parent.reporting_errors():
        prepared = prepare_model(
            settings["model"],
            ModelOptions(**settings["model_options"]),
            EngineOptions(**settings["engine_options"]),
            parent.progress,
        )
        directory.vocabulary.write_bytes(msgspec.msgpack.encode(prepared.tokenizer.vocabulary))
        write_facts(directory.manifest, prepared.manifest)
    parent.send(ready=True)
    return 0


def prepare_model(
    name: str, model_options: ModelOptions, engine_options: EngineOptions, progress: Progress
) -> Prepared:
    find_supported(name, model_options.revision, progress)
    source = find_model(name, revision=model_options.revision, progress=progress)
    checkpoint = open_checkpoint(source)
    model = build_model(checkpoint)
    tokenizer = Tokenizer(source, vocab_size=model.vocab_size)
    chat_template = load_chat_template(source, tokenizer, model_options.chat_template)
    eos_token_ids = checkpoint.eos_token_ids
    if tokenizer.eos_token_id is not None:
        eos_token_ids |= {tokenizer.eos_token_id}
    manifest = Manifest(
        name=model_options.served_model_name or name,
        source=str(source.absolute()),
        quantization=quantization_in_force(checkpoint, engine_options),
        vocab_size=model.vocab_size,
        eos_token_ids=sorted(eos_token_ids),
        chat_template=None if chat_template is None else chat_template.source,
        generation_config=_generation_config(checkpoint, model_options),
    )
    return Prepared(manifest=manifest, checkpoint=checkpoint, tokenizer=tokenizer)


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


def _generation_config(checkpoint: Checkpoint, options: ModelOptions) -> Mapping[str, Any]:
    if options.generation_config == "none":
        return {}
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
    return checkpoint.generation_config
