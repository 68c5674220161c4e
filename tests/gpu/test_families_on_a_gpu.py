import random

import pytest

from tests.gpu.devices import VOCAB, needs_gpu
from tests.models.families import FAMILIES, make_family


@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(family, tmp_path):
    from tests.models import reference

    folder = make_family(family, tmp_path, vocab_size=VOCAB, dtype="float32")
    tokens = random.Random(0).choices(range(VOCAB), k=300)
    ours = reference.saltern_logprobs(folder, tokens, "torch", device="cuda")
    truth = reference.reference_logprobs(folder, tokens)
    assert reference.mean_kl(truth, ours) < reference.MAX_MEAN_KL
