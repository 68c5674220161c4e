"""An engine's statistics under Prometheus names. Those that vLLM has differ only in their prefix.

Nothing is counted here, so every frontend gives the same figures.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

from prometheus_client.metrics_core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from saltern.contracts.adapters import Listing
from saltern.contracts.state.monitor import (
    EngineMonitor,
    Histogram,
    Processes,
    Statistics,
    TenantStatistics,
)

_PREFIX = "saltern_"
_LABEL = "model_name"

_TenantTable = list[tuple[str, Callable[[TenantStatistics], int], str]]
_TENANT_GAUGES: _TenantTable = [
    ("num_requests_running", lambda t: t.running_requests, "Requests being computed."),
    (
        "num_requests_waiting",
        lambda t: max(0, t.open_requests - t.running_requests),
        "Requests in the queue.",
    ),
    ("kv_cache_cached_blocks", lambda t: t.cached_blocks, "KV blocks kept only for their prefix."),
]
_TENANT_COUNTERS: _TenantTable = [
    ("requests_finished", lambda t: t.finished_requests, "Requests whose choices all finished."),
    ("requests_refused", lambda t: t.refused_requests, "Requests that found the queue full."),
    ("prompt_tokens", lambda t: t.prompt_tokens, "Prompt tokens, cached ones included."),
    ("prefix_cache_hits", lambda t: t.cached_prompt_tokens, "Prompt tokens found in the cache."),
    ("generation_tokens", lambda t: t.output_tokens, "Generated tokens."),
]


class EngineCollector(Collector):
    def __init__(
        self, monitor: EngineMonitor, model_name: str, *, tenant: str | None = None
    ) -> None:
        """With `tenant`, give only its own series: totals would tell what the others do."""
        self._tenant = tenant
        self._monitor = monitor
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        totals = self._monitor.statistics()
        tenants = totals.tenants
        if self._tenant is None:
            yield from self._totals(totals, self._monitor.processes())
            yield self._by_adapter(self._monitor.standing.adapters)
            if tenants:
                yield from self._by_tenant(dict(tenants))
        elif self._tenant in tenants:
            yield from self._by_tenant({self._tenant: tenants[self._tenant]})

    def _by_adapter(self, adapters: Listing) -> Metric:
        labels, about = [_LABEL, "lora_name", "digest"], "The memory of each loaded LoRA adapter."
        sizes = GaugeMetricFamily(_PREFIX + "lora_adapter_bytes", about, labels=labels)
        for each in adapters:
            name, digest = each.adapter.name, each.adapter.digest
            sizes.add_metric([self._model_name, name, digest], each.size_bytes)
        return sizes

    def _by_tenant(self, tenants: Mapping[str, TenantStatistics]) -> Iterator[Metric]:
        prefix, labels = _PREFIX + "tenant_", [_LABEL, "tenant"]
        for kind, table in (
            (GaugeMetricFamily, _TENANT_GAUGES),
            (CounterMetricFamily, _TENANT_COUNTERS),
        ):
            for name, value, about in table:
                family = kind(prefix + name, about, labels=labels)
                for tenant, numbers in tenants.items():
                    family.add_metric([self._model_name, tenant], value(numbers))
                yield family

        name, about = prefix + "time_to_first_token_seconds", "Wait for a request's first token."
        waits = HistogramMetricFamily(name, about, labels=labels)
        for tenant, numbers in tenants.items():
            _add_histogram(waits, [self._model_name, tenant], numbers.first_token_time_s)
        yield waits

    def _totals(self, totals: Statistics, processes: Processes) -> Iterator[Metric]:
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
            _add_histogram(histogram, labels, values)
            yield histogram


def _add_histogram(family: HistogramMetricFamily, labels: list[str], values: Histogram) -> None:
    bounds = [*map(floatToGoString, values.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(values.counts), strict=True))
    family.add_metric(labels, buckets, values.total)


def _gauges(totals: Statistics, processes: Processes) -> list[tuple[str, float, str]]:
    load = totals.load
    usage = load.used_kv_blocks / max(load.total_kv_blocks, 1)
    return [
        ("num_requests_running", load.running_requests, "Requests being computed."),
        ("num_requests_waiting", load.queued_requests, "Requests in the queue."),
        ("kv_cache_usage_perc", usage, "The share of KV blocks held by live requests, 0 to 1."),
        ("kv_cache_blocks", load.total_kv_blocks, "KV blocks in all."),
        ("kv_cache_cached_blocks", load.cached_kv_blocks, "KV blocks kept only for their prefix."),
        ("kv_sessions", load.kv_sessions, "Prompts whose blocks wait for a decode engine."),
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
        ("kv_events", totals.kv_events, "Events of the prefix cache."),
        ("kv_pulled_blocks", totals.pulled_blocks, "KV blocks pulled from prefill engines."),
        ("kv_failed_pulls", totals.failed_pulls, "Pulls that were refused, or broke off."),
        ("kv_dropped_sessions", totals.dropped_sessions, "Sessions that expired, or gave way."),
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
