"""Collects the rules of one reply's grammar, in llguidance's Lark."""

from collections.abc import Callable, Mapping

from saltern.contracts.grammar.lark import text_fragment
from saltern.text.parsers.reply import Start

ANY_TEXT = "/(?s:.*)/"


class Rules:
    """Each method returns a fragment."""

    def __init__(
        self,
        arguments: Mapping[str, str],
        special: Mapping[str, int],
        *,
        start: Start,
        parallel: bool,
        budget: int | None,
    ) -> None:
        """`arguments` has a fragment for each function, and `special` the markers' token ids."""
        self.start = start
        self.parallel = parallel
        self.budget = budget  # of thinking, in tokens
        self._arguments = arguments
        self._special = special
        self._lines: list[str] = []

    def marker(self, name: str, *, after: str = "") -> str:
        """The marker, at the first place that it appears. `after` is a regex for what precedes."""
        if name in self._special:
            return f"({after} <[{self._special[name]}]>)"
        return self._add(f"{after} {text_fragment(name)}", "[lazy]")

    def thought(self, closer: str) -> str:
        """Any text and then the marker, which is forced once the budget is spent."""
        if self.budget is None:
            return self.marker(closer, after=ANY_TEXT)
        limit = f"max_tokens={self.budget}"
        cut = f"{self._add(ANY_TEXT, f'[{limit}]')} {self.marker(closer)}"
        if closer in self._special:
            return cut
        # At the limit llguidance takes the first lexeme as finished, so this order matters.
        closed = self._add(f"{ANY_TEXT} {text_fragment(closer)}", f"[lazy, {limit}]")
        return f"({cut} | {closed})"

    def any_call(self, spell: Callable[[str, str], str]) -> str:
        """`spell` makes a call's fragment from its name and its arguments' fragment."""
        calls = (spell(name, self._add(each)) for name, each in self._arguments.items())
        return self._add(" | ".join(calls))

    def calls(self, call: str, separator: str = "") -> str:
        between = text_fragment(separator) if separator else ""
        return f"({call} ({between} {call})*)" if self.parallel else f"({call})"

    def lark(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _add(self, body: str, option: str = "") -> str:
        name = f"r{len(self._lines)}"
        self._lines.append(f"{name}{option}: {body}")
        return name
