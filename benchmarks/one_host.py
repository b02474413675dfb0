"""From one process to another: beside ZeroMQ over ipc, torch's queue and a hand-made ring.

The receiver looks at each array's first and last values, and drops it.
"""

import asyncio
import functools
import importlib.util
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import numpy as np

from .channels import SPAWN, Ours, Ring, TorchQueue, ZeroMQ
from .harness import LIMIT, MIB, OURS, Bench, size_text
from .sizes import KIB, are_right, arrays_of, lengths_of, summary

RING = LIMIT + "a hand-made ring"
CHANNELS = {
    OURS: ("numpy", Ours),
    "ZeroMQ": ("zmq", ZeroMQ),
    "torch.multiprocessing": ("torch", TorchQueue),
    RING: ("numpy", Ring),
}
SIZES = [4**power * KIB for power in range(9)]
VARYING = {5_000: 1.0, 300_000: 2, 3_000_000: 1.5}
"""The mean sizes of tensors whose lengths vary, and their targets."""
_TOTAL_BYTES, _MOST_TENSORS, _ROUND_TRIPS = 512 * MIB, 2000, 200

_arrays = functools.lru_cache(1)(arrays_of)


async def _stream(channel, *load) -> None:
    for array in _arrays(*load):
        await channel.send(array)


async def _prepare(_, *load) -> None:
    _arrays(*load)


async def _reserve(channel, size: int, count: int, fill: bool) -> None:
    """A peer that has no such call fills an array of its own, and sends that."""
    for number in range(count):
        if hasattr(channel, "reserve"):
            async with channel.reserve(size // 4, np.float32) as array:
                array[slice(None) if fill else -1], array[0] = 1, number
        else:
            array = np.empty(size // 4, np.float32)
            array[:], array[0] = 1, number
            await channel.send(array)


async def _echo(channel, count: int) -> None:
    for _ in range(count):
        await channel.send(await channel.receive())


def _far_process(pipe, far_end, arguments) -> None:
    async def work() -> None:
        async with far_end(*arguments) as channel:
            for function, *rest in iter(pipe.recv, None):
                await function(channel, *rest)
                pipe.send(None)

    asyncio.run(work())


@asynccontextmanager
async def _start(far_end, *arguments):
    """Gives `ask`, which has the other process call a function, and gives a way to wait for it."""
    pipe, theirs = SPAWN.Pipe()
    process = SPAWN.Process(target=_far_process, args=(theirs, far_end, arguments))
    process.start()
    theirs.close()

    def ask(*command):
        pipe.send(command)
        return pipe.recv

    try:
        yield ask
        pipe.send(None)
        await asyncio.to_thread(process.join, 10)
    finally:
        process.kill()
        process.join()


async def _receive(channel, ask, function, size: int, count: int, option: bool) -> list:
    done = ask(function, size, count, option)
    got = [summary(await channel.receive()) for _ in range(count)]
    done()
    return got


async def _round_trips(channel, ask, array: np.ndarray, count: int) -> list:
    done, got = ask(_echo, count), []
    for number in range(count):
        array[0] = number
        await channel.send(array)
        got.append(summary(await channel.receive()))
    done()
    return got


async def run(bench: Bench) -> None:
    sizes = [size for size in SIZES if size <= max(MIB, SIZES[-1] * bench.scale)]
    async with AsyncExitStack() as stack:
        ends = {}
        for name, (module, kind) in CHANNELS.items():
            if importlib.util.find_spec(module) is None:
                print(f"{name} is not installed")
            else:
                opening = kind.open(bench.folder, max(sizes[-1], 2 * max(VARYING)), _start)
                ends[name] = await stack.enter_async_context(opening)

        async def race(title, size, count, contenders, vary=False, **options):
            return await bench.compare(
                f"One host, {title}",
                contenders,
                check=partial(are_right, size=size, count=count, vary=vary),
                nbytes=4 * sum(lengths_of(size, count, vary)),
                rounds=5,
                ticker=False,
                trim=False,
                **options,
            )

        def streams(size: int, vary: bool) -> tuple[int, dict]:
            count = bench.scaled(min(_MOST_TENSORS, _TOTAL_BYTES // size))
            for _, ask in ends.values():
                ask(_prepare, size, count, vary)()
            load = _stream, size, count, vary
            return count, {name: partial(_receive, *end, *load) for name, end in ends.items()}

        for size in sizes:
            count, ways = streams(size, vary=False)
            await race(
                f"{count:,} x {size_text(size)}", size, count, ways, point=("One host", size)
            )
        for size, target in VARYING.items():
            count, ways = streams(size, vary=True)
            title = f"{count:,} of varying length, about {size // 1000:,} KB"
            await race(title, size, count, ways, vary=True, target=target)
        count, ways = streams(size := 4 * MIB, vary=False)
        for name in OURS, RING:
            ways[name] = partial(_receive, *ends[name], _reserve, size, count, False)
        await race(
            f"{count:,} x 4 MiB reserved, not counting the fill", size, count, ways, target=10
        )
        ways = {
            name: partial(_receive, *end, _reserve, size, count, True) for name, end in ends.items()
        }
        await race(f"{count:,} x 4 MiB reserved, and filled", size, count, ways)
        for size in sizes[::2]:
            count = bench.scaled(min(_ROUND_TRIPS, _TOTAL_BYTES // 2 // size))
            array = np.ones(size // 4, np.float32)
            ways = {name: partial(_round_trips, *end, array, count) for name, end in ends.items()}
            result = await race(f"{count:,} round trips of {size_text(size)}", size, count, ways)
            bench.note(
                f"One host, a round trip of {size_text(size)}",
                result.median(OURS) / count * 1e6,
                " µs",
            )
