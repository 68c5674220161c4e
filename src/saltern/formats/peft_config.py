"""The settings in a PEFT adapter's adapter_config.json, with the meanings that peft gives them."""

import math
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from saltern.contracts.errors import ModelError
from saltern.formats.json_file import read_json

_MERGE = "Merge the adapter into its model, with peft's merge_and_unload, and serve that."
_APPLIED = """peft_type task_type r lora_alpha use_rslora rank_pattern alpha_pattern target_modules
    exclude_modules layers_to_transform layers_pattern init_lora_weights"""
# These describe the adapter or steer its training. `fan_in_fan_out` is about the model's weights,
# and leaves the adapter's as they are. Trained biases are tensors, and are refused as such.
_INERT = """base_model_name_or_path revision inference_mode auto_mapping peft_version lora_dropout
    fan_in_fan_out bias megatron_core megatron_config qalora_group_size runtime_config eva_config
    loftq_config corda_config astra_config lora_ga_config velora_config merge_weights"""
_KNOWN = frozenset(f"{_APPLIED} {_INERT}".split())
# The other methods, such as PiSSA, also change the model's own weights when peft loads them.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_LAYER_NUMBER = r"\.(\d{1,9})\."


class PeftConfig:
    """Modules are named as in the model that the adapter was trained on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values = values = read_json(path)
        if values.get("peft_type") != "LORA":
            raise self._invalid("peft_type", "'LORA', the only kind of adapter that is served")
        if values.get("task_type") not in (None, "CAUSAL_LM"):
            raise self._invalid("task_type", "'CAUSAL_LM'")
        for key, value in values.items():
            if value and key not in _KNOWN:
                raise self._unsupported(key, _MERGE)
        start = values.get("init_lora_weights")
        if (start.lower() if isinstance(start, str) else start) not in _PLAIN_STARTS:
            advice = "Save it as a plain LoRA, with path_initial_model_for_weight_conversion."
            raise self._unsupported("init_lora_weights", f"It changes the base weights. {advice}")
        if values.get("use_rslora") not in (None, True, False):
            raise self._invalid("use_rslora", "true or false")
        self._ranks = self._by_module("r", "rank_pattern", whole=True)
        self._alphas = self._by_module("lora_alpha", "alpha_pattern", whole=False)
        self._targets = self._selection("target_modules")
        self._excluded = self._selection("exclude_modules")
        self._layers = frozenset(self._listed("layers_to_transform", int))
        self._layer_patterns = [
            self._compiled("layers_pattern", rf"(?:^|.*?\.)(?:{pattern}){_LAYER_NUMBER}")
            for pattern in self._listed("layers_pattern", str)
            if pattern
        ] or [re.compile(rf".*?\.[^.]*{_LAYER_NUMBER}")]

    def rank(self, module: str) -> int:
        return int(next(value for pattern, value in self._ranks if pattern.match(module)))

    def scale(self, module: str) -> float:
        alpha = next(value for pattern, value in self._alphas if pattern.match(module))
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def selects(self, module: str) -> bool | None:
        """Whether peft adapts a module. None if that depends on peft's defaults for the family."""
        if _matches(self._excluded, module):
            return False
        if not self._targets or self._values["target_modules"] == "all-linear":
            return None
        if not _matches(self._targets, module):
            return False
        if not self._layers or not isinstance(self._targets, frozenset) or module in self._targets:
            return True
        match = next(filter(None, (each.match(module) for each in self._layer_patterns)), None)
        return match is not None and int(match.groups()[-1]) in self._layers

    def _by_module(
        self, key: str, pattern_key: str, *, whole: bool
    ) -> list[tuple[re.Pattern[str], float]]:
        """The first entry that matches a module holds, and the last matches all."""
        expected = "a positive integer" if whole else "a number"

        def valid(value: Any) -> bool:
            if whole:
                return type(value) is int and 0 < value < 2**31
            return type(value) in (int, float) and abs(value) < 1e30

        if not valid(default := self._values.get(key, 8)):
            raise self._invalid(key, expected)
        patterns = self._values.get(pattern_key) or {}
        if not (isinstance(patterns, Mapping) and all(map(valid, patterns.values()))):
            raise self._invalid(pattern_key, f"an object that gives each pattern {expected}")
        return [
            (self._compiled(pattern_key, rf"(.*\.)?({pattern})$"), value)
            for pattern, value in patterns.items()
        ] + [(re.compile(""), default)]

    def _selection(self, key: str) -> re.Pattern[str] | frozenset[str]:
        value = self._values.get(key)
        if value and isinstance(value, str):
            return self._compiled(key, value)
        return frozenset(self._listed(key, str))

    def _listed(self, key: str, kind: type) -> list[Any]:
        value = self._values.get(key)
        items = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(item) is kind for item in items):
            raise self._invalid(key, f"one {kind.__name__} or a list of them")
        return items

    def _compiled(self, key: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except (re.error, RecursionError, OverflowError):
            raise self._invalid(key, "made of valid regular expressions") from None

    def _invalid(self, key: str, expected: str) -> ModelError:
        found = reprlib.repr(self._values.get(key))
        return ModelError(f"{key} in {self.path} must be {expected}, got {found}.")

    def _unsupported(self, key: str, advice: str) -> ModelError:
        found = reprlib.repr(self._values[key])
        return ModelError(
            f"{self.path} sets {key[:80]!r} to {found}, which is not supported. {advice}"
        )


def _matches(selection: re.Pattern[str] | frozenset[str], module: str) -> bool:
    """A list holds the ends of names, and a single string is an expression for a whole name."""
    if isinstance(selection, frozenset):
        words = module.split(".")
        return any(".".join(words[first:]) in selection for first in range(len(words)))
    return selection.fullmatch(module) is not None
