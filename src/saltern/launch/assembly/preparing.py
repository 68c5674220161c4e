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

from saltern.backends.choice import choose
from saltern.contracts.errors import InvalidOption
from saltern.contracts.options import EngineOptions, ModelOptions
from saltern.contracts.progress import Progress
from saltern.contracts.sampling import SamplingParams, model_defaults
from saltern.formats.checkpoint import GENERATION_CONFIG, Checkpoint, open_checkpoint
from saltern.formats.hub import find_model
from saltern.formats.json_file import read_json
from saltern.formats.media.reader import require_extra
from saltern.launch.assembly.manifest import Manifest, write_facts
from saltern.launch.processes.directory import Directory
from saltern.launch.processes.parent import Parent, unwinding_on_sigterm
from saltern.models.registry import (
    build_encoder,
    build_model,
    check_supported,
    is_encoder,
    read_family,
    takes_media,
    transcribes,
)
from saltern.models.rope import MAX_POSITIONS
from saltern.text.chat import ChatTemplate
from saltern.text.chat_files import load_chat_template
from saltern.text.tokenizer import Tokenizer
from saltern.text.vision.registry import PROCESSORS, check_processor, load_processor

logger = logging.getLogger(__name__)

# An encoder refuses every other option, and so each new one until it is listed here.
_ENCODER_OPTIONS = {
    *("served_model_name", "revision", "quantization", "arithmetic", "threads"),
    *("backend", "device"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_queued_requests"),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Prepared:
    manifest: Manifest
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None = None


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
    choose(engine_options)  # a missing GPU or extra is refused before any download
    find_supported(name, model_options, engine_options, progress)
    source = find_model(name, revision=model_options.revision, progress=progress)
    checkpoint = open_checkpoint(source)
    if is_encoder(checkpoint.config):
        return _prepare_encoder(name, checkpoint, model_options, engine_options)
    vocab_size = build_model(checkpoint).vocab_size
    if note := context_note(checkpoint, engine_options):
        logger.warning("%s", note)
    quantization = quantization_in_force(checkpoint, engine_options)
    return prepare_text(name, checkpoint, vocab_size, model_options, quantization)


def prepare_text(
    name: str,
    checkpoint: Checkpoint,
    vocab_size: int,
    model_options: ModelOptions,
    quantization: str | None = None,
) -> Prepared:
    """A generator's tokenizer, template and defaults. They need no weights."""
    source = checkpoint.gguf_file or checkpoint.folder
    tokenizer = Tokenizer(source, vocab_size=vocab_size)
    transcriber = transcribes(checkpoint.config)
    if transcriber and model_options.chat_template is not None:
        raise InvalidOption(
            f"--chat-template needs a text generation model, but {name} is a speech recognition "
            "model. Leave it unset."
        )
    chat_template = load_chat_template(
        source,
        tokenizer,
        model_options.chat_template,
        tool_call_parser=model_options.tool_call_parser,
        reasoning_parser=model_options.reasoning_parser,
    )
    if chat_template is None and (model_options.tool_call_parser or model_options.reasoning_parser):
        raise InvalidOption(
            f"--tool-call-parser and --reasoning-parser need a chat template, and {name} has none. "
            "Set --chat-template too."
        )
    eos_token_ids = checkpoint.eos_token_ids
    if tokenizer.eos_token_id is not None:
        eos_token_ids |= {tokenizer.eos_token_id}
    manifest = Manifest(
        name=model_options.served_model_name or name,
        source=str(source),
        quantization=quantization,
        vocab_size=vocab_size,
        eos_token_ids=sorted(eos_token_ids),
        chat_template=None if chat_template is None else chat_template.source,
        tool_call_parser=model_options.tool_call_parser,
        reasoning_parser=model_options.reasoning_parser,
        generation_config={} if transcriber else _generation_config(checkpoint, model_options),
        transcriber=transcriber,
        processor=_processor(name, checkpoint, tokenizer, model_options),
        image_detail=model_options.image_detail,
        video_frames=model_options.video_frames,
        allowed_media_domains=tuple(model_options.allowed_media_domains or ()),
    )
    return Prepared(
        manifest=manifest, checkpoint=checkpoint, tokenizer=tokenizer, chat_template=chat_template
    )


def _processor(
    name: str, checkpoint: Checkpoint, tokenizer: Tokenizer, options: ModelOptions
) -> str | None:
    model_type = str(checkpoint.config.get("model_type"))
    if model_type not in PROCESSORS:
        if options.image_detail != "auto" or options.video_frames is not None:
            raise InvalidOption(
                f"--image-detail and --video-frames need a vision model, and {name} is not one. "
                "Leave them unset."
            )
        return None
    processor = load_processor(checkpoint.folder, model_type)
    check_processor(checkpoint.folder, checkpoint.config, processor, tokenizer)
    try:
        require_extra()
    except InvalidOption as error:
        logger.warning("Images and video will be refused. %s", error)
    return model_type


def _prepare_encoder(
    name: str, checkpoint: Checkpoint, model_options: ModelOptions, engine_options: EngineOptions
) -> Prepared:
    model, folder = build_encoder(checkpoint), checkpoint.folder
    manifest = Manifest(
        name=model_options.served_model_name or name,
        source=str(folder),
        quantization=quantization_in_force(checkpoint, engine_options),
        vocab_size=model.vocab_size,
        eos_token_ids=[],
        chat_template=None,
        generation_config={},
        encoder=True,
        lower_case=model.lower_case,
        prompt=model.prompt,
    )
    tokenizer = Tokenizer(folder, vocab_size=model.vocab_size, lower_case=model.lower_case)
    return Prepared(manifest=manifest, checkpoint=checkpoint, tokenizer=tokenizer)


def find_supported(
    name: str, model_options: ModelOptions, engine_options: EngineOptions, progress: Progress
) -> Path:
    """Find a model without downloading any weights, and check a folder's architecture."""
    source = find_model(name, revision=model_options.revision, weights=False, progress=progress)
    if source.is_dir():
        config = read_json(source / "config.json")
        check_supported(config, source)
        if takes_media(config):
            choose(engine_options, media=True)
        if is_encoder(config):
            _check_encoder_options(name, model_options, engine_options)
    return source


def _check_encoder_options(name: str, *sets: ModelOptions | EngineOptions) -> None:
    """Refuse what only a generator could honour. To turn such a thing off is to ask for nothing."""
    for options in sets:
        for option in options.describe():
            value = vars(options)[option.name]
            if option.name not in _ENCODER_OPTIONS and value not in (option.default, "none", False):
                raise InvalidOption(
                    f"{option.name} ({option.flag}) needs a text generation model, but {name} is "
                    "an encoder, which has no KV cache and holds no chat. Leave it unset."
                )


def quantization_in_force(checkpoint: Checkpoint, options: EngineOptions) -> str | None:
    """Name the types that the weights are served in, if they are quantized."""
    asked = [] if options.quantization == "none" else [options.quantization]
    stored = checkpoint.block_types
    return "+".join(stored if checkpoint.gguf_file and stored else stored + asked) or None


def context_note(checkpoint: Checkpoint, options: EngineOptions) -> str | None:
    """Tell of a longer context that has to be asked for."""
    usual, longest = (
        read_family(checkpoint.config, checkpoint.config_name, asked).max_positions
        for asked in (None, MAX_POSITIONS)
    )
    if options.max_model_len or usual == longest:
        return None
    return (
        f"This model is served with its short context, of {usual} tokens. --max-model-len gives "
        f"up to {longest}, with LongRoPE factors that also change the answers to short prompts."
    )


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
