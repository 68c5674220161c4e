"""Next-token distributions from saltern and from transformers in float32, to compare."""

import json
import shutil
from array import array
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from saltern.backends.cpu.backend import CpuBackend
from saltern.backends.runner import Capacity, Embedded, Slice
from saltern.backends.torch.backend import TorchBackend
from saltern.contracts.media import Tile
from saltern.contracts.progress import no_progress
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.lora import read_lora
from saltern.models.registry import build_model
from tests.backends.driving import encode_tile, within

MAX_MEAN_KL = 0.001
# Some CPUs round activations to BF16, which a random router's near ties or a large adapter magnify.
MAX_BF16_KL = 0.005
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
_BLOCK_SIZE = 16
_CHUNK = 100  # so that later chunks read the cache, and begin inside a block
BACKENDS = {"native": CpuBackend, "torch": TorchBackend}


def saltern_logprobs(
    folder: Path,
    tokens: Sequence[int],
    backend: str = "native",
    *,
    tiles: Sequence[Tile] = (),
    adapter: Path | None = None,
    **options: str | int,
) -> np.ndarray:
    """The whole distribution after each token, in a context of just that length."""
    loader = BACKENDS[backend](build_model(open_checkpoint(folder), len(tokens)), **options)
    count, window = -(-len(tokens) // _BLOCK_SIZE), loader.footprint.window
    blocks = array("i", range(count))
    window_blocks = array("i", range(count, 2 * count)) if window else None
    capacity = Capacity(
        max_model_len=len(tokens),
        max_slices=1,
        max_rows=_CHUNK,
        max_wanted=_CHUNK,
        block_size=_BLOCK_SIZE,
        blocks=count,
        window_blocks=count if window else 0,
        window=window,
    )
    logits = []
    with closing(loader.load(capacity, no_progress)) as runner:
        embedded = [Embedded(tile.start, encode_tile(runner, tile.data)) for tile in tiles]
        if adapter:
            runner.load_adapter(1, read_lora(adapter, open_checkpoint(folder)))
        for start in range(0, len(tokens), _CHUNK):
            stop = min(start + _CHUNK, len(tokens))
            piece = Slice(array("i", tokens), blocks, start, stop, stop - start, window_blocks)
            piece.embedded, piece.adapter = within(embedded, start, stop), 1 if adapter else 0
            runner.forward([piece])
            logits += map(runner.logits, range(stop - start))
    return torch.from_numpy(np.array(logits)).double().log_softmax(-1).numpy()


def reference_logprobs(folder: Path, tokens: Sequence[int]) -> np.ndarray:
    if "quantization_config" in json.loads((folder / "config.json").read_text()):
        with TemporaryDirectory() as plain:
            return reference_logprobs(_dequantized(folder, Path(plain)), tokens)
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",  # the others ignore soft caps
    )
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].double().log_softmax(-1).numpy()


def _dequantized(folder: Path, target: Path) -> Path:
    """By transformers' own reading of MXFP4. Its loader would also need accelerate."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        parts = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        tensors[name] = convert_moe_packed_tensors(*parts)
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    shutil.copy(folder / "config.json", target)
    edit_config(target, remove=["quantization_config"])
    return target


def mean_kl(reference: np.ndarray, other: np.ndarray) -> float:
    """KL(reference || other) in nats, averaged over positions."""
    return float((np.exp(reference) * (reference - other)).sum(-1).mean())


def edit_config(folder: Path, *, remove: Sequence[str] = (), **values: object) -> None:
    path = folder / "config.json"
    config = {key: old for key, old in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(config | values))
