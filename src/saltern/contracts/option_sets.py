"""How a set of options is declared and checked."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from saltern.contracts.errors import InvalidOption
from saltern.contracts.option_kinds import Kind, Secret

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Option:
    name: str
    default: object
    kind: Kind
    group: str
    help: str  # if the default is None, it ends with what that means: "(default: ...)"

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "SALTERN_" + self.name.upper()


def option(default: _T, kind: Kind, group: str, help: str) -> _T:
    metadata = {"kind": kind, "group": group, "help": help}
    shown = not isinstance(kind, Secret)
    return dataclasses.field(default=default, repr=shown, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A set of options, each checked and normalised on construction."""

    def __post_init__(self) -> None:
        for each, value in self._values():
            if value is None and each.default is None:
                continue
            try:
                object.__setattr__(self, each.name, each.kind.check(value))
            except ValueError as error:
                raise InvalidOption(f"{each.name} ({each.flag}) {error}") from None

    @classmethod
    def describe(cls) -> list[Option]:
        return [
            Option(each.name, each.default, **each.metadata) for each in dataclasses.fields(cls)
        ]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """Build this set from those of `values` that belong to it."""
        names = {each.name for each in cls.describe()}
        return cls(**{name: value for name, value in values.items() if name in names})

    def public(self) -> dict[str, object]:
        """Every value but the secrets."""
        return {
            each.name: value for each, value in self._values() if not isinstance(each.kind, Secret)
        }

    def _values(self) -> Iterator[tuple[Option, object]]:
        return ((each, vars(self)[each.name]) for each in self.describe())
