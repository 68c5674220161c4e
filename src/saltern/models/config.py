"""Typed access to config.json, so that a bad value is refused by name."""

import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from saltern.contracts.errors import ModelError

_FLOAT32_RANGE = (1e-37, 1e38)


@dataclass(frozen=True, slots=True)
class Config:
    values: Mapping[str, Any]
    prefix: str = ""  # the path to a nested object, for messages
    source: str = "config.json"  # what messages call the whole
    max_model_len: int | None = None  # as asked for; LongRoPE's frequencies depend on it

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Fill absent keys. An explicit null stays, since it often means something else."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return replace(self, values={**self.values, **values})

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def integer(self, key: str, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.values.get(key)
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self.refuse(key, f"an integer from {least} to {most:,}")
        return value

    def number(self, key: str) -> float:
        if not _fits(self.values.get(key)):
            raise self.refuse(key, "a positive number that float32 can hold")
        return float(self.values[key])

    def numbers(self, key: str, count: int) -> list[float]:
        values = self.values.get(key)
        if not (isinstance(values, list) and len(values) == count and all(map(_fits, values))):
            raise self.refuse(key, f"{count} positive numbers")
        return [float(value) for value in values]

    def optional_number(self, key: str) -> float | None:
        return self.number(key) if self.has(key) else None

    def flag(self, key: str) -> bool:
        """Absent and null are false."""
        value = self.values.get(key)
        if value is not None and not isinstance(value, bool):
            raise self.refuse(key, "true or false")
        return bool(value)

    def forbid(self, key: str) -> None:
        """Refuse a feature that is turned on."""
        if self.flag(key):
            raise self.refuse(key, "false")

    def choice(self, key: str, supported: Collection[str]) -> str:
        value = self.values.get(key)
        if not isinstance(value, str) or value not in supported:
            raise self.refuse(key, f"one of the supported values ({', '.join(supported)})")
        return value

    def section(self, key: str) -> "Config":
        """Absent and null are empty."""
        value = self.values.get(key)
        if value is not None and not isinstance(value, dict):
            raise self.refuse(key, "an object")
        return replace(self, values=value or {}, prefix=f"{self.prefix}{key}.")

    def refuse(self, key: str, expected: str) -> ModelError:
        got = f"got {reprlib.repr(self.values[key])}" if self.has(key) else "but it is not set"
        return ModelError(f"{self.prefix}{key} in {self.source} must be {expected}, {got}.")


def _fits(value: object) -> bool:
    least, most = _FLOAT32_RANGE
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most
