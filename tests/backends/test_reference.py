"""Each tier against transformers. It stands apart so that the sanitizers need not import torch."""

from tests.backends.driving import load, random_tokens, run_alone
from tests.models.reference import MAX_MEAN_KL, mean_kl, reference_logprobs


def test_each_tier_matches_transformers(awkward, tier):
    tokens = random_tokens(700, seed=1)
    expected = reference_logprobs(awkward, tokens.tolist())[-1]
    with load(awkward) as runner:
        assert mean_kl(expected, run_alone(runner, tokens)) < MAX_MEAN_KL
