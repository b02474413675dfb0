"""What is asked of a well-behaved server."""

import pickle
import threading

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncio_tensors as at
from asyncio_tensors._io.remote import sources as ranged
from asyncio_tensors._runtime import block_on
from asyncio_tensors.testing import assert_close
from asyncio_tensors.testing._http import Behaviour, HttpServer

from .support import KIB, MIB, checkpoint, noise, npy, opened, read

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("device", [None, "cpu:0"])
async def test_a_checkpoint_loads(server, pool, device):
    tensors, file = checkpoint()
    assert_close(await at.load_dict(server.put("é 1", file), device=device, pool=pool), tensors)
    assert server.bytes_sent < len(file) + 100 * KIB
    assert all(request.headers["accept-encoding"] == "identity" for request in server.requests)


def test_the_blocking_api_reads_urls(server):
    tensors, file = checkpoint()
    url = server.put("model", file)
    assert_close(at.sync.load_dict(url), tensors)
    with at.sync.open_reader(url) as reader:
        assert_close(dict(reader), tensors)


async def test_a_small_file_is_one_request(server):
    arrays = [noise(1000, seed) for seed in range(5)]
    urls = [server.put(f"{i}.npy", npy(array)) for i, array in enumerate(arrays)]
    assert_close(await at.load_many(urls), arrays)
    assert len(server.requests) == 5


@pytest.mark.parametrize("ranges", [True, False])
async def test_an_empty_file_has_no_tensors(server, ranges):
    server.behaviour = Behaviour(ranges=ranges)
    with pytest.raises(at.EndOfTensors):
        await at.load_dict(server.put("empty", b""))


async def test_near_ranges_share_a_request_and_far_ones_go_at_once(server):
    data = noise(8 * MIB).tobytes()
    near = [(MIB + i * 4 * KIB, 100) for i in range(100)]
    far = [(i * MIB, 10) for i in range(3, 8)]
    all_here = threading.Barrier(6, timeout=30)

    def wait_for_the_others(request):
        all_here.wait()

    async with opened(server.put("a", data)) as source:
        server.script = wait_for_the_others
        assert await read(source, *near, *far) == [data[o : o + n] for o, n in near + far]
    assert len(server.requests) == 1 + 6
    assert server.bytes_sent < MIB


async def test_connections_are_bounded_and_reused(server):
    data = noise(20 * MIB).tobytes()
    server.behaviour = Behaviour(delay=0.01)

    async def one(offset):
        assert await read(source, (offset, 100)) == [data[offset : offset + 100]]

    async with opened(server.put("a", data)) as source, anyio.create_task_group() as tasks:
        for offset in range(MIB, len(data), 200 * KIB):
            tasks.start_soon(one, offset)
    assert len(server.requests) > 90
    assert 1 < server.connections <= ranged.CONNECTIONS


async def test_a_stream_of_records_is_not_a_request_each(server):
    arrays = [noise(100 * KIB, seed) for seed in range(150)]
    file = npy(*arrays)
    async with at.open_reader(server.put("a", file)) as reader:
        assert_close([array async for _, array in reader], arrays)
    assert len(server.requests) < 15
    assert server.bytes_sent < 1.05 * len(file)


async def test_the_version_follows_the_object(server):
    versions = []
    for change in True, False, True:
        if change:
            server.put("a", b"same size")
        async with opened(server.url("a")) as source:
            versions.append(pickle.loads(pickle.dumps(source.version)))
    assert versions[0] == versions[1] != versions[2]


async def test_a_range_past_the_end_is_refused(server):
    async with opened(server.put("a", b"abc")) as source:
        with pytest.raises(at.TruncatedError, match="ends at 3"):
            await read(source, (2, 2))


@pytest.mark.parametrize(
    "behaviour", [Behaviour(), Behaviour(max_range=300), Behaviour(ranges=False)], ids=range(3)
)
def test_any_ranges_get_their_bytes(monkeypatch, behaviour):
    monkeypatch.setattr("asyncio_tensors._io.remote.opening.HEAD_BYTES", 200)
    sizes = {"HEAD_BYTES": 200, "_REQUEST_BYTES": 700, "_GAP_BYTES": 50, "_AHEAD_BYTES": 500}
    for name, size in sizes.items():
        monkeypatch.setattr(ranged, name, size)
    data = noise(4000).tobytes()
    spans = st.tuples(st.integers(0, 3000), st.integers(0, 1000))

    @settings(derandomize=True, deadline=None, max_examples=12, database=None)
    @given(st.lists(st.lists(spans, max_size=6).map(sorted), max_size=3), st.integers(150, 400))
    def check(calls, step):
        async def main():
            async with opened(url) as source:
                onward = [[(offset, step)] for offset in range(0, 3000, step)]
                for call in onward + calls:
                    assert await read(source, *call) == [data[o : o + n] for o, n in call]

        block_on(main)

    with HttpServer(behaviour) as server:
        url = server.put("a", data)
        check()


async def test_a_body_of_unknown_length_is_not_taken_for_its_first_file(server):
    server.behaviour = Behaviour(ranges=False, chunked=True)
    with pytest.raises(at.FormatError, match="a second file"):
        await at.load_dict(server.put("feed", 2 * checkpoint()[1]))
