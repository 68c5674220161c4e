"""LoRA adapters."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Adapter:
    """One that is loaded. Another may later take its name, but never its digest."""

    name: str
    id: int  # positive
    digest: str  # of its weights and settings
