"""The tables that the lists in a request's sampling settings become."""

from __future__ import annotations

import math
from array import array

from saltern.backends.runner import Bias
from saltern.contracts.request import Sampling
from saltern.engine.stops import StopRules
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
        self.every_token_ends = len(bans) == len(vocabulary.pieces)

    def serve(self, sampling: Sampling) -> bool:
        """Tell whether these settings would build the same tables. Quick for the same tuples."""
        return _source(sampling) == self._source


def _source(sampling: Sampling) -> tuple[object, ...]:
    return (
        sampling.logit_bias,
        sampling.stop,
        sampling.stop_token_ids,
        sampling.include_stop_str_in_output,
        sampling.ignore_eos,
        sampling.skip_special_tokens,
    )


def _bias(values: dict[int, float]) -> Bias | None:
    return Bias(array("i", values), array("f", values.values())) if values else None
