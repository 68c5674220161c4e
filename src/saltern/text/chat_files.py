"""Finds a model's chat template, or the one that an option names."""

import codecs
from pathlib import Path

from jinja2 import TemplateSyntaxError

from saltern.contracts.errors import InvalidOption, ModelError
from saltern.formats.gguf.files import read_gguf
from saltern.formats.json_file import read_optional_json
from saltern.text.chat import ChatTemplate
from saltern.text.tokenizer import Tokenizer


def load_chat_template(
    model: Path, tokenizer: Tokenizer, override: str | None, **parsers: str | None
) -> ChatTemplate | None:
    """`override` is the path or the text of a template. Return None if the model has none."""
    failure = ModelError if override is None else InvalidOption
    found = _find_template(model) if override is None else _read_override(override)
    if found is None:
        return None
    source, origin = found
    if not source.strip():
        raise failure(f"The chat template in {origin} is empty.")
    try:
        return ChatTemplate(source, tokenizer, **parsers)
    except TemplateSyntaxError as error:
        raise failure(
            f"The chat template in {origin} has an error on line {error.lineno}: {error.message}"
        ) from None


def _read_override(override: str) -> tuple[str, str]:
    if _is_jinja(override):
        return override, "--chat-template"
    return _read_text(Path(override), InvalidOption), override


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _find_template(model: Path) -> tuple[str, str] | None:
    if model.is_file():
        metadata, _ = read_gguf(model)
        source = metadata.get("tokenizer.chat_template", str, "")
        # llama.cpp also takes the name of a built-in template there, such as "chatml".
        return (source, str(metadata.path)) if _is_jinja(source) else None
    path = model / "chat_template.jinja"
    if path.exists():
        return _read_text(path, ModelError), str(path)
    for path in (model / "chat_template.json", model / "tokenizer_config.json"):
        entry = read_optional_json(path).get("chat_template")
        if entry:
            return _default_template(entry, path), str(path)
    return None


def _default_template(entry: object, path: Path) -> str:
    for candidate in entry if isinstance(entry, list) else [entry]:
        match candidate:
            case str(text) | {"name": "default", "template": str(text)} | {"default": str(text)}:
                return text
    raise ModelError(
        f"chat_template in {path} is neither a template nor a list with one named 'default'. "
        "Give one with --chat-template."
    )


def _read_text(path: Path, failure: type[Exception]) -> str:
    try:
        data = path.read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        source = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise failure(f"The chat template {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise failure(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if source.strip() and not _is_jinja(source):
        raise failure(f"{path} is not a Jinja template. Check the file, or download it again.")
    return source
