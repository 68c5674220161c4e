"""The checks of `benchmarks.gpu`: answers against transformers, and bits against themselves."""

import os
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.shared.logits import Logits, reference_logits, saltern_logits
from saltern import LLM, RequestOutput, SamplingParams
from saltern.backends.choice import decoder_backend
from saltern.contracts.options import EngineOptions
from saltern.formats.checkpoint import open_checkpoint
from saltern.models.registry import build_model

CONTEXT = 512
_MOST_KL = 0.001
_PROSE = Path(__file__).parents[2] / "docs/architecture.md"
_NEW_TOKENS = 20


@dataclass(frozen=True, slots=True)
class Subject:
    folder: Path
    device: str
    threads: int

    @property
    def options(self) -> dict[str, Any]:
        return {"backend": "torch", "device": self.device, "threads": self.threads}


@dataclass(frozen=True, slots=True)
class Finding:
    subject: str
    result: str
    passed: bool | None = None  # None for a measurement


def check_answers(subject: Subject) -> Iterator[Finding]:
    """16-bit activations cost every program some KL, so transformers' own cost is allowed too."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    folder, threads = subject.folder, subject.threads
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(_PROSE.read_text()[:4000]).input_ids
    windows = np.array([tokens[: CONTEXT // 2]], np.int32)
    truth = list(reference_logits(folder, windows, threads))
    theirs = _mean_kl(truth, reference_logits(folder, windows, threads, "auto", subject.device))
    torch.cuda.empty_cache()
    model = build_model(open_checkpoint(folder), CONTEXT)
    backend = decoder_backend(model, EngineOptions(**subject.options))
    ours = _mean_kl(truth, saltern_logits(backend, windows))
    result = f"{ours:.2g} (transformers in the checkpoint's type: {theirs:.2g})"
    yield Finding("mean KL from transformers in float32", result, ours < max(_MOST_KL, theirs))


def _mean_kl(truth: Iterable[Logits], other: Iterable[Logits]) -> float:
    import torch

    p, q = (torch.from_numpy(np.stack([*each])).double().log_softmax(-1) for each in (truth, other))
    return float((p.exp() * (p - q)).sum(-1).mean())


def check_exactness(subject: Subject) -> Iterator[Finding]:
    """Every setting must give the tokens and logprob bits of each request alone, run plainly."""
    prompts, params = _requests()
    options = subject.options
    options.update(max_model_len=CONTEXT, speculative="none")
    with (
        patch.dict(os.environ, SALTERN_CUDA_EAGER="1"),
        LLM(subject.folder, **options, enable_prefix_caching=False) as llm,
    ):
        alone = [llm.generate(*request)[0] for request in zip(prompts, params, strict=True)]
        whole = [each.prompt_token_ids + each.outputs[0].token_ids for each in alone]
        scored = llm.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=2))
        block_bytes = llm.served.info.kv_cache_bytes // llm.get_kv_cache_capacity()["maxNumBlocks"]
    same = [
        (again.prompt_logprobs or [])[-_NEW_TOKENS:] == each.outputs[0].logprobs
        for each, again in zip(alone, scored, strict=True)
    ]
    yield _counted("the output scored as a prompt", same)

    def compare(name: str, outputs: list[RequestOutput]) -> Finding:
        return _counted(name, [_bits(a) == _bits(b) for a, b in zip(alone, outputs, strict=True)])

    with LLM(subject.folder, **options) as llm:
        yield compare("in one batch", llm.generate(prompts, params))
        cached = [llm.generate(*request)[0] for request in zip(prompts, params, strict=True)]
        yield compare("alone, from the prefix cache", cached)
    options |= {"max_num_batched_tokens": 33, "max_num_seqs": 5, "speculative": "ngram"}
    options |= {"max_model_len": CONTEXT - 192, "kv_cache_size": 24 * block_bytes}
    with LLM(subject.folder, **options) as llm:
        yield compare("in chunks, with drafts, in a small pool", llm.generate(prompts, params))


def _requests() -> tuple[list[list[int]], list[SamplingParams]]:
    """Lengths on both sides of a block and of attention's span, with each kind of draw."""
    pick = random.Random(0)
    stem = pick.choices(range(1000, 30000), k=300)
    prompts = [stem[:length] for length in (1, 15, 47, 250, 290)] + [stem[50:54] * 12]
    kinds: list[dict[str, Any]] = [
        {"temperature": 0},
        {"temperature": 1, "n": 3},
        {"temperature": 0.8, "top_p": 0.9},
        {"temperature": 1, "top_k": 40, "min_p": 0.02},
        {"temperature": 0.7, "repetition_penalty": 1.2, "presence_penalty": 0.5},
        {"temperature": 0, "logit_bias": {stem[50]: 100}},  # repeats, so that drafts are made
    ]
    common: dict[str, Any] = {"max_tokens": _NEW_TOKENS, "ignore_eos": True, "logprobs": 2}
    return prompts, [SamplingParams(seed=i, **common, **kind) for i, kind in enumerate(kinds)]


def _bits(output: RequestOutput) -> object:
    return [(each.token_ids, each.logprobs) for each in output.outputs]


def _counted(name: str, same: list[bool]) -> Finding:
    return Finding(name, f"{sum(same)} of {len(same)} requests kept their bits", all(same))
