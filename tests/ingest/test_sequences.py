"""A duplicate is rows that are stored, and what the log remembers for that is bounded."""

import asyncio
import json
import socket

import httpx
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._log import producers
from asyncio_tensors._log.producers import History, Verdict
from asyncio_tensors.ingest._commits import Greeting

from .tools import LOOPBACK, batch_of, ids_in, on_asyncio, until

pytestmark = [pytest.mark.anyio, on_asyncio]


async def test_a_late_number_is_stored_and_other_rows_are_refused(tmp_path):
    for again in False, True:
        async with ingest.ShardWriter(tmp_path) as sink:
            for offset, n in enumerate((0, 2, 1)):
                found = await sink.append(batch_of(n), producer="p", sequence=n)
                assert found == (None if again else offset)
            with pytest.raises(ingest.ConflictError, match="stored with other rows"):
                await sink.append(batch_of(7), producer="p", sequence=1)
            assert (sink.stats().duplicates, sink.stats().conflicts) == (3 * again, 1)
    assert await ids_in(tmp_path) == [0, 2, 1]


async def test_the_same_rows_in_another_form_are_a_duplicate(tmp_path):
    x, text = np.arange(6.0).reshape(3, 2), ["a", "bc", ""]
    rows = at.Ragged(np.arange(9), [2, 3, 3, 7])
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink.append({"x": x, "text": text, "rows": rows}, producer="p", sequence=0)
        same = {"rows": list(rows), "text": np.array(text), "x": np.asfortranarray(x)}
        assert await sink.append(same, producer="p", sequence=0) is None
        with pytest.raises(ingest.ConflictError):
            await sink.append({**same, "text": ["ab", "c", ""]}, producer="p", sequence=0)


async def test_concurrent_requests_get_their_own_answers(tmp_path):
    async def post(number, value):
        headers = {"Tensor-Producer": "p", "Tensor-Sequence": str(number)}
        body = safetensors.numpy.save({"id": np.array([value])})
        return await client.post("/", content=body, headers=headers)

    async with ingest.ShardWriter(tmp_path) as sink:
        transport = httpx.ASGITransport(ingest.asgi_app(ingest.store(sink)))
        async with httpx.AsyncClient(transport=transport, base_url=f"http://{LOOPBACK}") as client:
            await post(3, 3)
            sent = [(3, 99), *((n, n) for n in (9, 2, 3, 7, 2, 0))]
            replies = await asyncio.gather(*(post(*each) for each in sent))
            progress = (await client.get("/producers/p")).json()
    assert [reply.status_code for reply in replies] == [409, *[200] * 6]
    assert [reply.headers["tensor-offset"] for reply in replies[1:]].count("duplicate") == 2
    assert sorted((await at.load(tmp_path)).tolist()) == [0, 2, 3, 7, 9]
    assert progress == {"sequence": 9, "missing": [[1, 1], [4, 6], [8, 8]]}


@settings(
    derandomize=True,
    max_examples=150,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.integers(0, 24), st.integers(0, 1)), max_size=40))
def test_a_history_never_calls_a_stored_number_new_or_other_rows_a_duplicate(
    anyio_backend, batches
):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(producers, "MOST_BATCHES", 5)
        patch.setattr(producers, "MOST_RANGES", 4)
        history, stored, merged = History(), {}, False
        for number, crc in batches:
            verdict = history.judge(number, crc)
            if number in list(stored)[-5:]:
                assert verdict is (
                    Verdict.DUPLICATE if stored[number] == crc else Verdict.OTHER_ROWS
                )
            elif number in stored or not merged:
                assert verdict is (Verdict.UNKNOWN if number in stored else Verdict.NEW)
            else:
                assert verdict in (Verdict.UNKNOWN, Verdict.NEW)
            if verdict is Verdict.NEW:
                history.add(number, number, stored.setdefault(number, crc))
                merged |= sum(each - 1 not in stored for each in stored) > 4
            history = History.of(json.loads(json.dumps(history.encode())))
            assert (len(history.firsts) <= 4, len(history.crcs) <= 5) == (True, True)
            assert history.highest == max(stored)


async def test_snapshots_of_many_producers_take_a_bounded_share_of_what_is_written(tmp_path):
    async with ingest.ShardWriter(tmp_path, max_shard_bytes=1) as sink:
        for first in range(0, 2000, 500):
            names = map("sensor-{}".format, range(first, first + 500))
            greetings = [Greeting(name, "a/1", resumed=False) for name in names]
            for each in greetings:
                sink._enqueue(each)
            await sink.last_sequence("p")
        for n in range(100):
            await sink.append(batch_of(n), producer="p", sequence=n)
    sizes = [path.stat().st_size for path in sorted(tmp_path.glob(".*.jsonl"))]
    assert len(sizes) == 100
    assert sum(size > 10_000 for size in sizes[1:]) <= 3
    async with ingest.ShardWriter(tmp_path) as sink:
        assert await sink.append(batch_of(0), producer="p", sequence=0) is None


async def test_one_name_on_two_writers_has_one_owner(tmp_path):
    async with (
        ingest.ShardWriter(tmp_path) as one,
        ingest.ShardWriter(tmp_path) as other,
        ingest.serve(ingest.store(one)) as first,
        ingest.serve(ingest.store(other)) as second,
    ):
        old = await ingest.Producer(LOOPBACK, first.port, name="p").__aenter__()
        await old.send(batch_of(0))
        await old.flush()
        async with ingest.Producer(LOOPBACK, second.port, name="p") as new:
            assert new.sequence == 1
            await old.send(batch_of(9))
            with pytest.raises(ingest.RefusedError, match="taken the name"):
                await old.aclose()
            await new.send(batch_of(1))
    assert await ids_in(tmp_path) == [0, 1]


async def test_a_replaced_producer_stays_fenced_after_a_restart(tmp_path):
    with socket.create_server((LOOPBACK, 0)) as sock:
        old, new = (ingest.Producer(*sock.getsockname(), name="p") for _ in range(2))
        async with ingest.ShardWriter(tmp_path) as sink:
            for producer in old, new:
                async with ingest.serve(ingest.store(sink), sock=sock):
                    await producer.__aenter__()
                await until(lambda p=producer: p._connection._socket.fileno() < 0)
        async with (
            ingest.ShardWriter(tmp_path) as sink,
            ingest.serve(ingest.store(sink), sock=sock),
        ):
            await old.send(batch_of(9))
            with pytest.raises(ingest.RefusedError, match="taken the name"):
                await old.aclose()
            await new.send(batch_of(0))
            await new.aclose()
    assert await ids_in(tmp_path) == [0]
