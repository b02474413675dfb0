"""Times contenders fairly: interleaved, checked, and with the spread in view."""

import asyncio
import ctypes
import gc
import importlib.metadata
import inspect
import json
import os
import platform
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from asyncio_tensors._native import trim_blocks

MIB = 1 << 20
GIB = 1 << 30
OURS = "asyncio_tensors"
LIMIT = "limit: "
"""Contenders whose names start with this show what the machine can do; they are not peers."""

Contender = Callable[[], object]
"""A plain or async function that does the whole job once, and returns what it made."""


@dataclass
class Result:
    title: str
    seconds: dict[str, list[float]]
    nbytes: int | None = None
    target: float | None = None
    delays: list[float] = field(default_factory=list)
    point: tuple[str, int] | None = None
    """The series and the tensor size, if it is part of a sweep."""

    def median(self, name: str) -> float:
        return statistics.median(self.seconds[name])

    def figures(self) -> dict:
        summaries = {"median": statistics.median, "least": min, "most": max}
        return {
            "title": self.title,
            "ms": {
                name: {key: round(of(times) * 1e3, 2) for key, of in summaries.items()}
                for name, times in self.seconds.items()
            },
            "target": self.target,
            **({"point": self.point} if self.point else {}),
            "delay_ms": round(statistics.median(self.delays) * 1e3, 2) if self.delays else None,
        }

    def show(self) -> None:
        print(f"\n{self.title}")
        for name, times in self.seconds.items():
            median = self.median(name)
            spread = f"({min(times) * 1e3:.1f} to {max(times) * 1e3:.1f})"
            rate = f"{self.nbytes / median / 1e9:6.2f} GB/s" if self.nbytes else ""
            ratio = median / self.median(OURS)
            print(
                f"  {name:<36}{median * 1e3:9.1f} ms {spread:<20}{rate} {ratio:6.2f}x", flush=True
            )
        if self.delays:
            print(f"  worst delay of a 1 ms ticker: {self.delay_text}")

    @property
    def delay_text(self) -> str:
        return f"{statistics.median(self.delays) * 1e3:.1f} ms (max {max(self.delays) * 1e3:.1f})"


def evict(paths: Iterable[Path | str]) -> None:
    """Drop files from the page cache. A virtual machine's host may still cache the disk."""
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(fd)


def settle(working_set: int, before: Callable[[], object] | None = None, trim: bool = True) -> None:
    if before is not None:
        before()
    gc.collect()
    # Else a contender may be handed pages that an earlier one faulted in and left on the heap.
    if trim:
        trim_blocks()
        with suppress(AttributeError, OSError, TypeError):
            ctypes.CDLL(None).malloc_trim(0)
    # Memory that a virtual machine has not touched lately is erratically slow to get.
    np.ones(2 * working_set, np.uint8)


async def _call(contender: Contender) -> object:
    result = contender()
    return await result if inspect.isawaitable(result) else result


async def worst_delay(contender: Contender) -> float:
    """The longest that a task which sleeps for 1 ms at a time is late while `contender` runs."""
    worst, running = 0.0, True

    async def tick() -> None:
        nonlocal worst
        while running:
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            worst = max(worst, time.perf_counter() - began - 0.001)

    ticker = asyncio.create_task(tick())
    await asyncio.sleep(0)
    result = await _call(contender)
    running = False
    await ticker
    del result
    return worst


@dataclass
class Bench:
    """One run. `folder` is for its data, and `scale` shrinks that data for a dry run."""

    folder: Path
    rounds: int = 7
    scale: float = 1.0
    results: list[Result] = field(default_factory=list)
    notes: list[dict] = field(default_factory=list)

    def scaled(self, amount: int) -> int:
        return max(1, int(amount * self.scale))

    async def compare(
        self,
        title: str,
        contenders: Mapping[str, Contender],
        *,
        check: Callable[[object], bool],
        nbytes: int | None = None,
        target: float | None = None,
        before: Callable[[], object] | None = None,
        rounds: int | None = None,
        ticker: bool = True,
        trim: bool = True,
        point: tuple[str, int] | None = None,
    ) -> Result:
        """Time each contender in turn, after an untimed round whose results must pass `check`.

        `before` runs ahead of every call, untimed. One contender is called `OURS`. Without
        `trim`, each may reuse the memory that it freed in the round before.
        """
        result = Result(title, {name: [] for name in contenders}, nbytes, target, point=point)
        names = list(contenders)
        for index in range(1 + min(rounds or self.rounds, self.rounds)):
            turn = index % len(names)
            for name in names[turn:] + names[:turn]:
                settle(nbytes or 0, before, trim)
                began = time.perf_counter()
                made = await _call(contenders[name])
                seconds = time.perf_counter() - began
                if index:
                    result.seconds[name].append(seconds)
                elif not name.startswith(LIMIT) and not check(made):
                    raise AssertionError(f"{title}: {name} gave a wrong result")
                del made
            if index and ticker:
                settle(nbytes or 0, before, trim)
                result.delays.append(await worst_delay(contenders[OURS]))
        result.show()
        self.results.append(result)
        return result

    def note(
        self,
        title: str,
        value: float,
        unit: str,
        most: float | None = None,
        least: float | None = None,
    ) -> None:
        """A figure that compares no times. `most` or `least` is its target; `unit` follows it."""
        print(f"  {title}: {value:.3g}{unit}", flush=True)
        note = {"title": title, "value": round(value, 3), "unit": unit, "most": most}
        self.notes.append(note if least is None else {**note, "least": least})

    def figures(self) -> dict:
        return {"results": [result.figures() for result in self.results], "notes": self.notes}


def describe_machine(packages: Iterable[str]) -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).split(":")[1].strip()
    facts = [processor, f"{os.cpu_count()} cores", f"Python {platform.python_version()}"]
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts.append(f"{package} {importlib.metadata.version(package)}")
    return ", ".join(facts)


def size_text(nbytes: int) -> str:
    unit = (nbytes.bit_length() - 1) // 10
    return f"{nbytes >> 10 * unit} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


@asynccontextmanager
async def helper(module: str, *arguments: object) -> AsyncIterator[Callable[..., Awaitable]]:
    """Runs a module of this package in a process, which answers each line of JSON with another."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", f"{__package__}.{module}", *map(str, arguments)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )

    async def ask(*question: object) -> object:
        process.stdin.write(json.dumps(question).encode() + b"\n")
        if not (line := await process.stdout.readline()):
            raise RuntimeError(f"the helper {module} has ended")
        return json.loads(line)

    try:
        yield ask
    finally:
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), 10)
        except TimeoutError:
            process.kill()
            await process.wait()
