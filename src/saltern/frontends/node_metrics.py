"""What a router knows of each of its engines, under Prometheus names."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric

from saltern.contracts.operating.nodes import NodeStatus

_Table = list[tuple[str, Callable[[NodeStatus], int], str]]
_GAUGES: _Table = [
    ("up", lambda n: int(n.up), "1 if the engine is given requests."),
    ("open_requests", lambda n: n.unfinished, "The router's open requests on it."),
    ("cached_blocks", lambda n: n.cached_blocks, "Its blocks in the router's index."),
]
_COUNTERS: _Table = [
    ("requests", lambda n: n.requests, "Requests sent to it."),
    ("failures", lambda n: n.failures, "Requests that it lost, and hand-offs from it that failed."),
]


def node_metrics(nodes: Sequence[NodeStatus], model_name: str) -> Iterator[Metric]:
    for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, value, about in table:
            family = kind(f"saltern_node_{name}", about, labels=["model_name", "node", "role"])
            for node in nodes:
                family.add_metric([model_name, node.address, node.role], value(node))
            yield family
