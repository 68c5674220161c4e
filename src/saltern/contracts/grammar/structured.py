"""What a caller may ask of the form of an answer."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from saltern.contracts.errors import InvalidRequest
from saltern.contracts.grammar import lark
from saltern.contracts.grammar.schemas import closed
from saltern.contracts.limits import MAX_GRAMMAR_BYTES
from saltern.contracts.request import Grammar
from saltern.contracts.unicode import well_formed

_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_JSON_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
_FLAGS = ("json_object", "disable_any_whitespace", "disable_additional_properties")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputs:
    """Set exactly one of the first five fields. The next three apply to JSON."""

    json: Mapping[str, Any] | str | bool | None = None  # a JSON schema, or its text
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    param: str = field(default="structured_outputs", compare=False, repr=False)  # errors name it

    def __post_init__(self) -> None:
        for name in _FLAGS:
            self._require(isinstance(vars(self)[name], bool), f"{name} must be true or false")
        for name in ("regex", "grammar", "whitespace_pattern"):
            if (text := vars(self)[name]) is not None:
                self._require(isinstance(text, str), f"{name} must be a string")
                object.__setattr__(self, name, self._sized(text))
        # Containers are copied here, so nothing can change once it has been checked.
        if self.json is not None:
            object.__setattr__(self, "json", self._schema())
        if self.choice is not None:
            object.__setattr__(self, "choice", self._choices())
        self._check_combination()

    @classmethod
    def from_dict(
        cls, values: Mapping[str, Any], *, param: str = "structured_outputs"
    ) -> "StructuredOutputs | None":
        """Read vLLM's form, in which a null is unset. None if it asks for nothing."""
        known = {each.name for each in fields(cls)} - {"param"}
        given = {name: value for name, value in values.items() if value is not None}
        given.pop("disable_fallback", None)  # nothing ever falls back
        if unknown := given.keys() - known:
            message = f"{param}: {min(map(ascii, unknown)):.60} is not supported by this server"
            raise InvalidRequest(message, param=param)
        if all(name in _FLAGS and value is False for name, value in given.items()):
            return None
        return cls(**given, param=param)

    @cached_property
    def fragment(self) -> str:
        """The constraint as one item of a Lark rule. Raises InvalidRequest."""
        if self.regex is not None:
            return lark.regex_fragment(self.regex, param=self.param)
        if self.choice is not None:
            return lark.choice_fragment(self.choice)
        if self.grammar is not None:
            return lark.lark_fragment(lark.as_lark(self.grammar, param=self.param))
        schema: Any = {"type": "object"} if self.json_object else self.json
        pattern = self.whitespace_pattern
        return lark.json_fragment(
            closed(schema) if self.disable_additional_properties else schema,
            param=self.param,
            whitespace=None if self.disable_any_whitespace else pattern or lark.BOUNDED_WHITESPACE,
        )

    def as_grammar(self) -> Grammar:
        """The constraint on a whole answer. Raises InvalidRequest."""
        if self.grammar is not None:  # not nested, so that an error gives the caller's line number
            return Grammar(lark.as_lark(self.grammar, param=self.param), self.param)
        return Grammar(f"start: {self.fragment}", self.param)

    def _check_combination(self) -> None:
        given = {name for name, value in vars(self).items() if value is not None}
        given -= {name for name in _FLAGS if not vars(self)[name]}
        kinds = [name for name in _KINDS if name in given]
        self._require(
            len(kinds) == 1,
            f"exactly one of {', '.join(_KINDS)} must be set, got {' and '.join(kinds) or 'none'}",
        )
        for name in given.intersection(_JSON_OPTIONS):
            self._require(kinds[0].startswith("json"), f"{name} applies only to JSON")
        self._require(
            not (self.disable_any_whitespace and self.whitespace_pattern),
            "whitespace_pattern contradicts disable_any_whitespace",
        )
        if self.whitespace_pattern == "":
            object.__setattr__(self, "disable_any_whitespace", True)

    def _schema(self) -> object:
        given = dict(self.json) if isinstance(self.json, Mapping) else self.json
        text = given if isinstance(given, str) else lark.json_text(given, param=self.param)
        text = self._sized(text)
        try:
            schema = json.loads(text)
        except (ValueError, RecursionError) as error:
            message = f"{self.param}: the schema is not JSON: {error}"
            raise InvalidRequest(message, param=self.param) from None
        self._require(isinstance(schema, dict | bool), "a JSON schema must be an object")
        return schema

    def _choices(self) -> tuple[str, ...]:
        listed = isinstance(self.choice, Sequence) and not isinstance(self.choice, str)
        texts = (self.choice or ()) if listed else ()
        self._require(
            len(texts) > 0 and all(isinstance(text, str) for text in texts),
            "choice must be a list of one or more strings",
        )
        self._sized(" ".join(texts))
        return tuple(map(well_formed, texts))

    def _sized(self, text: str) -> str:
        size = len(text.encode(errors="surrogatepass"))
        self._require(
            size <= MAX_GRAMMAR_BYTES, f"the limit is {MAX_GRAMMAR_BYTES} bytes, got {size}"
        )
        return well_formed(text)

    def _require(self, condition: bool, rule: str) -> None:
        if not condition:
            raise InvalidRequest(f"{self.param}: {rule}", param=self.param)
