"""Finds a model's chat template, and turns conversations into token ids with it."""

import codecs
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from saltern.contracts.errors import InvalidOption, InvalidRequest, ModelError
from saltern.contracts.sampling import well_formed
from saltern.formats.gguf_files import read_gguf
from saltern.formats.json_file import read_optional_json
from saltern.text.messages import (
    Message,
    holds_more_than,
    map_strings,
    merge_instructions,
    read_messages,
)
from saltern.text.quoting import new_mark
from saltern.text.sandbox import new_environment
from saltern.text.tokenizer import Tokenizer, TokenLimit

_RESERVED = frozenset(
    {
        "messages",
        "tools",
        "add_generation_prompt",
        "continue_final_message",
        "chat_template",
        "tokenize",
        "bos_token",
        "eos_token",
    }
)


class ChatTemplate:
    """Holds nothing that changes, so any number of threads may share one."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        environment = new_environment()
        self.source = source
        self._template = environment.from_string(source)
        self._tokenizer = tokenizer
        self._reserved = _RESERVED | set(environment.globals) | set(tokenizer.named_tokens)
        self._knows_developer = re.search(r"""['"]developer['"]""", source) is not None

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        limit: TokenLimit,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        allow_special_tokens: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """A conversation far longer than `limit` tokens is refused without being tokenized."""
        if add_generation_prompt and continue_final_message:
            raise InvalidRequest(
                "continue_final_message needs add_generation_prompt to be false",
                param="continue_final_message",
            )
        extra = self._read_kwargs(chat_template_kwargs)
        self._refuse_far_too_long(messages, extra, limit)
        extra = map_strings(extra, well_formed, param="chat_template_kwargs")
        conversation = read_messages(
            messages, developer_role=self._knows_developer, tool_calls="tool_calls" in self.source
        )
        variables = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
            **self._tokenizer.named_tokens,
            **extra,
        }
        conversation = self._arrange(conversation, variables)
        render = self._render_open if continue_final_message else self._render
        text = render(conversation, variables)
        self._tokenizer.refuse_far_too_long(text, limit, param="messages")
        if allow_special_tokens:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

        mark = new_mark()
        quote = partial(self._tokenizer.quote, mark=mark)
        quoted = map_strings(conversation, quote, param="messages")
        quoted_extra = map_strings(extra, quote, param="chat_template_kwargs")
        if quoted != conversation or quoted_extra != extra:
            text = render(quoted, variables | quoted_extra)
        return self._tokenizer.encode_quoted(text, mark, add_special_tokens=add_special_tokens)

    def _read_kwargs(self, kwargs: object) -> Mapping[str, Any]:
        param = "chat_template_kwargs"
        if kwargs is None:
            return {}
        if not isinstance(kwargs, Mapping):
            raise InvalidRequest(f"{param} must be an object", param=param)
        for name in sorted(self._reserved):
            if name in kwargs:
                raise InvalidRequest(f"{param} cannot set {name}", param=param)
        return kwargs

    def _refuse_far_too_long(self, messages: object, extra: object, limit: TokenLimit) -> None:
        if isinstance(messages, list | tuple) and len(messages) > limit.tokens:
            raise limit.refusal(f"{len(messages)} messages", param="messages")
        # The margin is for field names, and for fields that the template does not print.
        most = limit.tokens * self._tokenizer.longest_token_bytes + (1 << 16)
        for param, value in (("messages", messages), ("chat_template_kwargs", extra)):
            if holds_more_than(value, most):
                raise limit.refusal(f"over {most} characters", param=param)

    def _arrange(self, messages: list[Message], variables: Mapping[str, Any]) -> list[Message]:
        """Return the conversation in a form of which the template leaves no message out."""
        try:
            self._check_all_shown(messages, variables)
        except InvalidRequest:
            merged = merge_instructions(messages)  # many templates take one system message only
            if len(merged) == len(messages):
                raise
            self._check_all_shown(merged, variables, skipped=len(messages) - len(merged))
            return merged
        return messages

    def _check_all_shown(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, skipped: int = 0
    ) -> None:
        tag = new_mark()
        tagged = [
            {**message, "content": f"{message['content']}{tag}{index:09}"}
            if message["content"].strip()
            else message
            for index, message in enumerate(messages)
        ]
        try:
            text = self._render(tagged, variables)
        except InvalidRequest as error:
            start, *rest = str(error).split(tag)
            reason = start + "".join(piece.lstrip("0123456789") for piece in rest)
            raise InvalidRequest(reason, param="messages") from None
        # No pattern holds the tag: each request would compile one, and leave it in `re`'s cache.
        shown = {piece[:9] for piece in text.split(tag)[1:]}
        for index, message in enumerate(messages):
            if f"{index:09}" not in shown and message["content"].strip():
                raise InvalidRequest(
                    f"the chat template would leave out messages[{index and index + skipped}]: "
                    f"it does not print the text of a {message['role']} message in that place",
                    param="messages",
                )

    def _render_open(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Render up to the end of the last message's text, with nothing to close it."""
        tag = new_mark()
        last = {**messages[-1], "content": f"{messages[-1]['content']}{tag} "}
        text, found, after = self._render([*messages[:-1], last], variables).rpartition(tag)
        if not found:
            raise InvalidRequest(
                "the chat template does not print the last message, so it cannot be continued",
                param="continue_final_message",
            )
        return text if after.startswith(" ") else text.rstrip()  # trim only if the template does

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return well_formed(self._template.render({**variables, "messages": messages}))
        except Exception as error:  # a template is a program, and may fail in any way
            reason = well_formed(str(error)[:500]) or type(error).__name__
            message = f"the chat template refused these messages: {reason}"
            raise InvalidRequest(message, param="messages") from None


def load_chat_template(
    model: Path, tokenizer: Tokenizer, override: str | None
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
        return ChatTemplate(source, tokenizer)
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
