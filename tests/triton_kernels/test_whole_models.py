"""Small random models run from end to end on the Triton kernels."""

import random
from array import array
from contextlib import closing

import numpy as np
import pytest
import torch

from saltern.backends.runner import Capacity, Slice
from saltern.backends.torch.backend import TorchBackend
from saltern.backends.torch.triton.kernels import TritonKernels
from saltern.contracts.progress import no_progress
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_model
from tests.models.families import WINDOW, make_family
from tests.models.reference import MAX_MEAN_KL, mean_kl, reference_logprobs
from tests.triton_kernels.comparing import BF16, F16, F32

LENGTH = WINDOW + 8


@pytest.mark.parametrize(
    ("family", "dtype", "layers"),
    [("gemma3", BF16, 2), ("gpt_oss_mxfp4", F32, 2), ("qwen3_moe", F16, 1), ("gpt2", BF16, 2)],
)
def test_a_family_matches_transformers_and_decodes_with_the_same_bits(
    device, tmp_path, family, dtype, layers
):
    folder = make_family(family, tmp_path, vocab_size=101, num_hidden_layers=layers)
    tokens = array("i", random.Random(0).choices(range(101), k=LENGTH))
    model = build_model(open_checkpoint(folder), LENGTH)
    backend = TorchBackend(model, device=device.type, threads=1, kernels=TritonKernels(dtype))
    window = backend.footprint.window
    capacity = Capacity(
        max_model_len=LENGTH,
        max_slices=1,
        max_rows=LENGTH,
        max_wanted=LENGTH,
        block_size=16,
        blocks=3,
        window_blocks=3 if window else 0,
        window=window,
    )
    blocks, window_blocks = array("i", [2, 0, 1]), array("i", [4, 5, 3])

    with closing(backend.load(capacity, no_progress)) as runner:
        runner.forward([Slice(tokens, blocks, 0, LENGTH, LENGTH, window_blocks)])
        logits = np.array([runner.logits(row) for row in range(LENGTH)])
        runner.forward([Slice(tokens, blocks, LENGTH - 1, LENGTH, 1, window_blocks)])
        decoded = runner.logits(0)

    logprobs = torch.from_numpy(logits).double().log_softmax(-1).numpy()
    assert mean_kl(reference_logprobs(folder, tokens), logprobs) < MAX_MEAN_KL
    assert decoded.tobytes() == logits[-1].tobytes()
