"""saltern: a fast, exact LLM inference server."""

import importlib
from typing import TYPE_CHECKING

# Each name is imported on first use, so that `saltern --help` loads nothing heavy.
_HOMES = {
    "CompletionOutput": "saltern.frontends.outputs",
    "Delta": "saltern.contracts.request",
    "EncodeLimits": "saltern.contracts.encoding",
    "EngineClient": "saltern.contracts.client",
    "EngineError": "saltern.contracts.errors",
    "Grammar": "saltern.contracts.request",
    "Health": "saltern.contracts.client",
    "InvalidOption": "saltern.contracts.errors",
    "InvalidRequest": "saltern.contracts.errors",
    "LLM": "saltern.launch.library.llm",
    "Load": "saltern.contracts.client",
    "Logprob": "saltern.frontends.outputs",
    "ModelError": "saltern.contracts.errors",
    "Overloaded": "saltern.contracts.errors",
    "PromptReport": "saltern.contracts.request",
    "Request": "saltern.contracts.request",
    "RequestOutput": "saltern.frontends.outputs",
    "ResourceGovernor": "saltern.launch.library.governor",
    "Router": "saltern.launch.library.router",
    "SalternError": "saltern.contracts.errors",
    "Sampling": "saltern.contracts.request",
    "SamplingParams": "saltern.contracts.sampling",
    "Segment": "saltern.text.speech.transcript",
    "SpecDecCounters": "saltern.contracts.request",
    "StructuredOutputs": "saltern.contracts.grammar.structured",
    "Tenant": "saltern.contracts.tenancy",
    "TokenScore": "saltern.contracts.request",
    "Transcript": "saltern.text.speech.transcript",
}

__all__ = [
    "LLM",
    "CompletionOutput",
    "Delta",
    "EncodeLimits",
    "EngineClient",
    "EngineError",
    "Grammar",
    "Health",
    "InvalidOption",
    "InvalidRequest",
    "Load",
    "Logprob",
    "ModelError",
    "Overloaded",
    "PromptReport",
    "Request",
    "RequestOutput",
    "ResourceGovernor",
    "Router",
    "SalternError",
    "Sampling",
    "SamplingParams",
    "Segment",
    "SpecDecCounters",
    "StructuredOutputs",
    "Tenant",
    "TokenScore",
    "Transcript",
    "__version__",
]

if TYPE_CHECKING:
    from saltern.contracts.client import EngineClient, Health, Load
    from saltern.contracts.encoding import EncodeLimits
    from saltern.contracts.errors import (
        EngineError,
        InvalidOption,
        InvalidRequest,
        ModelError,
        Overloaded,
        SalternError,
    )
    from saltern.contracts.grammar.structured import StructuredOutputs
    from saltern.contracts.request import (
        Delta,
        Grammar,
        PromptReport,
        Request,
        Sampling,
        SpecDecCounters,
        TokenScore,
    )
    from saltern.contracts.sampling import SamplingParams
    from saltern.contracts.tenancy import Tenant
    from saltern.frontends.outputs import CompletionOutput, Logprob, RequestOutput
    from saltern.launch.library.governor import ResourceGovernor
    from saltern.launch.library.llm import LLM
    from saltern.launch.library.router import Router
    from saltern.text.speech.transcript import Segment, Transcript

    __version__: str
else:

    def __getattr__(name):
        if name == "__version__":  # slow enough to matter to a restarting engine
            return importlib.import_module("importlib.metadata").version("saltern")
        if name not in _HOMES:
            raise AttributeError(f"module 'saltern' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__():
        return __all__
