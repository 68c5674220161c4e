"""Which model answers a line, and the stamps by which a rerun knows it without loading it."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from saltern.contracts.options import EngineOptions, ModelOptions

# What makes another model of the same name. Changing this list changes the format of result ids.
_IDENTITY = (
    "revision",
    "quantization",
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
    "generation_config",
    "image_detail",
    "video_frames",
)
# What else may be why a route refused a line.
_LIMITS = (
    "served_model_name",
    "lora_modules",
    "allowed_media_domains",
    "backend",
    "device",
    "role",
    "max_model_len",
    "max_num_batched_tokens",
    "kv_cache_size",
)
_MOST_NAMES_NOTED = 4


class Models:
    def __init__(
        self, model: str, model_options: ModelOptions, engine_options: EngineOptions
    ) -> None:
        self.name = model_options.served_model_name or model
        self.replaced: list[str] = []  # the first few of the other names that lines gave
        self._own_names = (model, self.name)
        options = model_options.public() | engine_options.public()
        options["chat_template"] = _contents(model_options.chat_template)
        identity = [_anchored(model), *(options[name] for name in _IDENTITY)]
        self._stamps: dict[str | None, str] = {None: _stamp(identity)}
        for name, path in engine_options.lora_modules or ():
            self._stamps[name] = _stamp([*identity, _anchored(path)])
        self.refusal_stamp = _stamp([*identity, *(options[name] for name in _LIMITS)])

    def result_stamp(self, adapter: str | None) -> str:
        return self._stamps[adapter]

    def adapter(self, asked: object) -> str | None:
        return asked if isinstance(asked, str) and asked in self._stamps else None

    def choose(self, asked: object) -> object:
        """The `model` to send for a body's own. A file written for another service runs unchanged.

        Beside adapters, an unknown name is more likely a misspelt one, and its route refuses it.
        """
        if asked is None or asked in self._own_names:
            return self.name
        if not isinstance(asked, str) or len(self._stamps) > 1:
            return asked
        if asked not in self.replaced and len(self.replaced) < _MOST_NAMES_NOTED:
            self.replaced.append(asked)
        return self.name


def _anchored(name: str) -> str:
    """A hub id as it is, and a path however it was spelled."""
    path = os.path.expanduser(name)  # noqa: PTH111 (Path's raises for an unknown user)
    return os.path.normpath(Path(path).absolute()) if os.access(path, os.F_OK) else name


def _contents(template: str | None) -> str | None:
    """A file is known by what it holds, since no fingerprint would show an edit."""
    with suppress(OSError):  # it is the text itself, or loading the model reports it
        if template is not None and Path(template).is_file():
            return Path(template).read_text("utf-8", errors="backslashreplace")
    return template


def _stamp(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]
