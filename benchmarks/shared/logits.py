"""Every position's logits for some windows of tokens, from each program whose quality is judged."""

import subprocess
from array import array
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import numpy.typing as npt

from benchmarks.peers import llama_cpp
from saltern.backends.runner import BLOCK_MULTIPLE, Backend, Capacity, Slice
from saltern.contracts.progress import no_progress
from saltern.launch.commands.bench.timing import BenchError

Windows = npt.NDArray[np.int32]  # [windows, positions]
Logits = npt.NDArray[np.float32]  # [positions, vocabulary], for one window


def reference_logits(
    folder: Path, windows: Windows, threads: int, dtype: str = "float32", device: str = "cpu"
) -> Iterator[Logits]:
    """The checkpoint's own weights, by default in float32, by code that neither side shares."""
    import torch  # slow to import, and not needed once its results are cached
    import transformers

    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",  # the others ignore soft caps
    ).to(device)
    for window in windows:
        with torch.inference_mode():
            tokens = torch.tensor([window.tolist()], device=device)
            logits = model(tokens, use_cache=False).logits[0]
        yield logits.float().cpu().numpy()


def saltern_logits(backend: Backend, windows: Windows) -> Iterator[Logits]:
    length = windows.shape[1]
    blocks = array("i", range(-(-length // BLOCK_MULTIPLE)))
    capacity = Capacity(
        max_model_len=length,
        max_slices=1,
        max_rows=length,
        max_wanted=length,
        block_size=BLOCK_MULTIPLE,
        blocks=len(blocks),
        window_blocks=len(blocks),
    )
    recent = array("i", range(len(blocks), 2 * len(blocks)))
    with closing(backend.load(capacity, no_progress)) as runner:
        for window in windows:
            runner.forward([Slice(array("i", window.tolist()), blocks, 0, length, length, recent)])
            yield np.stack([runner.logits(row) for row in range(length)])


def llama_logits(file: Path, windows: Windows, threads: int) -> Iterator[Logits]:
    """With llama.cpp's default settings, so its rounding of activations counts as ours does."""
    command = [str(llama_cpp.logits_program()), str(file), str(threads), str(windows.shape[1])]
    done = subprocess.run(command, input=windows.tobytes(), stdout=subprocess.PIPE)
    if done.returncode:
        raise BenchError(f"llama.cpp ended with status {done.returncode} on {file}")
    yield from np.frombuffer(done.stdout, np.float32).reshape(*windows.shape, -1)
