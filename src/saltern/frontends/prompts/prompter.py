"""Turns text, token ids, messages and files into prompts that fit a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from saltern.contracts.client import EngineInfo
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.sampling_checks import check_token_ids
from saltern.frontends.prompts.prompt import Prompt
from saltern.frontends.prompts.vision import Vision
from saltern.text.chat import ChatTemplate
from saltern.text.conversation import Conversation
from saltern.text.tokenizer import Tokenizer, TokenLimit
from saltern.text.vision.parts import MediaPart
from saltern.text.vision.slots import first_part


@dataclass(frozen=True, slots=True, kw_only=True)
class Prompter:
    """The part of a `ServedModel` that needs no engine. Its calls block."""

    name: str
    info: EngineInfo
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    vision: Vision | None = None  # if the model takes images

    @property
    def modalities(self) -> list[str]:
        """What the model takes as input."""
        return ["text", *(self.info.media.modalities if self.info.media else ())]

    def within(
        self, tenant: str | None, cache_salt: object, reserve: Callable[[int], None] | None = None
    ) -> Self:
        """The same model, for a caller whose decoded files are kept apart from all others."""
        if self.vision is None:
            return self
        owner = tenant, str(cache_salt or "")
        return replace(self, vision=replace(self.vision, owner=owner, reserve=reserve))

    def encode_prompt(
        self,
        prompt: str | Sequence[int],
        *,
        add_special_tokens: bool = True,
        max_tokens: int | None = None,
    ) -> list[int]:
        """Tokenize a prompt for the model, or with `max_tokens` any text up to that length."""
        limit = self._limit(max_tokens)
        if not isinstance(prompt, str):
            return self._checked_prompt(prompt, limit, "prompt")
        if not prompt and max_tokens is None:
            return []  # without an opening token, which would hide it from `prepare`
        self.tokenizer.refuse_far_too_long(prompt, limit, param="prompt")
        tokens = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        limit.check(len(tokens), param="prompt")
        return tokens

    def media_prompt(
        self,
        prompt: str | Sequence[int],
        parts: Sequence[MediaPart],
        *,
        param: str,
        max_tokens: int | None = None,
        **options: Any,
    ) -> Prompt:
        """A prompt with a placeholder for each of `parts`. `options` go to `Vision.plain`."""
        if self.vision is None:
            raise self._unseen(parts[0])
        limit = self._limit(max_tokens)
        if not isinstance(prompt, str):
            prompt = self._checked_prompt(prompt, limit, param)
        return self.vision.plain(prompt, parts, limit, param=param, **options)

    @property
    def thinks(self) -> bool:
        """Whether a conversation may set `enable_thinking` to true."""
        return self.chat_template is not None and self.chat_template.thinks

    def encode_chat(
        self, messages: Conversation | Sequence[Mapping[str, Any]], **options: Any
    ) -> list[int]:
        """The tokens of `chat_prompt`. No image is decoded past its header."""
        return self.chat_prompt(messages, **options).tokens

    def chat_prompt(
        self,
        messages: Conversation | Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        **options: Any,
    ) -> Prompt:
        """The prompt of `prepare_chat`. It must fit the context, or `max_tokens` if that is given.

        `options` are other fields of `Conversation`.
        """
        self.info.require("generator")
        if not isinstance(messages, Conversation):
            messages = Conversation(messages=messages)
        if self.chat_template is None:
            raise InvalidRequest(
                f"{self.name} has no chat template, so it cannot take messages. "
                "Send a plain prompt, or start with --chat-template.",
                param="messages",
            )
        limit = self._limit(max_tokens)
        conversation = replace(messages, **options) if options else messages
        if self.vision is not None:
            return self.vision.chat(self.chat_template, conversation, limit)
        if part := first_part(conversation.messages):
            raise self._unseen(part)
        tokens = self.chat_template.encode(conversation, limit=limit)
        limit.check(len(tokens), param="messages")
        return Prompt(tokens)

    def _unseen(self, part: MediaPart) -> InvalidRequest:
        return part.refusal(
            f"is {part.noun}, but {self.name} takes only {' and '.join(self.modalities)}. Leave it "
            "out, or serve a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct"
        )

    def _limit(self, max_tokens: int | None) -> TokenLimit:
        if max_tokens is None:
            return TokenLimit(self.info.max_model_len)
        return TokenLimit(max_tokens, "tokenizing limit")

    def _checked_prompt(self, prompt: object, limit: TokenLimit, param: str) -> list[int]:
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            raise InvalidRequest(f"{param} must be a string or a list of token ids", param=param)
        limit.check(len(prompt), param=param)
        return check_token_ids(prompt, self.info.vocab_size, param=param)
