"""Seeded requests and engines for the property tests."""

from dataclasses import replace

from saltern.contracts.tenancy import Tenant
from tests.engine.rig import EOS, make_prompt, make_request

CONTEXT = 128
TENANTS = (None, Tenant("a"), Tenant("b", max_requests=1), Tenant("c", 2, max_cache_share=0.25))


def random_request(pick):
    stem = make_prompt(100, seed=pick.randrange(3))[: pick.choice([0, 16, 32, 47, 64, 90])]
    prompt = stem + make_prompt(pick.choice([0, 1, 5, 16]), seed=pick.randrange(3)) or (7,)
    max_tokens = min(pick.choice([0, 1, 6, 20, 40]), CONTEXT + 1 - len(prompt))
    return make_request(
        prompt,
        n=pick.choice([1, 1, 1, 2, 5]),
        salt=pick.choice([None, None, "a"]),
        max_tokens=max_tokens,
        min_tokens=pick.choice([0, max_tokens // 2]),
        seed=pick.getrandbits(64),
        temperature=pick.choice([0.0, 0.7, 1.0]),
        top_k=pick.choice([0, 0, 5]),
        top_p=pick.choice([1.0, 1.0, 1.0, 0.5]),
        min_p=pick.choice([0.0, 0.2]),
        presence_penalty=pick.choice([0.0, 1.0]),
        frequency_penalty=pick.choice([0.0, -0.5]),
        repetition_penalty=pick.choice([1.0, 1.3]),
        logit_bias=pick.choice([(), ((2, 9.0), (300, 8.0))]),
        ignore_eos=pick.random() < 0.5,
        stop=pick.choice([(), ("ing ", "s t")]),
        logprobs=pick.choice([0, 3]),
        prompt_logprobs=pick.choice([None, None, None, 1]),
    )


def repetitive_request(pick):
    """It keeps to a few tokens, so that some guesses are right and some are wrong."""
    request = random_request(pick)
    few = [(token, pick.choice([40.0, 42.0])) for token in pick.sample(range(300, 306), 3)]
    room = CONTEXT + 1 - len(request.prompt)
    max_tokens = min(pick.choice([30, 60, room]), room)
    sampling = replace(
        request.sampling,
        max_tokens=max_tokens,
        min_tokens=pick.choice([0, max_tokens // 2]),
        logit_bias=(*few, (EOS, pick.choice([0.0, 40.0]))),
    )
    return replace(request, sampling=sampling)


def random_rig(make_rig, pick, *, budgets, **options):
    block_size = pick.choice([16, 16, 32, 64])
    return make_rig(
        block_size=block_size,
        blocks=CONTEXT // block_size + pick.choice([0, 1, 4, 40]),
        max_model_len=CONTEXT,
        max_num_batched_tokens=pick.choice(budgets),
        max_num_seqs=pick.choice([1, 3, 8, 64]),
        enable_prefix_caching=pick.random() < 0.75,
        threads=pick.choice([1, 2, 3]),
        **options,
    )
