"""int8 and int4: smaller, close to the 16-bit model, and as exact as it is."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from saltern import LLM, SamplingParams
from tests.backends.driving import load, random_tokens, run_alone
from tests.models.reference import mean_kl, saltern_logprobs
from tests.models.test_smollm2 import PROSE


def test_each_precision_has_its_own_fingerprint_and_error(awkward):
    fingerprints, logprobs = set(), {}
    for quantization in ("none", "int8", "int4"):
        with load(awkward, quantization=quantization) as runner:
            fingerprints.add(runner.fingerprint)
            prompts = (random_tokens(20, seed) for seed in range(20))
            logprobs[quantization] = np.array([run_alone(runner, tokens) for tokens in prompts])
    assert len(fingerprints) == 3
    assert 0 < mean_kl(logprobs["none"], logprobs["int8"]) < 0.005
    assert 0.005 < mean_kl(logprobs["none"], logprobs["int4"]) < 0.5


def test_smollm2_stays_close_to_its_16_bit_self(smol):
    tokens = AutoTokenizer.from_pretrained(smol).encode(PROSE)
    whole = saltern_logprobs(smol, tokens)
    assert mean_kl(whole, saltern_logprobs(smol, tokens, quantization="int8")) < 0.004
    assert mean_kl(whole, saltern_logprobs(smol, tokens, quantization="int4")) < 0.2


@pytest.mark.parametrize(("quantization", "bits"), [("int8", 8.6), ("int4", 5.2)])
def test_a_quantized_model_is_small_and_answers(smol, quantization, bits):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(str(smol), quantization=quantization) as llm:
        (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=12))
        assert 8 * llm.served.info.weight_bytes / 134_515_008 < bits
    assert "Paris" in result.outputs[0].text
