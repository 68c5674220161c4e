"""Finds the formats that a model writes, and plans a reply's grammar and parser from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from saltern.contracts.errors import InvalidOption, InvalidRequest
from saltern.contracts.grammar.lark import json_fragment, lark_fragment
from saltern.contracts.grammar.structured import StructuredOutputs
from saltern.contracts.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS
from saltern.contracts.request import Grammar
from saltern.contracts.sampling import SamplingParams
from saltern.formats.vocabulary import Vocabulary
from saltern.text.parsers import harmony, hermes, llama, mistral
from saltern.text.parsers.arguments import enforced_schema, outline
from saltern.text.parsers.format import CallFormat, ThinkingFormat
from saltern.text.parsers.parser import ReplyParser
from saltern.text.parsers.reply import Expected, Reply, Start
from saltern.text.parsers.rules import ANY_TEXT, Rules
from saltern.text.parsers.think import MISTRAL_TAGS, THINK_TAGS
from saltern.text.tools import Offer, Tool

_DETECTORS = {
    "mistral": mistral.found_in,
    "hermes": hermes.found_in,
    "llama3": llama.found_in,
}
_THINKING = {"think": THINK_TAGS, "mistral": MISTRAL_TAGS, "harmony": harmony.CHANNELS}


@dataclass(frozen=True, slots=True)
class ReplyPlan:
    params: SamplingParams  # the caller's, with the grammar and the tokens that end a call
    new_parser: Callable[[], ReplyParser] | None = None  # None if a reply can only be text


@dataclass(frozen=True, slots=True, kw_only=True)
class Markup:
    calls: CallFormat
    native: bool  # whether the template shows the tools; if not, the built-in prompt does
    thinking: ThinkingFormat | None
    special: Mapping[str, int]  # those markers and endings that are special tokens
    vocabulary: Vocabulary
    names: tuple[str, str] = ("", "")  # of the model's own parsers of calls and of reasoning

    def plan(
        self, offer: Offer, params: SamplingParams, start: Start, budget: int | None
    ) -> ReplyPlan:
        if budget is not None and self.thinking is None:
            message = "thinking_budget cannot be honoured without a --reasoning-parser"
            raise InvalidRequest(message, param="thinking_budget")
        if not offer.allowed and self.thinking is None:
            return ReplyPlan(params)
        form = params.structured_outputs
        markers = {*(self.calls.markers if offer.allowed else ())}
        markers.update(self.thinking.markers if self.thinking else ())
        expected = Expected(
            start=start,
            special=markers & self.special.keys(),
            hidden=params.skip_special_tokens is not False,
            names={tool.name for tool in offer.allowed},
            required=offer.required,
            parallel=offer.parallel,
            new_id=self.calls.new_id,
        )
        is_json = isinstance(form, StructuredOutputs) and (
            form.json_object or form.json is not None
        )
        new_parser = partial(
            ReplyParser,
            partial(self._read, json_answer=is_json),
            expected,
            self.vocabulary,
            special={self.special[name]: name for name in expected.special},
            spelled=sorted(markers - self.special.keys()),
        )
        endings = [self.special[name] for name in self.calls.endings if name in self.special]
        if endings and not params.ignore_eos:
            params = replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *endings])
        budget = None if start == "answering" else budget
        if grammar := self._grammar(offer, _answer(params), start, budget):
            params = replace(params, structured_outputs=grammar)
        return ReplyPlan(params, new_parser)

    async def _read(self, reply: Reply, *, json_answer: bool) -> None:
        if self.thinking is not None:
            await self.thinking.read(reply)
        # A JSON answer may quote a call in one of its strings.
        if reply.expected.names and (
            not json_answer or await reply.after_space() in self.calls.openers
        ):
            await self.calls.read(reply)
        await reply.copy_until()

    def _grammar(
        self, offer: Offer, answer: Grammar | None, start: Start, budget: int | None
    ) -> Grammar | None:
        if answer is None and budget is None and not self._constrains(offer):
            return None
        arguments = {tool.name: self._arguments(tool, offer) for tool in offer.allowed}
        rules = Rules(arguments, self.special, start=start, parallel=offer.parallel, budget=budget)
        before = self.thinking.grammar(rules) if self.thinking else ""
        opening = self.thinking.answer_opening(rules) if self.thinking else ""
        options, param = [], "tools"
        if offer.allowed:
            calls = self.calls.grammar(rules)
            options.append(calls.forced if offer.required or answer else calls.free)
        if answer is not None and not offer.required:
            options.append(f"{opening} {lark_fragment(answer.lark)}")
            param = param if any(tool.strict for tool in offer.allowed) else answer.param
        rest = " | ".join(options) or f"{opening} {ANY_TEXT}"
        return Grammar(rules.lark(f"{before} ({rest})"), param)

    def _constrains(self, offer: Offer) -> bool:
        narrowed = not offer.parallel or len(offer.allowed) < len(offer.shown)
        strict = any(tool.strict for tool in offer.allowed)
        return bool(offer.allowed) and (offer.required or narrowed or strict or not self.native)

    def _arguments(self, tool: Tool, offer: Offer) -> str:
        if tool.strict or offer.required:
            return json_fragment(enforced_schema(tool), param="tools")
        # A model that was never trained to call needs the help. One that was is left alone.
        return json_fragment({"type": "object"} if self.native else outline(tool), param="tools")


def find_markup(
    template: str,
    vocabulary: Vocabulary,
    *,
    shows_tools: bool,
    tool_call_parser: str | None,
    reasoning_parser: str | None,
) -> Markup:
    """A parser that is None is found from the template's text."""
    calls = tool_call_parser and TOOL_CALL_PARSERS[tool_call_parser]
    thinking = reasoning_parser and REASONING_PARSERS[reasoning_parser]
    if "harmony" in (calls, thinking) or (harmony.found_in(template) and not (calls or thinking)):
        if {calls, thinking} - {"harmony", None}:
            raise InvalidOption(
                "Harmony is one format for calls and reasoning, so --tool-call-parser and "
                "--reasoning-parser cannot pair it with another. Leave one of them out."
            )
        calls = thinking = "harmony"
    if calls is None and shows_tools:
        calls = next((name for name, found_in in _DETECTORS.items() if found_in(template)), None)
    if thinking is None:
        closed = (name for name in ("think", "mistral") if _THINKING[name].markers[1] in template)
        thinking = next(closed, None)
    formats = {
        "harmony": harmony.HARMONY,
        "llama3": llama.LLAMA,
        "mistral": mistral.for_template(template),
    }
    call_format, thinking_format = (
        formats.get(calls or "", hermes.HERMES),
        _THINKING.get(thinking or ""),
    )
    native = calls is not None and shows_tools
    # The built-in prompt is quoted like any other text, so the model sees its markers spelled out.
    names = [*(call_format.markers if native else ()), *call_format.endings]
    names += thinking_format.markers if thinking_format else ()
    return Markup(
        calls=call_format,
        native=native,
        thinking=thinking_format,
        special=_special_tokens(names, vocabulary),
        vocabulary=vocabulary,
        names=(calls or "", str(thinking) if thinking_format else ""),
    )


def _special_tokens(names: Sequence[str], vocabulary: Vocabulary) -> dict[str, int]:
    ids = {vocabulary.pieces[token]: token for token in vocabulary.special}
    return {name: ids[name.encode()] for name in names if name.encode() in ids}


def _answer(params: SamplingParams) -> Grammar | None:
    form = params.structured_outputs
    if isinstance(form, StructuredOutputs):
        return form.as_grammar()
    return form if isinstance(form, Grammar) else None
