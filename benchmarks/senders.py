"""The sending process of the socket benchmarks. Each way of sending is its library's own."""

import asyncio
import functools
import json
import sys

import numpy as np

from asyncio_tensors import ingest

HOST = "127.0.0.1"


@functools.lru_cache(1)
def _arrays(size: int, count: int, vary: bool) -> list[np.ndarray]:
    from .sizes import arrays_of

    return arrays_of(size, count, vary)


async def _ours(port: int, arrays: list[np.ndarray]) -> None:
    async with ingest.connect(HOST, port) as (_, writer):
        for array in arrays:
            await writer.write(array)


def _zeromq(port: int, arrays: list[np.ndarray]) -> None:
    import zmq

    with zmq.Context() as context, context.socket(zmq.PUSH) as sock:
        sock.connect(f"tcp://{HOST}:{port}")
        for array in arrays:
            sock.send(array, copy=False)


def _flight(port: int, arrays: list[np.ndarray]) -> None:
    import pyarrow as pa
    from pyarrow import flight

    schema = pa.schema([("values", pa.float32())])
    with flight.connect(f"grpc://{HOST}:{port}") as client:
        writer, _ = client.do_put(flight.FlightDescriptor.for_path("tensors"), schema)
        with writer:
            for array in arrays:
                writer.write_batch(pa.record_batch([array], schema=schema))


def main() -> None:
    with asyncio.Runner() as runner:
        ways = {
            "prepare": lambda *_: None,
            "ours": lambda *arguments: runner.run(_ours(*arguments)),
            "zeromq": _zeromq,
            "flight": _flight,
        }
        for line in sys.stdin:
            way, port, *load = json.loads(line)
            ways[way](port, _arrays(*load))
            print("null", flush=True)


if __name__ == "__main__":
    main()
