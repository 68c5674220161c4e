"""The standard workloads, by which saltern and its peers are timed."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

_PLAIN_TOKENS = range(1000, 30000)  # in common vocabularies, neither special nor single bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    requests: int = 1  # all sent at once
    prompt_tokens: int  # in each request, the shared ones included
    shared_tokens: int = 0
    n: int = 1
    new_tokens: int  # in each choice

    def draw_prompts(self) -> list[list[int]]:
        """New tokens on every call, so that a cache helps only with the shared prefix."""
        source = random.Random()
        shared = source.choices(_PLAIN_TOKENS, k=self.shared_tokens)
        rest = self.prompt_tokens - self.shared_tokens
        return [[*shared, *source.choices(_PLAIN_TOKENS, k=rest)] for _ in range(self.requests)]


WORKLOADS: Mapping[str, Workload] = MappingProxyType(
    {
        "single": Workload(prompt_tokens=32, new_tokens=128),
        "prefill": Workload(prompt_tokens=1024, new_tokens=1),
        "batch": Workload(requests=16, prompt_tokens=128, new_tokens=128),
        "shared": Workload(requests=8, prompt_tokens=1040, shared_tokens=1024, new_tokens=64),
        "n8": Workload(prompt_tokens=512, n=8, new_tokens=64),
    }
)

WARM_UP = Workload(requests=2, prompt_tokens=16, new_tokens=4)
"""Pages in the weights and starts the threads, before anything is timed."""
