"""Which model families exist, found by the `model_type` in config.json."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from saltern.backends.ops import Model
from saltern.contracts.errors import ModelError
from saltern.formats.checkpoint import CONFIG, Checkpoint, refuse_quantized
from saltern.formats.sentence_files import ENCODER_TYPES, is_encoder
from saltern.models.architecture import Architecture
from saltern.models.config import Config
from saltern.models.encoder import Encoder, assemble_encoder
from saltern.models.families.bert import EncoderArchitecture, read_bert
from saltern.models.families.gemma2 import read_gemma2
from saltern.models.families.gemma3 import Gemma3Weights, read_gemma3, read_gemma3_text
from saltern.models.families.gpt2 import Gpt2Weights, read_gpt2
from saltern.models.families.gpt_oss import GptOssWeights, read_gpt_oss
from saltern.models.families.idefics3 import Idefics3Weights, read_idefics3
from saltern.models.families.llama import read_llama, read_mistral
from saltern.models.families.mixtral import MixtralWeights, read_mixtral
from saltern.models.families.phi3 import Phi3Weights, read_phi3
from saltern.models.families.qwen2 import read_qwen2
from saltern.models.families.qwen3 import read_qwen3
from saltern.models.families.qwen3_moe import read_qwen3_moe
from saltern.models.families.smollm3 import read_smollm3
from saltern.models.families.whisper import WhisperWeights, read_whisper
from saltern.models.sentence import read_recipe
from saltern.models.weights import Weights

__all__ = [
    "build_encoder",
    "build_model",
    "check_supported",
    "encoder_builder",
    "find_vocab_size",
    "find_weights",
    "is_encoder",
    "read_family",
    "takes_media",
    "transcribes",
]


@dataclass(frozen=True, slots=True)
class _Family:
    read: Callable[[Config], Architecture]
    weights: type[Weights] = Weights
    suffix: str = "ForCausalLM"  # of the class in transformers that generates text
    media: bool = False  # its model has a tower


_FAMILIES: Mapping[str, _Family] = {
    "llama": _Family(read_llama),
    "mistral": _Family(read_mistral),
    "qwen2": _Family(read_qwen2),
    "qwen3": _Family(read_qwen3),
    "qwen3_moe": _Family(read_qwen3_moe),
    "mixtral": _Family(read_mixtral, MixtralWeights),
    "gemma2": _Family(read_gemma2),
    "gemma3": _Family(read_gemma3, Gemma3Weights, "ForConditionalGeneration"),
    "gemma3_text": _Family(read_gemma3_text, Gemma3Weights),
    "phi3": _Family(read_phi3, Phi3Weights),
    "smollm3": _Family(read_smollm3),
    "gpt_oss": _Family(read_gpt_oss, GptOssWeights),
    "gpt2": _Family(read_gpt2, Gpt2Weights, "LMHeadModel"),
    "idefics3": _Family(read_idefics3, Idefics3Weights, "ForConditionalGeneration", media=True),
    "smolvlm": _Family(read_idefics3, Idefics3Weights, "ForConditionalGeneration", media=True),
    "whisper": _Family(read_whisper, WhisperWeights, "ForConditionalGeneration", media=True),
}


def check_supported(config: Mapping[str, Any], folder: Path | None = None) -> None:
    """Refuse what the config, or a folder's small files, rule out before weights are downloaded."""
    if not is_encoder(config):
        read_family(config)
        return
    _read_encoder(config)
    if folder:
        read_recipe(folder, Config(config))


def takes_media(config: Mapping[str, Any]) -> bool:
    family = _FAMILIES.get(str(config.get("model_type")))
    return family is not None and family.media


def transcribes(config: Mapping[str, Any]) -> bool:
    """Whether it is a speech recognition model, which generates from nothing but audio."""
    return config.get("model_type") == "whisper"


def build_model(checkpoint: Checkpoint, max_model_len: int | None = None) -> Model:
    """Build a text generator. Only a model with LongRoPE depends on the context asked for."""
    return find_weights(checkpoint, max_model_len).decoder()


def find_weights(checkpoint: Checkpoint, max_model_len: int | None = None) -> Weights:
    """A generator's tensors, as its family names them."""
    architecture = read_family(checkpoint.config, checkpoint.config_name, max_model_len)
    return _FAMILIES[checkpoint.config["model_type"]].weights(architecture, checkpoint)


def find_vocab_size(checkpoint: Checkpoint) -> object:
    """For a router, whose engines may run a family that is not here. The value is not checked."""
    try:
        return read_family(checkpoint.config).vocab_size
    except ModelError:
        return checkpoint.config.get("vocab_size")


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


def read_family(
    config: Mapping[str, Any], source: str = CONFIG, max_model_len: int | None = None
) -> Architecture:
    """Read a generator's config. `source` is what messages call it."""
    model_type, classes = config.get("model_type"), config.get("architectures")
    if is_encoder(config):
        raise ModelError(f"A text generator is needed here, but {model_type} is an encoder.")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise _unsupported("model_type", model_type)
    family = _FAMILIES[model_type]
    # A classifier or an embedding model shares its family's model_type, but predicts no tokens.
    if classes and not (
        isinstance(classes, list)
        and any(str(name).endswith(("ForCausalLM", family.suffix)) for name in classes)
    ):
        raise _unsupported("architectures", classes)
    refuse_quantized(config)
    return family.read(Config(config, source=source, max_model_len=max_model_len))


def _unsupported(key: str, value: object) -> ModelError:
    short = reprlib.Repr()
    short.maxstring = 80
    found = f"no {key}" if value is None else f"{key} {short.repr(value)}"
    return ModelError(
        f"This model is not supported: its config.json has {found}. Supported are text "
        f"generators (...ForCausalLM) with one of these model types: {', '.join(_FAMILIES)}; "
        f"and embedding models and cross-encoders with one of these: {', '.join(ENCODER_TYPES)}."
    )
