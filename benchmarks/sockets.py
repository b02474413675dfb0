"""Loopback TCP across tensor sizes, from another process, beside ZeroMQ and Arrow Flight.

The peers send bare values, with no dtype or shape, and copy none where their API allows.
"""

import asyncio
import importlib.util
from contextlib import AsyncExitStack
from functools import partial

import numpy as np

import asyncio_tensors as at
from asyncio_tensors import ingest

from .harness import GIB, OURS, Bench, helper, size_text
from .senders import HOST
from .sizes import FATES, are_right, count_of, lengths_of, points, summary


async def our_receiver(stack: AsyncExitStack, ask):
    async def handler(reader, _) -> None:
        use, result = waiting.pop()
        result.set_result([use(array) async for _, array in reader])

    waiting = []
    limits = at.Limits(max_tensor_bytes=GIB)
    serving = ingest.serve(handler, HOST, limits=limits, max_buffered_bytes=2 * GIB)
    server = await stack.enter_async_context(serving)

    async def receive(size: int, count: int, vary: bool, use) -> list:
        waiting.append((use, result := asyncio.get_running_loop().create_future()))
        await ask("ours", server.port, size, count, vary)
        return await result

    return receive


async def _zeromq(stack: AsyncExitStack, ask):
    import zmq.asyncio

    context = stack.enter_context(zmq.asyncio.Context())
    sock = stack.enter_context(context.socket(zmq.PULL))
    port = sock.bind_to_random_port(f"tcp://{HOST}")

    async def receive(size: int, count: int, vary: bool, use) -> list:
        sending = asyncio.ensure_future(ask("zeromq", port, size, count, vary))
        await asyncio.sleep(0)
        copy = size < zmq.COPY_THRESHOLD  # below that, its docs say that a copy is faster
        got = [use(np.frombuffer(await sock.recv(copy=copy), np.float32)) for _ in range(count)]
        await sending
        return got

    return receive


async def _flight(stack: AsyncExitStack, ask):
    from pyarrow import flight

    class Server(flight.FlightServerBase):
        def do_put(self, context, descriptor, reader, writer) -> None:
            self.got = [self.use(chunk.data.column(0).to_numpy()) for chunk in reader]

    server = stack.enter_context(Server(f"grpc://{HOST}:0"))

    async def receive(size: int, count: int, vary: bool, use) -> list:
        server.use = use
        await ask("flight", server.port, size, count, vary)
        return vars(server).pop("got")

    return receive


PEERS = {"ZeroMQ": ("zmq", _zeromq), "Arrow Flight": ("pyarrow", _flight)}
VARYING = {70_000: 1.2, 300_000: 1.2, 3_000_000: 1.0}
"""The mean sizes of tensors whose lengths vary, and their targets."""


async def run(bench: Bench) -> None:
    async with AsyncExitStack() as stack:
        ask = await stack.enter_async_context(helper("senders"))
        ways = {OURS: await our_receiver(stack, ask)}
        for name, (module, start) in PEERS.items():
            if importlib.util.find_spec(module) is None:
                print(f"{name} is not installed")
            else:
                ways[name] = await start(stack, ask)
        for size, count in points(bench):
            await ask("prepare", 0, size, count, False)
            for fate, use in FATES.items():
                await bench.compare(
                    f"TCP, {fate}, {count:,} x {size_text(size)}",
                    {name: partial(way, size, count, False, use) for name, way in ways.items()},
                    check=partial(are_right, size=size, count=count),
                    nbytes=size * count,
                    target=0.95,
                    rounds=5,
                    ticker=False,
                    trim=fate == "kept",
                    point=(f"TCP, {fate}", size),
                )
        for size, target in VARYING.items():
            count = count_of(bench, size)
            await ask("prepare", 0, size, count, True)
            await bench.compare(
                f"TCP, dropped, {count:,} of varying length, about {size // 1000:,} KB",
                {name: partial(way, size, count, True, summary) for name, way in ways.items()},
                check=partial(are_right, size=size, count=count, vary=True),
                nbytes=4 * sum(lengths_of(size, count, vary=True)),
                target=target,
                rounds=5,
                ticker=False,
                trim=False,
            )
