"""What preparing a model finds out, and what an engine adds. Any process can start from these."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from saltern.contracts.client import EngineInfo


@dataclass(frozen=True, slots=True, kw_only=True)
class Manifest:
    name: str  # in the API
    source: str  # the absolute path of a folder or a GGUF file
    quantization: str | None
    vocab_size: int
    eos_token_ids: list[int]
    chat_template: str | None  # its text
    tool_call_parser: str | None = None  # None is found from the template
    reasoning_parser: str | None = None
    generation_config: Mapping[str, Any]  # empty if it is turned off
    processor: str | None = None  # the model type, if a processor of images is registered for it
    image_detail: str = "auto"
    video_frames: int | None = None
    allowed_media_domains: tuple[str, ...] = ()
    transcriber: bool = False
    encoder: bool = False
    lower_case: bool = False  # of an encoder's texts, like the next
    prompt: str = ""  # goes before each


_Facts = TypeVar("_Facts", Manifest, EngineInfo)


def write_facts(path: Path, facts: Manifest | EngineInfo) -> None:
    path.write_text(json.dumps(dataclasses.asdict(facts)))


def read_facts(path: Path, kind: type[_Facts]) -> _Facts:
    return msgspec.convert(json.loads(path.read_text()), kind)
