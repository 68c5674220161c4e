"""Finds the processor of a model that takes images, by its `model_type`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from saltern.contracts.errors import ModelError
from saltern.formats.json_file import read_json, read_optional_json
from saltern.text.tokenizer import Tokenizer
from saltern.text.vision.idefics3 import Idefics3

Processor = Idefics3
"""A protocol, once there is a second family."""

PROCESSORS: Mapping[str, type[Processor]] = {"idefics3": Idefics3, "smolvlm": Idefics3}


def load_processor(folder: Path, model_type: str) -> Processor:
    """transformers 5 saves all the settings in one file. Earlier releases used one for each."""
    path = folder / "processor_config.json"
    combined = read_optional_json(path)
    images = combined.get("image_processor")
    if not isinstance(images, Mapping):
        path = folder / "preprocessor_config.json"
        images = read_json(path)
    videos = combined.get("video_processor")
    if not isinstance(videos, Mapping):
        videos = read_optional_json(folder / "video_preprocessor_config.json")
    try:
        return PROCESSORS[model_type].read(images, videos)
    except ValueError as error:
        raise ModelError(f"{path} cannot be used: {error}.") from None


def check_processor(
    folder: Path, config: Mapping[str, Any], processor: Processor, tokenizer: Tokenizer
) -> None:
    """Refuse a folder whose processor, tokenizer and model disagree."""
    match config:
        case {"vision_config": {"image_size": edge}} if edge != processor.edge:
            raise ModelError(
                f"The processor in {folder} cuts tiles of {processor.edge} pixels, but "
                f"vision_config.image_size is {edge}. Make max_image_size the same."
            )
    tokens = tokenizer.encode(processor.image_token, add_special_tokens=False)
    if len(tokens) != 1 or tokens[0] not in tokenizer.vocabulary.special:
        raise ModelError(f"The tokenizer in {folder} lacks the special {processor.image_token}.")
