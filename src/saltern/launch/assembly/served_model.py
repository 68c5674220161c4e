"""Puts a tokenizer and a template in front of an engine, which may be in another process."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from saltern.contracts.client import EngineClient, EngineInfo
from saltern.contracts.encoding import EncoderClient
from saltern.contracts.errors import InvalidOption
from saltern.contracts.operating.control import EngineControl
from saltern.contracts.sampling import model_defaults
from saltern.contracts.state.board import Board
from saltern.contracts.state.monitor import EngineMonitor
from saltern.formats.media.reader import MediaReader
from saltern.frontends.encoding import ServedEncoder
from saltern.frontends.prompts.vision import Vision
from saltern.frontends.served import ServedModel
from saltern.launch.assembly.manifest import Manifest, read_facts
from saltern.launch.processes.directory import Directory
from saltern.text.chat import ChatTemplate
from saltern.text.speech.whisper import load_whisper
from saltern.text.tokenizer import Tokenizer
from saltern.text.vision.registry import load_processor
from saltern.transport.resuming import ResumingEngine


def serve_model(
    manifest: Manifest,
    tokenizer: Tokenizer,
    template: ChatTemplate | None,
    info: EngineInfo,
    engine: EngineClient,
    control: EngineControl,
    monitor: EngineMonitor,
    encoder: EncoderClient | None,
) -> ServedModel:
    reader = MediaReader(allowed_domains=manifest.allowed_media_domains)
    speech = None
    if info.kind == "transcriber":
        speech = load_whisper(Path(manifest.source), tokenizer)
    if info.media is not None:
        with suppress(InvalidOption):  # without the extra, each file is refused
            reader.warm()
    return ServedModel(
        name=manifest.name,
        engine=engine,
        control=control,
        monitor=monitor,
        info=info,
        tokenizer=tokenizer,
        chat_template=template,
        defaults=model_defaults(manifest.generation_config),
        encoder=None if encoder is None else _serve_encoder(manifest, tokenizer, info, encoder),
        eos_token_ids=tuple(manifest.eos_token_ids),
        reader=reader,
        vision=_serve_vision(manifest, tokenizer, info, reader),
        speech=speech,
    )


def _serve_vision(
    manifest: Manifest, tokenizer: Tokenizer, info: EngineInfo, reader: MediaReader
) -> Vision | None:
    if manifest.processor is None or info.media is None:
        return None
    processor = load_processor(Path(manifest.source), manifest.processor)
    choices = processor.defaults.with_detail(manifest.image_detail)
    return Vision(
        processor=processor,
        shape=info.media,
        choices=replace(choices, most_frames=manifest.video_frames or choices.most_frames),
        tokenizer=tokenizer,
        reader=reader,
    )


def _serve_encoder(
    manifest: Manifest, tokenizer: Tokenizer, info: EngineInfo, client: EncoderClient
) -> ServedEncoder | None:
    if info.encode_limits is None or info.output_size is None:
        return None
    return ServedEncoder(
        client=client,
        info=info,
        limits=info.encode_limits,
        width=info.output_size,
        tokenizer=tokenizer,
        prompt=manifest.prompt,
    )


class Attachment:
    """A frontend's hold on an engine worker. Make it once the model has been prepared."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.manifest = read_facts(directory.manifest, Manifest)
        self._tokenizer = _load_quietly(self.manifest)
        self._template = _compile_template(self.manifest, self._tokenizer)
        self.board = Board(directory.board)
        self.engine = ResumingEngine(directory.socket, self.board)

    def served(self) -> ServedModel:
        """Call this once the first engine has loaded."""
        info = read_facts(self._directory.engine_info, EngineInfo)
        engine = self.engine
        return serve_model(
            self.manifest, self._tokenizer, self._template, info, engine, engine, self.board, engine
        )


def _compile_template(manifest: Manifest, tokenizer: Tokenizer) -> ChatTemplate | None:
    if manifest.chat_template is None:
        return None
    return ChatTemplate(
        manifest.chat_template,
        tokenizer,
        tool_call_parser=manifest.tool_call_parser,
        reasoning_parser=manifest.reasoning_parser,
    )


def _load_quietly(manifest: Manifest) -> Tokenizer:
    """Its warnings were given when the model was prepared."""
    text_logger = logging.getLogger("saltern.text")
    level = text_logger.level
    text_logger.setLevel(logging.ERROR)
    try:
        return Tokenizer(
            Path(manifest.source), vocab_size=manifest.vocab_size, lower_case=manifest.lower_case
        )
    finally:
        text_logger.setLevel(level)
