"""Turns conversations into token ids with a model's chat template."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from jinja2 import meta

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.sampling import SamplingParams
from saltern.contracts.unicode import well_formed
from saltern.text.conversation import Conversation
from saltern.text.messages import Message, holds_more_than, map_strings, read_messages
from saltern.text.parsers.markup import ReplyPlan, find_markup
from saltern.text.parsers.reply import Start
from saltern.text.quoting import new_mark
from saltern.text.sandbox import new_environment
from saltern.text.template_probes import Render, arrange, default_system, render_open
from saltern.text.thinking import SWITCHES, thinking_variables
from saltern.text.tokenizer import Tokenizer, TokenLimit
from saltern.text.tool_prompt import calls_as_text, with_tool_prompt
from saltern.text.tools import Offer, read_offer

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
_PROMPT_END_TOKENS = 16  # enough to hold a marker that is spelled out

AsParts = Callable[[str], list[dict[str, str]]]


@dataclass(frozen=True, slots=True)
class Rendered:
    text: str
    mark: str | None  # that quotes the caller's text in it, unless special tokens are allowed
    add_special_tokens: bool


class ChatTemplate:
    """Holds nothing that changes, so any number of threads may share one."""

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        environment = new_environment()
        self.source = source
        self._template = environment.from_string(source)
        self._tokenizer = tokenizer
        self._reserved = _RESERVED | set(environment.globals) | set(tokenizer.named_tokens)
        self._knows_developer = re.search(r"""['"]developer['"]""", source) is not None
        self._markup = find_markup(
            source,
            tokenizer.vocabulary,
            shows_tools="tools" in source and "tools" in self._inputs,
            tool_call_parser=tool_call_parser,
            reasoning_parser=reasoning_parser,
        )
        self.tool_call_parser, self.reasoning_parser = self._markup.names  # empty if it has none

    @property
    def thinks(self) -> bool:
        return self._markup.thinking is not None or not self._inputs.isdisjoint(SWITCHES)

    def encode(self, conversation: Conversation, *, limit: TokenLimit) -> list[int]:
        """A conversation far longer than `limit` tokens is refused without being tokenized."""
        return self.tokenize(self.render(conversation, limit=limit))

    def tokenize(self, rendered: Rendered) -> list[int]:
        text, framed = rendered.text, rendered.add_special_tokens
        if rendered.mark is None:
            return self._tokenizer.encode(text, add_special_tokens=framed)
        return self._tokenizer.encode_quoted(text, rendered.mark, add_special_tokens=framed)

    def render(
        self, conversation: Conversation, *, limit: TokenLimit, as_parts: AsParts | None = None
    ) -> Rendered:
        """`as_parts` makes a list of each message's text, for a template that can read one."""
        if conversation.add_generation_prompt and conversation.continue_final_message:
            raise InvalidRequest(
                "continue_final_message needs add_generation_prompt to be false",
                param="continue_final_message",
            )
        kwargs = self._read_kwargs(conversation.chat_template_kwargs)
        self._refuse_far_too_long(conversation.messages, kwargs, limit)
        offer = read_offer(conversation)
        extra = map_strings(kwargs, well_formed, param="chat_template_kwargs")
        if offer.shown and self._markup.native:
            extra["tools"] = [{"type": "function", "function": t.definition()} for t in offer.shown]
        variables = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": conversation.add_generation_prompt,
            **self._tokenizer.named_tokens,
            **self._thinking_variables(conversation),
            **extra,
        }
        messages = read_messages(conversation.messages, developer_role=self._knows_developer)
        as_parts = as_parts if as_parts and self._reads_parts else None
        render = partial(self._render, variables, as_parts)
        messages = self._place_tools(messages, offer, render)
        messages = arrange(messages, render, with_tools=bool(offer.shown))
        continued = conversation.continue_final_message
        text = render_open(messages, render) if continued else render(messages)
        self._tokenizer.refuse_far_too_long(text, limit, param="messages")
        if conversation.allow_special_tokens:
            return Rendered(text, None, conversation.add_special_tokens)

        mark = new_mark()
        quote = partial(self._tokenizer.quote, mark=mark)
        quoted = map_strings(messages, quote, param="messages")
        quoted_extra = map_strings(extra, quote, param="chat_template_kwargs")
        if quoted != messages or quoted_extra != extra:
            render = partial(self._render, variables | quoted_extra, as_parts)
            text = render_open(quoted, render) if continued else render(quoted)
        return Rendered(text, mark, conversation.add_special_tokens)

    def plan_reply(
        self, conversation: Conversation, prompt: Sequence[int], params: SamplingParams
    ) -> ReplyPlan:
        """How to constrain and parse what follows `prompt`, the conversation's tokens."""
        start: Start = "answering"
        if (thinking := self._markup.thinking) is not None:
            continued = ""
            if conversation.continue_final_message:
                [last] = read_messages(conversation.messages[-1:], developer_role=False)
                continued = last["content"]
            start = thinking.start(self._tokenizer.decode(prompt[-_PROMPT_END_TOKENS:]), continued)
        offer = read_offer(conversation)
        return self._markup.plan(offer, params, start, conversation.thinking_budget)

    @cached_property
    def _inputs(self) -> set[str]:
        """The variables that the template reads."""
        return meta.find_undeclared_variables(self._template.environment.parse(self.source))

    @cached_property
    def _reads_parts(self) -> bool:
        """One that expects a string fails on a list, or prints it as Python does."""
        tag = new_mark()
        message = {"role": "user", "content": [{"type": "text", "text": tag}]}
        try:
            text = self._render(self._tokenizer.named_tokens, None, [message])
        except InvalidRequest:
            return False
        return tag in text and "'type'" not in text

    def _thinking_variables(self, conversation: Conversation) -> dict[str, Any]:
        if conversation.enable_thinking is None and conversation.reasoning_effort is None:
            return {}
        return thinking_variables(conversation, self._inputs, self._markup.thinking)

    def _place_tools(self, messages: list[Message], offer: Offer, render: Render) -> list[Message]:
        prompted = bool(offer.shown) and not self._markup.native
        if prompted:
            messages = with_tool_prompt(messages, offer.shown, partial(default_system, render))
        elif not any("tool_calls" in message for message in messages):
            return messages
        if prompted or "tool_calls" not in self.source:
            return calls_as_text(messages, self._markup.calls.spell)
        return self._markup.calls.history(messages)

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

    def _render(
        self, variables: Mapping[str, Any], as_parts: AsParts | None, messages: Sequence[Message]
    ) -> str:
        if as_parts is not None:
            messages = [{**each, "content": as_parts(each["content"])} for each in messages]
        try:
            return well_formed(self._template.render({**variables, "messages": messages}))
        except Exception as error:  # a template is a program, and may fail in any way
            reason = well_formed(str(error)[:500]) or type(error).__name__
            message = f"the chat template refused these messages: {reason}"
            raise InvalidRequest(message, param="messages") from None
