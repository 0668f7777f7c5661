"""Prometheus metrics: the server's requests, and each engine's statistics."""

import dataclasses
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headrace.engine import Engine

_BUCKETS = [scale * 10.0**power for power in range(-3, 2) for scale in (1, 2.5, 5)]


class Metrics(Collector):
    def __init__(self, engines: Mapping[str, Engine]) -> None:
        self._engines = engines
        self._registry = registry = CollectorRegistry()
        self._requests = Counter("headrace_requests", "Inference requests.", ["model", "status"], registry=registry)
        self._seconds = Histogram(
            "headrace_request_seconds", "Time to answer with a result.", ["model"], registry=registry, buckets=_BUCKETS
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, model: str, status: int, seconds: float) -> None:
        self._requests.labels(model, status).inc()
        if status == 200:
            self._seconds.labels(model).observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        gauges: dict[str, GaugeMetricFamily] = {}
        for model, engine in self._engines.items():
            for key, value in dataclasses.asdict(engine.statistics()).items():
                if isinstance(value, int | float):
                    gauge = GaugeMetricFamily(f"headrace_{key}", f"The engine's statistics().{key}.", labels=["model"])
                    gauges.setdefault(key, gauge).add_metric([model], value)
        yield from gauges.values()
