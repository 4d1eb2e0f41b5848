"""Serves the local stream's health and its Prometheus metrics, on loopback."""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, Metric, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from beam_pipelines.core.dataset.commits import Counts
from beam_pipelines.errors import UserError
from beam_pipelines.streaming.sources.source import Batch


@dataclass(eq=False)
class Status:
    """What the service has done since it started. The HTTP server only reads it."""

    counts: Counts = field(default_factory=Counts)
    commits: int = 0
    batch: Batch = field(default_factory=Batch)
    failures: Counter[str] = field(default_factory=lambda: Counter(source=0, store=0))
    fault: str = ""  # What is being retried now.

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics. Prometheus calls this for each request."""
        counts, batch = self.counts, self.batch
        lag = max(0, time.time() - min(batch.arrived, batch.published))
        yield CounterMetricFamily("rondine_read", "Records read and committed.", counts.read)
        yield CounterMetricFamily("rondine_kept", "Posts added to the dataset.", counts.kept)
        yield _labelled_counter("reason", "rondine_dropped", "Records rejected.", counts.dropped)
        yield _labelled_counter(
            "class", "rondine_labelled", "Posts and copies labelled.", counts.labels
        )
        yield CounterMetricFamily("rondine_commits", "Increments committed.", self.commits)
        yield _labelled_counter(
            "part", "rondine_failures", "Faults that were retried.", self.failures
        )
        yield GaugeMetricFamily("rondine_lag_seconds", "Age of the oldest record in hand.", lag)


@contextlib.contextmanager
def serving(status: Status, port: int) -> Iterator[None]:
    """Serves /healthz and /metrics inside the block."""

    class Handler(MetricsHandler):
        timeout = 10
        registry = CollectorRegistry()

        def do_GET(self) -> None:
            path, fault = self.path.partition("?")[0], status.fault
            if path == "/metrics":
                super().do_GET()
            elif path == "/healthz":
                self._answer(503 if fault else 200, fault or "ok")
            else:
                self._answer(404, "Ask for /healthz or /metrics.")

        def _answer(self, code: int, line: str) -> None:
            self.send_response(code)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write(f"{line}\n".encode(errors="replace"))

    Handler.registry.register(status)
    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise UserError(f"Cannot serve on --port={port}: {error.strerror}.") from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def _labelled_counter(label: str, name: str, help: str, values: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(name, help, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
