"""The daemon's figures for Prometheus, on loopback."""

import os
import queue
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from vkfuse_daemon.insight.figures import PROVIDER_COUNTERS
from vkfuse_daemon.state.counters import Counters
from vkfuse_plan.errors import Error

_TIMEOUT_S = 10
# Figures that only grow. Any other is a gauge.
_COUNTERS = {*Counters().figures(), *PROVIDER_COUNTERS, "restarts"}


def families(stats: Mapping[str, Any]) -> Iterator[Metric]:
    yield InfoMetricFamily("vkfuse", "What the daemon runs on.", {name: stats[name] for name in ("provider", "device")})
    for name, value in stats.items():
        family = CounterMetricFamily if name in _COUNTERS else GaugeMetricFamily
        title, text = f"vkfuse_{re.sub('_u?s$', '_seconds', name)}", f"`{name}` of `vkfuse status`."
        if isinstance(value, int | float):
            yield family(title, text, value / 1e6 if name.endswith("_us") else value)
        elif name in _COUNTERS:
            labelled = family(title, text, labels=["provider" if name == "groups_run" else "reason"])
            for label, count in value.items():
                labelled.add_metric([label], count)
            yield labelled


class Metrics(Collector):
    """Scrapes come on other threads. The event loop calls `answer` when `wakeup_fd` can be read."""

    def __init__(self, port: int, stats: Callable[[], Mapping[str, Any]]) -> None:
        self._stats = stats
        self._waiting: queue.SimpleQueue[Future[Mapping[str, Any]]] = queue.SimpleQueue()
        self.wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        try:
            start_http_server(port, "127.0.0.1", registry)
        except OSError as error:
            raise Error(f"metrics_port {port} cannot be used: {error.strerror}") from None

    def collect(self) -> Iterator[Metric]:
        future: Future[Mapping[str, Any]] = Future()
        self._waiting.put(future)
        os.eventfd_write(self.wakeup_fd, 1)
        return families(future.result(_TIMEOUT_S))

    def answer(self) -> None:
        os.eventfd_read(self.wakeup_fd)
        stats = self._stats()
        while not self._waiting.empty():
            self._waiting.get().set_result(stats)
