"""Collects the rules of one reply's grammar, in llguidance's Lark."""

from collections.abc import Callable, Mapping

from saltern.contracts.lark import text_fragment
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
    ) -> None:
        """`arguments` has a fragment for each function, and `special` the markers' token ids."""
        self.start = start
        self.parallel = parallel
        self._arguments = arguments
        self._special = special
        self._lines: list[str] = []

    def marker(self, name: str, *, after: str = "") -> str:
        """The marker, at the first place that it appears. `after` is a regex for what precedes."""
        if name in self._special:
            return f"({after} <[{self._special[name]}]>)"
        return self._add(f"{after} {text_fragment(name)}", "[lazy]")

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
