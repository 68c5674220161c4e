"""Next-token distributions from saltern and from transformers in float32, to compare."""

import json
from array import array
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from saltern.backends.cpu.backend import CpuBackend
from saltern.backends.runner import Capacity, Slice
from saltern.contracts.progress import no_progress
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_model

MAX_MEAN_KL = 0.001
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
_BLOCK_SIZE = 16
_CHUNK = 100  # so that later chunks read the cache, and begin inside a block


def saltern_logprobs(folder: Path, tokens: Sequence[int], **options: str) -> np.ndarray:
    """The whole distribution after each token."""
    model = build_model(open_checkpoint(folder))
    blocks = array("i", range(-(-len(tokens) // _BLOCK_SIZE)))
    capacity = Capacity(
        max_model_len=len(tokens),
        max_slices=1,
        max_rows=_CHUNK,
        max_wanted=_CHUNK,
        block_size=_BLOCK_SIZE,
        blocks=len(blocks),
    )
    logits = []
    with closing(CpuBackend(model, **options).load(capacity, no_progress)) as runner:
        for start in range(0, len(tokens), _CHUNK):
            stop = min(start + _CHUNK, len(tokens))
            runner.forward([Slice(array("i", tokens), blocks, start, stop, stop - start)])
            logits += map(runner.logits, range(stop - start))
    return torch.from_numpy(np.array(logits)).double().log_softmax(-1).numpy()


def reference_logprobs(folder: Path, tokens: Sequence[int]) -> np.ndarray:
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",  # the others ignore soft caps
    )
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].double().log_softmax(-1).numpy()


def mean_kl(reference: np.ndarray, other: np.ndarray) -> float:
    """KL(reference || other) in nats, averaged over positions."""
    return float((np.exp(reference) * (reference - other)).sum(-1).mean())


def edit_config(folder: Path, *, remove: Sequence[str] = (), **values: object) -> None:
    path = folder / "config.json"
    config = {key: old for key, old in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(config | values))
