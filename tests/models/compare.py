"""`python -m tests.models.compare MODEL BACKEND...` compares real weights with transformers."""

import sys

from transformers import AutoTokenizer

from saltern.formats.hub import find_model
from tests.models.reference import MAX_MEAN_KL, mean_kl, reference_logprobs, saltern_logprobs
from tests.models.test_smollm2 import PROSE


def main(model: str, *backends: str) -> bool:
    folder = find_model(model)
    tokens = AutoTokenizer.from_pretrained(folder).encode(PROSE)[:200]
    expected, agrees = reference_logprobs(folder, tokens), True
    for backend in backends or ["native"]:
        divergence = mean_kl(expected, saltern_logprobs(folder, tokens, backend))
        print(f"{model} on {backend}: mean KL {divergence:.1e} over {len(tokens)} tokens")
        agrees &= divergence < MAX_MEAN_KL
    return agrees


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
