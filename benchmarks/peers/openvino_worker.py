"""Runs in OpenVINO's environment: takes a job per line, and answers with a line of results.

The clock covers only `generate`, so OpenVINO pays nothing for HTTP or for text.
"""

import json
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai


def main(folder: str, threads: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 2  # GiB
    scheduler.enable_prefix_caching = True
    properties = {"INFERENCE_NUM_THREADS": int(threads)}
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
    for job in map(json.loads, sys.stdin):
        config = genai.GenerationConfig(
            max_new_tokens=job["new_tokens"],
            ignore_eos=True,
            do_sample=job["n"] > 1,
            num_return_sequences=job["n"],
        )
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in job["prompts"]]
        started = time.perf_counter()
        results = pipeline.generate(prompts, [config] * len(prompts))
        wall_s = time.perf_counter() - started
        tokens = sum(len(choice) for result in results for choice in result.m_generation_ids)
        print(json.dumps({"wall_s": wall_s, "tokens": tokens}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
