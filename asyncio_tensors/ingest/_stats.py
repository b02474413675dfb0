"""Counters and the log."""

import logging
import threading
from dataclasses import dataclass, fields

log = logging.getLogger("asyncio_tensors.ingest")


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A service's totals since it was made, and its state now.

    Attributes:
        tensors, bytes: What it has taken in. `bytes` counts tensors' values.
        refusals: Connections, requests or submissions that were bad, too slow, or past a limit.
        failures: Calls of the handler or sink, or commits, that failed.
        active: Connections, requests, batches or commits in progress.
        queue_depth: Tensors or requests that wait for memory; for a `Batcher` or a `ShardWriter`,
            rows that wait for the sink or the disk.
        buffered_bytes: The memory that is set aside now.
    """

    tensors: int = 0
    bytes: int = 0
    refusals: int = 0
    failures: int = 0
    active: int = 0
    queue_depth: int = 0
    buffered_bytes: int = 0


class Counters:
    """The fields of `Stats`, which any thread may add to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values = {field.name: 0 for field in fields(Stats)}

    def add(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._values[name] += amount

    def took(self, tensors: int, nbytes: int) -> None:
        with self._lock:
            self._values["tensors"] += tensors
            self._values["bytes"] += nbytes

    def snapshot(self, **gauges: int) -> Stats:
        with self._lock:
            return Stats(**self._values | gauges)
