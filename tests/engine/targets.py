"""The backends and models that the engine's tests run on.

A test runs on the native backend and the tiny Llama. Marked `parity`, it runs on the torch backend
too, and `parity(*FAMILIES)` adds those models on both. The added cases need `--all-backends`,
except that `always(*families)` keeps a test's first case on torch for each of those.
"""

import math
from dataclasses import dataclass

import pytest

from saltern.backends.choice import decoder_backend
from saltern.contracts.options import EngineOptions
from saltern.contracts.request import TokenScore

FAMILIES = ("gemma3", "mixtral", "gpt_oss_mxfp4")  # windows, experts, and both
TOLERANCE = 0.01  # nats


@dataclass(frozen=True)
class Target:
    backend: str = "native"
    family: str = "llama"

    def __str__(self):
        return f"{self.backend}-{self.family}"


USUAL = Target()


def make_backend(name, model, threads=1):
    """torch's idle threads spin, which is too slow on a busy machine. Its own tests vary them."""
    threads = threads if name == "native" else 1
    return decoder_backend(model, EngineOptions(backend=name, device="cpu", threads=threads))


def targets_of(definition):
    families = {family for mark in definition.iter_markers("parity") for family in mark.args}
    added = [Target(name, family) for family in sorted(families) for name in ("native", "torch")]
    return [USUAL, Target("torch"), *added] if definition.get_closest_marker("parity") else []


def left_out(items):
    """All the added cases but the first of each `always` test on each of its torch targets."""
    seen = set()
    for item in items:
        target = item.callspec.params.get("target", USUAL) if hasattr(item, "callspec") else USUAL
        if target == USUAL:
            continue
        always = item.get_closest_marker("always")
        wanted = always and target.backend == "torch" and target.family in always.args
        if not wanted or (item.function, target) in seen:
            yield item
        seen.add((item.function, target))


def compare_as_promised(backend, patch: pytest.MonkeyPatch):
    """Where a backend does not promise equal bits, ask for equal tokens and close logprobs."""

    def close(one, other):
        near = math.isclose(one.logprob, other.logprob, abs_tol=TOLERANCE)
        return near and (one.token, len(one.top)) == (other.token, len(other.top))

    if backend.footprint.backend == "torch" and not backend.footprint.exact:
        patch.setattr(TokenScore, "__eq__", close)
        patch.setattr("tests.engine.rig.bits", lambda scores: list(scores or ()))
    return backend
