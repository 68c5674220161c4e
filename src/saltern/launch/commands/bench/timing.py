"""Times a workload on any server with a streaming /v1/completions, and checks its work."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from saltern.contracts.errors import SalternError
from saltern.launch.commands.api_client import Target, streaming
from saltern.launch.commands.bench.workloads import Workload


class BenchError(SalternError):
    """A timing that cannot count, such as that of a server which did other work than was asked."""


@dataclass(frozen=True, slots=True, order=True)
class Timing:
    wall_s: float
    first_token_s: float  # the median over the requests


def time_workload(target: Target, workload: Workload) -> Timing:
    prompts = workload.draw_prompts()
    with ThreadPoolExecutor(workload.requests) as clients:
        started = time.perf_counter()
        replies = [clients.submit(_complete, target, workload, prompt) for prompt in prompts]
        waits = [reply.result() - started for reply in replies]
        return Timing(time.perf_counter() - started, statistics.median(waits))


def _complete(target: Target, workload: Workload, prompt: list[int]) -> float:
    """Stream one request to its end. Return the clock's reading at its first token."""
    body = {
        "prompt": prompt,
        "n": workload.n,
        "max_tokens": workload.new_tokens,
        "ignore_eos": True,
        "temperature": 1 if workload.n > 1 else 0,  # greedy choices would be copies
    }
    first_token_at = None
    # A total for the request has the key None. llama-server gives a usage for each choice instead.
    usages: dict[int | None, dict[str, int]] = {}
    with streaming(target, "/v1/completions", body) as events:
        for event in events:
            choices = event.get("choices")
            if choices and first_token_at is None:
                first_token_at = time.perf_counter()
            if event.get("usage"):
                usages[choices[0]["index"] if choices else None] = event["usage"]
        if first_token_at is None or not usages:
            raise BenchError("the stream ended without tokens or without usage")
        _check_usage([usages[None]] if None in usages else list(usages.values()), workload)
    return first_token_at


def _check_usage(usages: list[dict[str, int]], workload: Workload) -> None:
    read = min(usage["prompt_tokens"] for usage in usages)
    written = sum(usage["completion_tokens"] for usage in usages)
    wanted = workload.n * workload.new_tokens
    if (read, written) != (workload.prompt_tokens, wanted):
        raise BenchError(
            f"asked for {workload.prompt_tokens} prompt and {wanted} new tokens, "
            f"but the server's usage shows {read} and {written}"
        )
