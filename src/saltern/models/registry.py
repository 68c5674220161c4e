"""Which model families exist, found by the `model_type` in config.json."""

import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from saltern.backends.ops import Model
from saltern.contracts.errors import ModelError
from saltern.formats.checkpoint import CONFIG, Checkpoint, refuse_quantized
from saltern.formats.sentence_files import ENCODER_TYPES, is_encoder
from saltern.models.architecture import Architecture
from saltern.models.bert import EncoderArchitecture, read_bert
from saltern.models.config import Config
from saltern.models.decoder import build_decoder
from saltern.models.encoder import Encoder, assemble_encoder
from saltern.models.llama import read_llama, read_mistral
from saltern.models.qwen2 import read_qwen2
from saltern.models.qwen3 import read_qwen3
from saltern.models.sentence import read_recipe

__all__ = [
    "build_encoder",
    "build_model",
    "check_supported",
    "encoder_builder",
    "is_encoder",
    "ties_embeddings",
]

_FAMILIES: Mapping[str, Callable[[Config], Architecture]] = {
    "llama": read_llama,
    "mistral": read_mistral,
    "qwen2": read_qwen2,
    "qwen3": read_qwen3,
}


def check_supported(config: Mapping[str, Any], folder: Path | None = None) -> None:
    """Refuse what the config, or a folder's small files, rule out before weights are downloaded."""
    if not is_encoder(config):
        _read_architecture(config, CONFIG)
        return
    _read_encoder(config)
    if folder:
        read_recipe(folder, Config(config))


def build_model(checkpoint: Checkpoint) -> Model:
    """Build a text generator."""
    return build_decoder(_read_architecture(checkpoint.config, checkpoint.config_name), checkpoint)


def ties_embeddings(checkpoint: Checkpoint) -> bool:
    """Whether a generator's config says that its head is its embedding."""
    return _read_architecture(checkpoint.config, checkpoint.config_name).tied_embeddings


def build_encoder(checkpoint: Checkpoint) -> Encoder:
    return encoder_builder(checkpoint)(checkpoint)


def encoder_builder(checkpoint: Checkpoint) -> Callable[[Checkpoint], Encoder]:
    """Builds this encoder around any weights. Its folder is read now, and never again."""
    architecture = _read_encoder(checkpoint.config)
    recipe = read_recipe(checkpoint.folder, Config(checkpoint.config))
    return partial(assemble_encoder, architecture, recipe)


def _read_encoder(config: Mapping[str, Any]) -> EncoderArchitecture:
    if not is_encoder(config):
        raise ModelError(f"An encoder is needed here: one of {', '.join(ENCODER_TYPES)}.")
    refuse_quantized(config)
    return read_bert(Config(config))


def _read_architecture(config: Mapping[str, Any], source: str) -> Architecture:
    model_type, classes = config.get("model_type"), config.get("architectures")
    if is_encoder(config):
        raise ModelError(f"A text generator is needed here, but {model_type} is an encoder.")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise _unsupported("model_type", model_type)
    # A classifier or an embedding model shares its family's model_type, but predicts no tokens.
    if classes and not (
        isinstance(classes, list) and any(str(name).endswith("ForCausalLM") for name in classes)
    ):
        raise _unsupported("architectures", classes)
    refuse_quantized(config)
    return _FAMILIES[model_type](Config(config, source=source))


def _unsupported(key: str, value: object) -> ModelError:
    short = reprlib.Repr()
    short.maxstring = 80
    found = f"no {key}" if value is None else f"{key} {short.repr(value)}"
    return ModelError(
        f"This model is not supported: its config.json has {found}. Supported are text "
        f"generators (...ForCausalLM) with one of these model types: {', '.join(_FAMILIES)}; "
        f"and embedding models and cross-encoders with one of these: {', '.join(ENCODER_TYPES)}."
    )
