"""Which CPUs the process may use, and which NUMA node each belongs to."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Node:
    number: int
    cpus: frozenset[int]

    def bind_thread(self) -> None:
        """Keep the calling thread on this node, so that the pages it touches first are local."""
        if hasattr(os, "sched_setaffinity"):
            with suppress(OSError):  # a container may forbid it, or have taken the CPUs away
                os.sched_setaffinity(0, self.cpus)


@dataclass(frozen=True)
class Topology:
    machine: tuple[Node, ...] = ()
    quota: int | None = None
    """The CPUs' worth of time that the process's control group allows."""
    memory: int = 0
    """The machine's bytes of memory, or 0 if that is not known."""

    @staticmethod
    def read(root: Path = Path("/sys")) -> "Topology":
        nodes = []
        quota, memory = None, 0
        with suppress(OSError, ValueError):
            for folder in (root / "devices/system/node").glob("node[0-9]*"):
                nodes.append(Node(int(folder.name[4:]), _cpus((folder / "cpulist").read_text())))
        with suppress(OSError, ValueError):
            allowed, period = (root / "fs/cgroup/cpu.max").read_text().split()
            quota = math.ceil(int(allowed) / int(period))
        with suppress(AttributeError, OSError, ValueError):
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return Topology(tuple(sorted(nodes, key=lambda node: node.number)), quota, memory)

    def usable(self) -> list[Node]:
        """The nodes that have CPUs of the process's own set, cut down to those CPUs."""
        if hasattr(os, "sched_getaffinity"):
            allowed = frozenset(os.sched_getaffinity(os.getpid()))
        else:
            allowed = frozenset(range(os.cpu_count() or 1))
        nodes = [Node(n.number, n.cpus & allowed) for n in self.machine if n.cpus & allowed]
        return nodes or [Node(0, allowed)]

    def cores(self, node: Node) -> int:
        return min(len(node.cpus), self.quota or len(node.cpus))


def _cpus(text: str) -> frozenset[int]:
    cpus: set[int] = set()
    for part in filter(None, text.strip().split(",")):
        first, _, last = part.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return frozenset(cpus)


MACHINE = Topology.read()  # at import, so that first use touches no file on the caller's loop
