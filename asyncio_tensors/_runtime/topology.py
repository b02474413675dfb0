"""How much memory and which CPUs the process may use, and the NUMA node of each CPU."""

import math
import os
from collections.abc import Iterator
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
    """The bytes of memory of the machine, or of the control group if less; 0 if unknown."""

    @staticmethod
    def read(root: Path = Path("/sys"), groups: Path = Path("/proc/self/cgroup")) -> "Topology":
        nodes, quotas, sizes = [], [], []
        with suppress(OSError, ValueError):
            for folder in (root / "devices/system/node").glob("node[0-9]*"):
                nodes.append(Node(int(folder.name[4:]), _cpus((folder / "cpulist").read_text())))
        for group in _control_groups(root / "fs/cgroup", groups):
            match _limits(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
                case [allowed, period]:
                    quotas.append(math.ceil(allowed / period))
            sizes += _limits(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        with suppress(OSError, ValueError):
            sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        nodes.sort(key=lambda node: node.number)
        return Topology(tuple(nodes), min(quotas, default=None), min(sizes, default=0))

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


def _control_groups(mount: Path, groups: Path) -> Iterator[Path]:
    """The folders of the process's groups, of either version, and of all those above them.

    A container may have its own group mounted as the root, whatever path `groups` gives.
    """
    paths = dict.fromkeys(["", "cpu", "memory"], "")
    with suppress(OSError, ValueError):
        for line in groups.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            paths |= dict.fromkeys(paths.keys() & controllers.split(","), path)
    for controller, path in paths.items():
        own = Path(path.lstrip("/"))
        yield from (mount / controller / group for group in (own, *own.parents))


def _limits(group: Path, *names: str) -> list[int]:
    """The numbers in those of these files that exist. No limit is written as "max" or -1."""
    words = []
    for name in names:
        with suppress(OSError, ValueError):
            words += (group / name).read_text().split()
    return [int(word) for word in words if word.isdecimal() and int(word)]


def _cpus(text: str) -> frozenset[int]:
    cpus: set[int] = set()
    for part in filter(None, text.strip().split(",")):
        first, _, last = part.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return frozenset(cpus)


MACHINE = Topology.read()  # at import, so that first use touches no file on the caller's loop
