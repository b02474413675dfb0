"""The services' counters, for Prometheus."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import accumulate
from typing import Any, Protocol

from ._commits import LATENCY_SECONDS
from ._faults import Stats
from ._shards import ShardWriter

_COUNTERS = {
    "tensors": "Tensors taken in.",
    "bytes": "Bytes of values taken in.",
    "refusals": "Connections, requests or submissions that were bad, too slow, or past a limit.",
    "failures": "Handlers, sinks or commits that failed.",
    "duplicates": "Batches that a log had already.",
    "conflicts": "Batches that a log refused for their number, and producers that it fenced off.",
    "backup_failures": "Attempts to back up a log that failed.",
}
_GAUGES = {
    "active": "Connections, requests, batches or commits in progress.",
    "queue_depth": "Tensors or requests that wait for memory, or rows for a sink or disk.",
    "buffered_bytes": "Memory that is set aside now.",
    "offset": "The offset of a log's next row.",
    "log_bytes": "The size of a log's files.",
    "backup_lag_rows": "A log's rows that its backup lacks.",
}


class Service(Protocol):
    def stats(self) -> Stats: ...


class Metrics:
    """A collector for prometheus_client: `REGISTRY.register(Metrics({"log": sink}))`.

    Each field of `Stats` becomes `asyncio_tensors_FIELD`, with the label `service`. A `ShardWriter`
    also has `offset`, `log_bytes` and the histogram `commit_seconds`; with a backup,
    `backup_lag_rows` and `backup_failures`.

    Args:
        services: Servers, apps, batchers and shard writers, by the names to label them with. More
            may be added to the mapping later.
    """

    def __init__(self, services: Mapping[str, Service]) -> None:
        self._services = services

    def collect(self) -> Iterator[Any]:
        """The metric families, as they are now."""
        from prometheus_client.core import (
            CounterMetricFamily,
            GaugeMetricFamily,
            HistogramMetricFamily,
        )

        services = dict(self._services)
        values = {name: asdict(each.stats()) for name, each in services.items()}
        about = "How long a log's commits took, with the wait for other writers."
        latency = HistogramMetricFamily("asyncio_tensors_commit_seconds", about, labels=["service"])
        for name, each in services.items():
            if isinstance(each, ShardWriter) and each._scheduler is not None:
                log, backups = each._committer, each._backups
                values[name] |= {"offset": log.offset, "log_bytes": log.nbytes}
                if backups is not None:
                    lag = max(0, log.offset - backups.offset)
                    values[name] |= {"backup_lag_rows": lag, "backup_failures": backups.failures}
                bounds = [*map(str, LATENCY_SECONDS), "+Inf"]
                buckets = list(zip(bounds, accumulate(log.latencies), strict=True))
                latency.add_metric([name], buckets, log.latency)
        yield latency
        for field, about in (_COUNTERS | _GAUGES).items():
            kind = CounterMetricFamily if field in _COUNTERS else GaugeMetricFamily
            family = kind(f"asyncio_tensors_{field}", about, labels=["service"])
            for name, own in values.items():
                if field in own:
                    family.add_metric([name], own[field])
            yield family


def exposition(collector: Any) -> tuple[bytes, str]:
    """A collector's or a registry's metrics as text, and its media type. This blocks."""
    from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

    return generate_latest(collector), CONTENT_TYPE_LATEST
