"""The log: offsets, sequence numbers, retention, new columns, and followers."""

import asyncio
import errno
import json
import os
import sys
import threading
import time
from contextlib import nullcontext

import anyio
import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._log import folder as log_folder
from asyncio_tensors._log import head, view, watch
from asyncio_tensors._log import writer as log_writer
from asyncio_tensors._log.tail import Tail

from ..support.cancelling import every_way
from .tools import child, followed, on_asyncio, stored, until, verify

pytestmark = pytest.mark.anyio
TEXT = np.dtypes.StringDType()


def rows(*ids):
    return {"id": np.array(ids, np.int64)}


def varied(*ids):
    tokens = [np.full(each % 4, each, "i4") for each in ids]
    return {**rows(*ids), "tokens": tokens, "label": np.array([f"名{n}" for n in ids], TEXT)}


def assert_varied(batch):
    expected = varied(*batch["id"].tolist())
    assert [r.tolist() for r in batch["tokens"]] == [r.tolist() for r in expected["tokens"]]
    assert batch["label"].tolist() == expected["label"].tolist()


async def test_offsets_and_sequence_numbers_last_across_reopening(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        assert await sink.last_sequence("a") is None
        assert await sink.append(rows(0, 1), producer="a", sequence=0) == 0
        assert await sink.append(rows(2)) == 2
        assert await sink.append(rows(3), producer="名/\n", sequence=7) == 3
        assert await sink.append(rows(0, 1), producer="a", sequence=0) is None
    async with ingest.ShardWriter(tmp_path) as sink:
        assert (sink.offset, await sink.last_sequence("名/\n")) == (4, 7)
        assert await sink.append(rows(3), producer="名/\n", sequence=7) is None
        assert await sink.append(rows(4), producer="a", sequence=2**63 - 1) == 4
        with pytest.raises(TypeError, match="go together"):
            await sink.append(rows(9), producer="a")
        with pytest.raises(ValueError, match="sequence number"):
            await sink.append(rows(9), producer="a", sequence=-1)
    assert stored(tmp_path)["id"].tolist() == [0, 1, 2, 3, 4]


async def test_duplicates_in_flight_are_stored_once(tmp_path):
    async def append():
        offsets.append(await sink.append(rows(5), producer="a", sequence=1))

    offsets = []
    async with ingest.ShardWriter(tmp_path) as sink, anyio.create_task_group() as tasks:
        for _ in range(20):
            tasks.start_soon(append)
    assert (offsets.count(0), offsets.count(None), len(stored(tmp_path))) == (1, 19, 1)


@on_asyncio
async def test_a_small_batch_does_not_overtake_a_large_one(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        calls = [
            sink.append({"t": [np.arange(3)] * count}, producer="p", sequence=number)
            for number, count in enumerate([5000, 1])
        ]
        assert await asyncio.gather(*calls) == [0, 5000]


@on_asyncio
async def test_a_batch_behind_one_that_is_cancelled_early_is_not_stored(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        first, second = (
            asyncio.ensure_future(sink.append({"t": [np.arange(3)] * n}, producer="p", sequence=i))
            for i, n in enumerate([5000, 1])
        )
        await asyncio.sleep(0)
        first.cancel()
        with pytest.raises(OSError, match="earlier batch"):
            await second
        assert await sink.last_sequence("p") is None


@on_asyncio
async def test_a_retry_stays_behind_a_batch_that_fails(tmp_path, replace_call):
    began, go = threading.Event(), threading.Event()

    def full(real, *arguments):
        if began.is_set():
            return real(*arguments)
        began.set()
        go.wait()
        return -errno.ENOSPC

    def append(number):
        return asyncio.ensure_future(sink.append(rows(number), producer="p", sequence=number))

    async with ingest.ShardWriter(tmp_path) as sink:
        await append(0)
        replace_call("pwritev", full)
        failing = append(1)
        await until(began.is_set)
        cancelled = append(2)
        await until(lambda: sink.stats().queue_depth == 2)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        retry = append(2)
        await until(lambda: sink.stats().queue_depth == 2)
        go.set()
        errors = await asyncio.gather(failing, retry, return_exceptions=True)
        assert [error.errno for error in errors] == [errno.ENOSPC] * 2
        assert [await append(1), await append(2)] == [1, 2]


@on_asyncio
async def test_steady_commits_do_not_starve_a_question(tmp_path, monkeypatch):
    real, calls, loop = log_writer.LogWriter.commit, [], asyncio.get_running_loop()

    async def another():
        depth = sink.stats().queue_depth
        calls.append(asyncio.ensure_future(sink(rows(1))))
        await until(lambda: sink.stats().queue_depth > depth)

    def commit(*arguments):  # a batch arrives during each
        if len(calls) < 20:
            asyncio.run_coroutine_threadsafe(another(), loop).result()
        return real(*arguments)

    async with ingest.ShardWriter(tmp_path) as sink:
        monkeypatch.setattr(log_writer.LogWriter, "commit", commit)
        await sink.append(rows(0), producer="p", sequence=7)
        assert await sink.last_sequence("p") == 7
        answered_after = len(calls)
        await until(lambda: sink.offset == 21)
        await asyncio.gather(*calls)
    assert answered_after < 10


async def test_retention_by_size_keeps_offsets_and_producers(tmp_path):
    options = {"max_shard_bytes": 400, "retain_bytes": 4000}
    async with ingest.ShardWriter(tmp_path, **options) as sink:
        await sink.append(varied(0), producer="early", sequence=3)
        for each in range(1, 60):
            assert await sink.append(varied(each)) == each
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.*")) <= 4000
    oldest = int(stored(tmp_path)["id"][0])
    with pytest.raises(ingest.OffsetError, match=f"kept is {oldest}$") as caught:
        await followed(tmp_path, 1)
    assert caught.value.oldest == oldest > 0
    assert await followed(tmp_path, 60 - oldest, start=None) == list(range(oldest, 60))
    async with ingest.ShardWriter(tmp_path, **options) as sink:
        assert (sink.offset, await sink.last_sequence("early")) == (60, 3)
    assert (await verify(tmp_path))[0] == 0


async def test_retention_below_the_shard_size_keeps_most_of_its_bytes(tmp_path):
    for _ in range(2):
        async with ingest.ShardWriter(tmp_path, retain_bytes=100_000) as sink:
            for _ in range(11):
                await sink({"x": np.zeros((10, 125))})
                assert len(stored(tmp_path)) >= min(sink.offset, 70)
    assert len(stored(tmp_path)) <= 100


async def test_retention_frees_a_full_disk(tmp_path, monkeypatch):
    def write(*arguments):
        if (tmp_path / "00000000.rows.npy").exists():
            raise OSError(errno.ENOSPC, "full")
        real(*arguments)

    real = head.File.write
    async with ingest.ShardWriter(tmp_path, max_shard_bytes=1) as sink:
        for each in range(3):
            await sink(rows(each))
    os.utime(tmp_path / "00000000.rows.npy", (0, 0))
    mark = log_writer.LogWriter._mark

    def marking(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(head.File, "write", write)
            mark(*arguments)

    monkeypatch.setattr(log_writer.LogWriter, "_mark", marking)
    async with ingest.ShardWriter(tmp_path, retain_seconds=3600) as sink:
        assert await sink.append(rows(3)) == 3
    assert await followed(tmp_path, 3, start=None) == [1, 2, 3]
    assert (await verify(tmp_path))[0] == 0


async def test_retention_by_age_may_remove_every_shard(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink.append(rows(0, 1), producer="a", sequence=3)
    os.utime(tmp_path / "00000000.rows.npy", (0, 0))
    for _ in range(2):
        async with ingest.ShardWriter(tmp_path, retain_seconds=3600) as sink:
            assert not list(tmp_path.glob("*.npy"))
            assert (sink.offset, await sink.last_sequence("a")) == (2, 3)
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(rows(2))
    assert await followed(tmp_path, 1, start=None) == [2]


@on_asyncio
async def test_retention_counts_journals_and_keeps_every_producer(tmp_path):
    async with ingest.ShardWriter(tmp_path, retain_bytes=6000) as sink:
        for n in range(200):
            await sink.append(rows(n), producer=f"sensor-{n % 5}", sequence=n // 5)
            assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 6000
    async with ingest.ShardWriter(tmp_path) as sink:
        for n in range(200):
            assert await sink.append(rows(n), producer=f"sensor-{n % 5}", sequence=n // 5) is None


@on_asyncio
async def test_steady_light_traffic_expires_too(tmp_path, monkeypatch):
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    async with ingest.ShardWriter(tmp_path, retain_seconds=4000) as sink:
        for n in range(40):
            now += 500
            await sink(rows(n))
            os.utime(max(tmp_path.glob("*.npy")), (now, now))
            assert n - 10 <= stored(tmp_path)["id"][0] <= max(0, n - 7)


@on_asyncio
async def test_a_load_keeps_its_rows_while_retention_removes_them(tmp_path):
    async with ingest.ShardWriter(tmp_path, retain_bytes=4000) as sink:
        await sink(varied(0, 1, 2))
        async with at.open_archive(tmp_path) as archive:
            while (tmp_path / "00000000.rows.npy").exists():
                await sink(varied(3))
            assert_varied({name: await archive.read(name) for name in archive.specs})


@on_asyncio
async def test_a_load_of_more_shards_than_it_can_keep_names_retention(tmp_path, monkeypatch):
    monkeypatch.setattr(log_folder, "file_allowance", lambda: 0)
    async with ingest.ShardWriter(tmp_path, retain_bytes=4000) as sink:
        await sink(rows(0))
        async with at.open_archive(tmp_path) as archive:
            while (tmp_path / "00000000.rows.npy").exists():
                await sink(rows(3))
            with pytest.raises(ingest.OffsetError, match="retention has removed"):
                await archive.read("id")


async def test_a_follower_cannot_start_past_the_end(tmp_path):
    with pytest.raises(ingest.OffsetError, match="ends at offset 0, before 3"):
        await followed(tmp_path, 1, start=3)
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(rows(0, 1))
        with pytest.raises(ingest.OffsetError, match="ends at offset 2, before 3"):
            await followed(tmp_path, 1, start=3)
        async with ingest.follow(tmp_path, start=2) as follower:
            await sink(rows(2))
            assert (await anext(follower))[0] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it polls")
async def test_an_idle_follower_sleeps_until_a_commit(tmp_path, monkeypatch):
    polls, poll = [], Tail.poll
    monkeypatch.setattr(Tail, "poll", lambda *a: polls.append(1) or poll(*a))
    monkeypatch.setattr(watch, "_WATCHED_SECONDS", (3600, 3600))
    async with ingest.ShardWriter(tmp_path) as sink, ingest.follow(tmp_path) as follower:
        for n in range(3):
            with anyio.move_on_after(0.05):
                await anext(follower)
            assert len(polls) <= 2 + 20 * n
            await sink(rows(n))
            with anyio.fail_after(30):
                assert (await anext(follower))[0] == n


@on_asyncio
async def test_the_release_before_a_new_column_still_writes(tmp_path):
    before = {"specs": [at.TensorSpec("id", "i8", ())]}
    after = {"specs": [*before["specs"], at.TensorSpec("r", "f4", ())], "defaults": {"r": 0.5}}
    async with ingest.ShardWriter(tmp_path, **before) as old:
        await old(rows(0))
        async with ingest.ShardWriter(tmp_path, **after) as new:
            await new({**rows(1), "r": np.float32([2])})
            await old(rows(2))
    async with ingest.ShardWriter(tmp_path, **before) as old:
        await old(rows(3))
    assert (await at.load_dict(tmp_path))["r"].tolist() == [0.5, 2, 0.5, 0.5]


async def test_an_idle_shard_is_closed_by_time(tmp_path):
    async with ingest.ShardWriter(tmp_path, max_shard_seconds=0.02) as sink:
        await sink(rows(0))
        await until(lambda: b"sealed" in (tmp_path / ".00000000.commits.jsonl").read_bytes())
        await sink(rows(1))
    assert np.load(tmp_path / "00000001.rows.npy")["id"].tolist() == [1]


async def test_earlier_rows_read_as_a_new_columns_default(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(rows(0, 1))
    defaults = {"weight": np.float32(0.5), "note": "none", "ids": [np.array([7, 8])]}
    async with ingest.ShardWriter(tmp_path, defaults=defaults) as sink:
        await sink({**rows(2), "weight": np.ones(1, "f4"), "note": ["x"], "ids": [np.array([9])]})
        await sink(rows(3))
    async with (await at.Dataset.scan(tmp_path)).batches(4) as batches:
        scanned = await batches.get(0)
    for found in (scanned, await at.load_dict(tmp_path)):
        assert found["weight"].tolist() == [0.5, 0.5, 1, 0.5]
        assert found["note"].tolist() == ["none", "none", "x", "none"]
        assert [row.tolist() for row in found["ids"]] == [[7, 8], [7, 8], [9], [7, 8]]
    async with ingest.follow(tmp_path) as follower:
        assert (await anext(follower))[1]["note"].tolist() == ["none", "none"]


@pytest.mark.parametrize("device", [None, "cpu:0"])
async def test_ragged_rows_and_text_reach_every_reader(tmp_path, device):
    folders = [tmp_path / "a", tmp_path / "b"]
    for first, folder in zip((0, 30), folders, strict=True):
        async with ingest.ShardWriter(folder, max_shard_bytes=900) as sink:
            for each in range(first, first + 30, 3):
                await sink(varied(each, each + 1, each + 2))
    assert_varied(await at.load_dict(folders[0], device=device))
    data, seen = await at.Dataset.scan(folders), []
    assert data.specs["tokens"] == at.TensorSpec("tokens", "int32", (None,))
    async with data.batches(7, shuffle=True, device=device) as batches:
        async for batch in batches:
            assert_varied(batch)
            seen += batch["id"].tolist()
    assert sorted(seen) == list(range(60)) != seen
    async with ingest.follow(folders[1], start=1, max_rows=4, device=device) as follower:
        offset, batch = await anext(follower)
    assert (offset, batch["id"].tolist()) == (1, [31, 32, 33, 34])
    assert_varied(batch)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("00000001.rows.npy", "offsets 2 to 3 fail their checksum"),
        ("values/00000001.2.npy", "offsets 2 to 3 fail their checksum"),
        (None, "00000001.rows.npy' is missing"),
    ],
)
@on_asyncio
async def test_verify_finds_a_flipped_bit_and_a_gap(tmp_path, name, message):
    async with ingest.ShardWriter(tmp_path, max_shard_bytes=1) as sink:
        for each in (0, 2, 4):
            await sink(varied(each, each + 1))
    assert (await verify(tmp_path))[0] == 0
    if name is None:
        (tmp_path / "00000001.rows.npy").unlink()
        with pytest.raises(at.FormatError, match="offset 2 is missing"):
            await followed(tmp_path, 6)
    else:
        data = bytearray((tmp_path / name).read_bytes())
        data[-1 if "values" in name else -40] ^= 1
        (tmp_path / name).write_bytes(data)
    status, text = await verify(tmp_path)
    assert (status, message in text) == (1, True), text


@on_asyncio
async def test_a_follower_waits_for_a_folder_that_another_process_writes(tmp_path):
    code = """
    async def main():
        input()
        async with ingest.ShardWriter(sys.argv[1], max_shard_bytes=200) as sink:
            for each in range(100):
                await sink({"id": np.array([each])})
    asyncio.run(main())
    """
    seen = []
    with child(code, tmp_path / "log") as process, anyio.fail_after(60):
        async with ingest.follow(tmp_path / "log") as follower:
            print(file=process.stdin, flush=True)
            while len(seen) < 100:
                offset, batch = await anext(follower)
                assert offset == len(seen)
                seen += batch["id"].tolist()
    assert seen == list(range(100))


@on_asyncio
async def test_following_touches_few_of_many_shards(tmp_path, monkeypatch):
    async with ingest.ShardWriter(tmp_path, max_shard_bytes=1) as sink:
        for each in range(256):
            await sink(rows(each))
    calls, start_of = [], view.start_of
    monkeypatch.setattr(view, "start_of", lambda *a: calls.append(a) or start_of(*a))
    monkeypatch.setattr(log_folder._LocalFolder, "names", None)
    assert await followed(tmp_path, 2, start=200) == [200, 201]
    assert len(calls) < 30


@pytest.mark.parametrize("code", [errno.EINVAL, errno.EROFS])
@on_asyncio
async def test_a_log_on_a_read_only_file_system_can_be_followed(tmp_path, monkeypatch, code):
    def refuse(fd):
        raise OSError(code, os.strerror(code))

    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(rows(0, 1))
    monkeypatch.setattr(os, "fdatasync", refuse, raising=False)
    assert await followed(tmp_path, 2) == [0, 1]


async def test_closing_a_follower_ends_its_iteration(tmp_path):
    async def consume():
        assert [step async for step in follower] == []

    async with anyio.create_task_group() as tasks, ingest.follow(tmp_path) as follower:
        tasks.start_soon(consume)
        await anyio.wait_all_tasks_blocked()


@every_way
async def test_a_cancelled_step_of_a_follower_loses_nothing(canceller, tmp_path):
    async def step_once():
        seen.append((await anext(follower))[0])

    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(rows(0, 1, 2))
    for step in canceller.steps():
        async with ingest.follow(tmp_path, max_rows=1, device="cpu:0") as follower:
            seen = []
            await step_once()
            await canceller.cancels(step, step_once)
            while len(seen) < 3:
                await step_once()
        assert seen == [0, 1, 2]


async def test_a_marker_with_wrong_values_is_refused(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(rows(0))
    marker = json.loads((tmp_path / ".shards.json").read_text())
    (tmp_path / ".shards.json").write_text(json.dumps({**marker, "first_offset": -1}))
    with pytest.raises(at.FormatError, match="is damaged"):
        await followed(tmp_path, 1)


@pytest.mark.parametrize("stop", [-(2**62), 1])
async def test_recovery_removes_no_values_because_of_a_damaged_row(tmp_path, stop):
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink({"tokens": [np.arange(5)]})
    shard, values = tmp_path / "00000000.rows.npy", tmp_path / "values/00000000.0.npy"
    shard.write_bytes(shard.read_bytes()[:-8] + stop.to_bytes(8, "little", signed=True))
    with pytest.raises(at.FormatError, match="lacks values") if stop < 0 else nullcontext():
        async with ingest.ShardWriter(tmp_path):
            pass
    assert values.read_bytes().endswith(np.arange(5).tobytes())
