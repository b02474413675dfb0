"""The measurements. Each yields rows of the final table: what, the figure, and its target."""

import asyncio
import os
import statistics
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import asyncio_tensors as at

from .. import saturated, training
from ..harness import GIB, LIMIT, MIB, OURS, Bench, Result
from . import peers
from .targets import Cpu, Gpu, installed

Rows = AsyncIterator[tuple[str, str, str]]
_READ_BYTES = 4 * MIB


def noise(nbytes: int) -> np.ndarray:
    """Bytes that repeat at no power of two, so that a misplaced slot shows."""
    return np.resize(np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8), nbytes)


def rate(result: Result, name: str = OURS) -> str:
    return f"{result.nbytes / result.median(name) / 1e9:.1f} GB/s"


def ratio(result: Result, name: str) -> str:
    return f"{result.median(name) / result.median(OURS):.2f}x"


class ParallelRead:
    """Reads a file on every core, into small buffers that are used again, as a ring's slots are."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._buffers = np.ones((len(os.sched_getaffinity(0)), _READ_BYTES), np.uint8)

    def _read(self, lane: int) -> None:
        offsets = np.arange(0, self._path.stat().st_size, _READ_BYTES)
        with self._path.open("rb", buffering=0) as file:
            for offset in np.array_split(offsets, len(self._buffers))[lane].tolist():
                os.preadv(file.fileno(), [self._buffers[lane]], offset)

    def __call__(self) -> None:
        with ThreadPoolExecutor(len(self._buffers)) as threads:
            list(threads.map(self._read, range(len(self._buffers))))


async def pinned_copies(bench: Bench, target: Cpu) -> Rows:
    host = noise(bench.scaled(GIB))
    pinned, array = at.pinned_empty(host.shape, host.dtype), target.upload(np.zeros_like(host))
    pinned[...] = host
    for way, into, out_of in (("to", array, pinned), ("from", pinned, array)):
        result = await bench.compare(
            f"A pinned copy {way} the device",
            {
                OURS: lambda into=into, out_of=out_of: at.copy(into, out_of),
                LIMIT + "one copy": lambda a=into, b=out_of: target.plain_copy(a, b),
            },
            check=lambda _: target.equal(array, host) and np.array_equal(pinned, host),
            nbytes=host.nbytes,
            rounds=3,
            ticker=False,
        )
        pinned[...] = 0
        limit = rate(result, LIMIT + "one copy")
        yield f"Limit: a pinned copy {way} the device", f"{limit} (ours {rate(result)})", ""


async def large_file(bench: Bench, target: Cpu) -> Rows:
    host, path = noise(bench.scaled(2 * GIB)), bench.folder / "large.npy"
    np.save(path, host)
    os.sync()
    pinned, array = at.pinned_empty(host.shape, host.dtype), target.upload(host)
    limits = {
        LIMIT + "parallel read": ParallelRead(path),
        LIMIT + "pinned copy": lambda: target.plain_copy(array, pinned),
    }
    result = await bench.compare(
        "One warm npy file to the device",
        {OURS: lambda: at.load(path, device=target.name), **limits},
        check=lambda got: target.equal(got, host),
        nbytes=host.nbytes,
        before=target.free_cached_memory,
        rounds=5,
    )
    share = max(map(result.median, limits)) / result.median(OURS)
    yield "Limit: a parallel read", rate(result, LIMIT + "parallel read"), ""
    yield "A warm file, over the slower limit", f"{share:.0%} ({rate(result)})", "85%"
    yield "  the loop's worst delay", result.delay_text, "10 ms"


def model(bench: Bench) -> dict[str, np.ndarray]:
    """float16 weights in the shapes of a language model of 1.6 billion parameters."""
    width = 2048 if bench.scale == 1 else 64
    shapes = {"embedding": (32_000, width), "head": (32_000, width)}
    for layer in range(28 if bench.scale == 1 else 2):
        shapes |= {f"{layer}_{name}": (width, width) for name in "qkvo"}
        shapes |= {f"{layer}_{name}": (width * 11 // 4, width) for name in ("up", "gate", "down")}
        shapes |= {f"{layer}_norm{index}": (width,) for index in range(2)}
    sizes = [2 * int(np.prod(shape)) for shape in shapes.values()]
    parts = np.split(noise(sum(sizes)), np.cumsum(sizes)[:-1])
    return {
        name: part.view(np.float16).reshape(shape)
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


def matches(target: Cpu, got: dict, tensors: dict[str, np.ndarray]) -> bool:
    return got.keys() == tensors.keys() and all(target.equal(got[n], tensors[n]) for n in tensors)


async def _race(bench: Bench, target: Cpu, title: str, tensors: dict, *, targets: bool) -> Rows:
    """Load these tensors from one warm file, beside the peers."""
    path = bench.folder / "model.safetensors"
    await at.save(path, tensors)
    for name, array in tensors.items():
        np.save(bench.folder / f"{name}.npy", array)
    os.sync()
    others = peers.loaders(path, target)
    size = path.stat().st_size
    result = await bench.compare(
        title,
        {OURS: lambda: at.load_dict(path, device=target.name), **others},
        check=lambda got: matches(target, got, tensors),
        nbytes=size,
        before=target.free_cached_memory,
        rounds=3,
    )
    yield f"{title}, {size / 1e9:.1f} GB", rate(result), ""
    for name in others:
        yield f"  beside {name}", ratio(result, name), f"{peers.TARGETS[name]}x" if targets else ""
    yield "  the loop's worst delay", result.delay_text, "10 ms"
    if isinstance(target, Gpu):
        with target.timed_mallocs() as mallocs:
            await at.load_dict(path, device=target.name)
        share = sum(mallocs) / result.median(OURS)
        yield (
            f"  {len(mallocs)} calls of cudaMalloc",
            f"{sum(mallocs) * 1e3:.1f} ms ({share:.0%})",
            "",
        )


def checkpoint(bench: Bench, target: Cpu) -> Rows:
    return _race(bench, target, "A warm checkpoint", model(bench), targets=True)


def small_tensors(bench: Bench, target: Cpu) -> Rows:
    """As in a mixture of experts, or an adapter: 4 KiB to 1 MiB each."""
    sizes = np.resize(4096 * 4 ** np.arange(5), bench.scaled(5000))
    parts = np.split(noise(sizes.sum()), np.cumsum(sizes)[:-1])
    tensors = {f"t{number}": part.view(np.float16) for number, part in enumerate(parts)}
    return _race(bench, target, f"{len(tensors):,} small tensors", tensors, targets=False)


async def busy_loop(bench: Bench, target: Cpu) -> Rows:
    await at.save(path := bench.folder / "model.safetensors", model(bench))
    load = partial(at.load_dict, path, device=target.name)
    medians = await saturated.medians(load, 0, target.free_cached_memory, min(3, bench.rounds))
    for step in saturated.STEPS_MS:
        seconds, share = medians[step]
        title = f"A checkpoint beside Python steps of {step} ms"
        yield f"{title}, over idle", f"{seconds / medians[0][0]:.1f}x", "5x"
        yield "  the loop's share of the time", f"{share:.0%}", "33%"


async def save(bench: Bench, target: Cpu) -> Rows:
    tensors, path = model(bench), bench.folder / "saved.safetensors"
    arrays = {name: await at.to_device(array, target.name) for name, array in tensors.items()}
    contenders = {OURS: lambda: at.save(path, arrays, durable=False)}  # as its peer
    peer = "safetensors.torch.save_file"
    if target.torch is not None and installed("safetensors"):
        import safetensors.torch

        shared = at.to_torch(arrays)
        contenders[peer] = lambda: safetensors.torch.save_file(shared, path)

    def is_right(_: object) -> bool:
        got = at.sync.load_dict(path)
        return got.keys() == tensors.keys() and all(
            got[name].tobytes() == array.tobytes() for name, array in tensors.items()
        )

    result = await bench.compare(
        "A checkpoint from the device",
        contenders,
        check=is_right,
        nbytes=sum(array.nbytes for array in tensors.values()),
        before=lambda: path.unlink(missing_ok=True),
        rounds=3,
    )
    yield "Saving that checkpoint", rate(result), ""
    if peer in contenders:
        yield f"  beside {peer}", ratio(result, peer), "2x"
    yield "  the loop's worst delay", result.delay_text, "10 ms"


async def checkpoint_stall(bench: Bench, target: Cpu) -> Rows:
    if target.torch is None:
        yield "A checkpoint's stall", "needs torch", ""
        return
    weights = list(model(bench).items())[::4]  # a quarter, since three copies go to the disk
    finite = {name: array.view(np.int16) for name, array in weights}
    state = at.to_torch({name: await at.to_device(a, target.name) for name, a in finite.items()})
    result = await training.stall(bench, state, "How long a checkpoint stops its caller")
    yield f"A checkpoint's stall, {result.nbytes / 1e9:.1f} GB", rate(result), ""
    for name in result.seconds.keys() - {OURS}:
        yield f"  beside {name}", ratio(result, name), "2x"


async def concurrent_kernel(bench: Bench, target: Cpu) -> Rows:
    host, path = noise(bench.scaled(GIB)), bench.folder / "large.npy"
    np.save(path, host)
    array = await at.load(path, device=target.name)
    kernel = target.kernel(host.nbytes)

    def timed() -> asyncio.Task[list[float]]:
        return asyncio.create_task(asyncio.to_thread(lambda: [kernel() for _ in range(9)]))

    work = {
        "loading": lambda: at.load(path, out=array),
        "saving": lambda: at.save(bench.folder / "saved.npy", array),
    }
    await timed()
    for name, transfer in work.items():
        alone, beside = [], []
        for _ in range(min(3, bench.rounds)):
            alone += await timed()
            running = timed()
            while not running.done():
                await transfer()
            beside += running.result()
        slowed = statistics.median(beside) / statistics.median(alone) - 1
        yield f"A memory-bound kernel's time while {name}", f"{slowed:+.1%}", ""
