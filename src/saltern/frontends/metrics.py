"""An engine's statistics under Prometheus names. Those that vLLM has differ only in their prefix.

Nothing is counted here, so every frontend gives the same figures.
"""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from saltern.contracts.monitor import EngineMonitor, Histogram, Processes, Statistics

_PREFIX = "saltern_"
_LABEL = "model_name"


class EngineCollector(Collector):
    def __init__(self, monitor: EngineMonitor, model_name: str) -> None:
        self._monitor = monitor
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        totals, processes = self._monitor.statistics(), self._monitor.processes()
        labels = [self._model_name]

        for name, value, about in _gauges(totals, processes):
            gauge = GaugeMetricFamily(_PREFIX + name, about, labels=[_LABEL])
            gauge.add_metric(labels, value)
            yield gauge

        for name, value, about in _counters(totals, processes):
            counter = CounterMetricFamily(_PREFIX + name, about, labels=[_LABEL])
            counter.add_metric(labels, value)
            yield counter

        endings = CounterMetricFamily(
            _PREFIX + "request_success",
            "Choices that finished (stop, length), and requests that did not (abort, error).",
            labels=[_LABEL, "finished_reason"],
        )
        endings.add_metric([*labels, "stop"], totals.stopped_choices)
        endings.add_metric([*labels, "length"], totals.length_choices)
        endings.add_metric([*labels, "abort"], totals.aborted_requests)
        endings.add_metric([*labels, "error"], totals.failed_requests)
        yield endings

        for name, values, about in _histograms(totals):
            histogram = HistogramMetricFamily(_PREFIX + name, about, labels=[_LABEL])
            bounds = [*map(floatToGoString, values.bounds), "+Inf"]
            buckets = list(zip(bounds, accumulate(values.counts), strict=True))
            histogram.add_metric(labels, buckets, values.total)
            yield histogram


def _gauges(totals: Statistics, processes: Processes) -> list[tuple[str, float, str]]:
    load = totals.load
    usage = load.used_kv_blocks / max(load.total_kv_blocks, 1)
    return [
        ("num_requests_running", load.running_requests, "Requests being computed."),
        ("num_requests_waiting", load.queued_requests, "Requests in the queue."),
        ("kv_cache_usage_perc", usage, "The share of KV blocks held by live requests, 0 to 1."),
        ("kv_cache_blocks", load.total_kv_blocks, "KV blocks in all."),
        ("kv_cache_cached_blocks", load.cached_kv_blocks, "KV blocks kept only for their prefix."),
        ("engine_up", int(processes.phase == "ready"), "1 unless the engine is down or stuck."),
    ]


def _counters(totals: Statistics, processes: Processes) -> list[tuple[str, float, str]]:
    return [
        ("prompt_tokens", totals.prompt_tokens, "Prompt tokens, cached ones included."),
        ("generation_tokens", totals.output_tokens, "Generated tokens."),
        ("prefix_cache_queries", totals.prompt_tokens, "Prompt tokens, cached or not."),
        ("prefix_cache_hits", totals.cached_prompt_tokens, "Prompt tokens found in the cache."),
        ("num_preemptions", totals.preemptions, "Times that a sequence lost its KV blocks."),
        ("spec_decode_num_drafts", totals.drafts, "Times that a sequence guessed ahead."),
        ("spec_decode_num_draft_tokens", totals.drafted_tokens, "Guessed tokens."),
        ("spec_decode_num_accepted_tokens", totals.accepted_tokens, "Guessed tokens kept."),
        ("requests_refused", totals.refused_requests, "Requests that found the queue full."),
        ("requests_resumed", totals.resumed_requests, "Requests carried over a restart."),
        ("engine_restarts", processes.engine_restarts, "Restarts of the engine."),
    ]


def _histograms(totals: Statistics) -> list[tuple[str, Histogram, str]]:
    return [
        ("request_queue_time_seconds", totals.queue_time_s, "Wait for a request's first step."),
        ("time_to_first_token_seconds", totals.first_token_time_s, "Wait for its first token."),
        ("inter_token_latency_seconds", totals.inter_token_time_s, "Time per later token."),
        ("e2e_request_latency_seconds", totals.request_time_s, "Time for a whole request."),
        ("request_prompt_tokens", totals.prompt_length, "Prompt tokens per request."),
        ("request_generation_tokens", totals.output_length, "Tokens per finished choice."),
        ("iteration_tokens", totals.step_tokens, "Tokens computed per step."),
    ]
