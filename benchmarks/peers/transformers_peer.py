"""transformers' batched `generate`, in a worker. The clock covers only that call."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from benchmarks.peers.piped import piped
from saltern.formats.hub import find_model
from saltern.launch.commands.bench.workloads import Workload

DTYPES = ("float32", "bfloat16", "float16")


def timer(
    model: str, *, dtype: str, threads: int, device: str = "cpu"
) -> AbstractContextManager[Callable[[Workload], float]]:
    settings = (str(find_model(model)), dtype, str(threads), device)
    return piped("transformers", [sys.executable, "-m", __name__, *settings])


def _work(folder: str, dtype: str, threads: str, device: str) -> None:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(int(threads))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # so no token ends it
    for job in map(json.loads, sys.stdin):
        prompts = torch.tensor(job["prompts"], device=device)
        started = time.perf_counter()
        with torch.inference_mode():
            tokens = model.generate(
                prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=job["new_tokens"],
                do_sample=job["n"] > 1,
                num_return_sequences=job["n"],
            ).cpu()
        wall_s, made = time.perf_counter() - started, tokens[:, prompts.shape[1] :].numel()
        print(json.dumps({"wall_s": wall_s, "tokens": made}), flush=True)


if __name__ == "__main__":
    _work(*sys.argv[1:])
