"""The tables that the lists in a request's sampling settings become."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from saltern.backends.runner import Bias
from saltern.contracts.request import Sampling
from saltern.engine.grammar.wire import Mask
from saltern.engine.recording.stops import StopRules
from saltern.formats.vocabulary import Vocabulary


class Rules:
    """Never changed once built, so the thousands of prompts of one call can share them."""

    def __init__(
        self, sampling: Sampling, vocabulary: Vocabulary, eos_token_ids: frozenset[int]
    ) -> None:
        self._source = _source(sampling)
        self.stops = StopRules(sampling, vocabulary, eos_token_ids)
        values = dict(sampling.logit_bias)
        bans = dict.fromkeys((*eos_token_ids, *sampling.stop_token_ids), -math.inf)
        self.bias = _bias(values)
        self.early_bias = _bias(values | bans)  # in force until min_tokens
        self._vocab_size = len(vocabulary.pieces)
        allowed = sampling.allowed_token_ids
        self._allowed = self._bits(allowed) if allowed else None
        self.every_token_ends = all(token in bans for token in allowed or range(self._vocab_size))

    def serve(self, sampling: Sampling) -> bool:
        """Tell whether these settings would build the same tables. Quick for the same tuples."""
        return _source(sampling) == self._source

    def mask(self, grammar: Mask | None) -> array[int] | None:
        """The tokens that may be drawn. A complete grammar also allows those that end a choice."""
        if grammar is None:
            return self._allowed
        words = array("I", grammar.bits)
        if grammar.complete:
            np.asarray(words)[:] |= np.asarray(self._endings)
        return words

    @cached_property
    def _endings(self) -> array[int]:
        return self._bits(self.stops.tokens)

    def _bits(self, tokens: Iterable[int]) -> array[int]:
        words = array("I", [0]) * -(-self._vocab_size // 32)
        for token in tokens:
            words[token // 32] |= 1 << token % 32
        return words


def _source(sampling: Sampling) -> tuple[object, ...]:
    return (
        sampling.logit_bias,
        sampling.stop,
        sampling.stop_token_ids,
        sampling.allowed_token_ids,
        sampling.include_stop_str_in_output,
        sampling.ignore_eos,
        sampling.skip_special_tokens,
    )


def _bias(values: dict[int, float]) -> Bias | None:
    return Bias(array("i", values), array("f", values.values())) if values else None
