"""What sentence-transformers does around an encoder, read from its files before any weight."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar

from saltern.backends.ops import Activation, Pooling
from saltern.contracts.errors import ModelError
from saltern.formats.checkpoint import CONFIG
from saltern.formats.json_file import read_json, read_optional_json
from saltern.formats.sentence_files import (
    MODULES,
    SETTINGS,
    TRANSFORMER_SETTINGS,
    Module,
    read_modules,
)
from saltern.models.architecture import MAX_WIDTH
from saltern.models.config import Config

ScoreActivation = Literal["identity", "sigmoid"]
_Name = TypeVar("_Name", bound=str)

# The older spelling has a flag for each mode, and joins their results in this order.
_MODE_FLAGS: Mapping[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS: Mapping[str, Activation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
}
_SCORE_ACTIVATIONS: Mapping[str, ScoreActivation] = {"Identity": "identity", "Sigmoid": "sigmoid"}
_POOLED = "sentence_embedding"


@dataclass(frozen=True, slots=True, kw_only=True)
class Dense:
    module: Module
    outputs: int
    bias: bool
    activation: Activation


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """The defaults are for a plain checkpoint."""

    pooling: tuple[Pooling, ...] = ()  # empty if the files name none
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    max_seq_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    score_activation: ScoreActivation | None = None


def read_recipe(folder: Path, config: Config) -> Recipe:
    modules = read_modules(folder)
    # As in sentence-transformers, its other files count only beside a list of modules.
    settings = _open(folder, SETTINGS) if modules else Config({})
    names = [name for name in TRANSFORMER_SETTINGS if modules and (folder / name).exists()]
    transformer = _open(folder, names[0]) if names else Config({})
    _refuse_set(settings, "truncate_dim")
    _refuse_set(transformer, "processing_kwargs", "query_length", "document_length")
    if transformer.has("transformer_task"):
        transformer.choice("transformer_task", ("feature-extraction", "sequence-classification"))
    prompt = _read_prompt(settings)
    return replace(
        _read_stages(folder, modules, prompt),
        max_seq_length=_read_max_length(folder, transformer),
        lower_case=transformer.flag("do_lower_case"),
        prompt=prompt,
        score_activation=_read_score_activation(settings, config),
    )


def _read_stages(folder: Path, modules: Sequence[Module], prompt: str) -> Recipe:
    if not modules or list(modules) == [Module("Transformer", "")]:
        return Recipe()
    kinds = [module.kind for module in modules]
    normalize = kinds[-1] == "Normalize"
    dense = modules[2 : len(modules) - normalize]
    if kinds[:2] != ["Transformer", "Pooling"] or any(each.kind != "Dense" for each in dense):
        raise ModelError(
            f"{MODULES} lists {', '.join(ascii(kind[:80]) for kind in kinds)}. Supported are a "
            "Transformer and a Pooling module, then any Dense modules, then perhaps Normalize."
        )
    if modules[0].folder:
        raise ModelError(
            f"{MODULES} puts the Transformer in {reprlib.repr(modules[0].folder)}, but it must be "
            "in the model's own folder. Save the model again with sentence-transformers."
        )
    if normalize and modules[-1].folder:
        _check_takes_pooled(_open(folder, modules[-1].file(CONFIG)))
    return Recipe(
        pooling=_read_pooling(_require(folder, modules[1]), prompt),
        dense=tuple(_read_dense(module, _require(folder, module)) for module in dense),
        normalize=normalize,
    )


def _read_pooling(config: Config, prompt: str) -> tuple[Pooling, ...]:
    if prompt and not config.with_defaults({"include_prompt": True}).flag("include_prompt"):
        raise config.refuse("include_prompt", "true, for a model with a default prompt")
    if not config.has("pooling_mode"):
        return tuple(mode for key, mode in _MODE_FLAGS.items() if config.flag(key)) or ("mean",)
    value, known = config.values["pooling_mode"], list(_MODE_FLAGS.values())
    modes = value if isinstance(value, list) else [value]
    if not 0 < len(modes) <= len(known) or any(mode not in known for mode in modes):
        raise config.refuse("pooling_mode", f"one or more of {', '.join(known)}")
    return tuple(modes)


def _read_dense(module: Module, config: Config) -> Dense:
    config = config.with_defaults({"bias": True, "activation_function": "torch.nn.Tanh"})
    _check_takes_pooled(config)
    _refuse_set(config, "use_residual")
    return Dense(
        module=module,
        outputs=config.integer("out_features", most=MAX_WIDTH),
        bias=config.flag("bias"),
        activation=_read_torch_class(config, "activation_function", _DENSE_ACTIVATIONS),
    )


def _read_max_length(folder: Path, transformer: Config) -> int | None:
    if transformer.has("max_seq_length"):
        return transformer.integer("max_seq_length")
    tokenizer = _open(folder, "tokenizer_config.json")
    value = tokenizer.values.get("model_max_length")
    if value is None or (isinstance(value, int | float) and value >= 2**31):  # 1e30 means none
        return None
    return tokenizer.integer("model_max_length")


def _read_prompt(settings: Config) -> str:
    if not settings.has("default_prompt_name"):
        return ""
    prompts = {"query": "", "document": "", **settings.section("prompts").values}
    prompt = prompts[settings.choice("default_prompt_name", tuple(prompts))] or ""
    if not isinstance(prompt, str):
        raise settings.refuse("prompts", "an object of strings")
    return prompt


def _read_score_activation(settings: Config, config: Config) -> ScoreActivation | None:
    """Each version of sentence-transformers has kept it somewhere else. The newest wins."""
    for place, key in (
        (settings, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ):
        if place.has(key):
            return _read_torch_class(place, key, _SCORE_ACTIVATIONS)
    return None


def _read_torch_class(config: Config, key: str, supported: Mapping[str, _Name]) -> _Name:
    path = str(config.values[key])
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in supported:
        short = Config(
            {key: name if path.startswith("torch.nn.") else path}, config.prefix, config.source
        )
        raise short.refuse(key, f"one of torch.nn's {', '.join(supported)}")
    return supported[name]


def _check_takes_pooled(config: Config) -> None:
    for key in ("module_input_name", "module_output_name"):
        if config.has(key):
            config.choice(key, (_POOLED,))


def _refuse_set(config: Config, *keys: str) -> None:
    for key in keys:
        if config.values.get(key):
            raise config.refuse(key, "unset, since it is not supported")


def _open(folder: Path, name: str) -> Config:
    return Config(read_optional_json(folder / name), source=name)


def _require(folder: Path, module: Module) -> Config:
    return Config(read_json(folder / module.file(CONFIG)), source=module.file(CONFIG))
