"""Datasets of logs, which are live, damaged, or in a bucket."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._dataset import gather, log_shards
from asyncio_tensors._log import shard as shard_module
from asyncio_tensors._log.folder import _LocalFolder

from ..io.remote.test_buckets import s3  # noqa: F401
from .support import column, epoch, held

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:shuffling remote data")]
every_path = pytest.mark.parametrize(
    "how", [{}, {"shuffle": True}, {"shuffle": True, "mmap": False}], ids=str
)
RETAINING = {"max_shard_bytes": 1, "retain_bytes": 16_000}


def rows(start, count=10):
    ids = np.arange(start, start + count)
    tokens = [np.full(n % 4, n, "i4") for n in ids]
    return {"id": ids, "tokens": tokens, "label": [f"名{n}" for n in ids]}


async def write(folder, *starts):
    """A shard of ten rows from each."""
    async with ingest.ShardWriter(folder, max_shard_bytes=1) as sink:
        for start in starts:
            await sink(rows(start))
    return folder


def checked(batches):
    ids = [n for batch in batches for n in batch["id"].tolist()]
    assert [r.tolist() for b in batches for r in b["tokens"]] == [[n] * (n % 4) for n in ids]
    assert [text for batch in batches for text in batch["label"]] == [f"名{n}" for n in ids]
    return ids


async def ids_of(data, **how):
    ids = checked(await epoch(data, 7, **how))
    return sorted(ids) if how.get("shuffle") else ids


async def scanned(source, **options):
    return await ids_of(await at.Dataset.scan(source, **options))


async def outlive(sink, folder, shard):
    """Append until retention has removed that shard."""
    while (folder / f"{shard:08}.rows.npy").exists():
        await sink(rows(sink.offset))


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.fixture(params=["here", "bucket"])
def place(request, tmp_path):
    """Gives the root of a copy of `tmp_path` as it is then, and the options to read that."""
    bucket = request.getfixturevalue("s3") if request.param == "bucket" else None

    def copy():
        if bucket is None:
            return str(tmp_path), {}
        prefix = os.urandom(4).hex()
        for path in filter(Path.is_file, tmp_path.rglob("*")):
            bucket.put(f"{prefix}/{path.relative_to(tmp_path).as_posix()}", path.read_bytes())
        return bucket.url(prefix), {"storage_options": bucket.options}

    return copy


async def test_a_log_is_its_committed_rows_alone(tmp_path, place):
    log = await write(tmp_path / "log", 0, 10)
    await at.save(log / "export.safetensors", await at.load_dict(log))
    for litter in ".unfinished", ".new", "00000002.rows.npy.new":
        shutil.copy(log / "00000001.rows.npy", log / litter)
    with open(log / "00000001.rows.npy", "ab") as file:
        file.write(bytes(400))
    root, options = place()
    for source in "", "/log", "/log/*", "/log/*.npy", "/log/**", "/l*", "/**":
        data = await at.Dataset.scan(root + source, **options)
        assert (len(data), data.first_offset) == (20, 0)
    assert await ids_of(data) == await ids_of(data, shuffle=True) == [*range(20)]
    for source in "/log/*1.rows.npy", "/log/00000001.rows.npy":
        data = await at.Dataset.scan(root + source, **options)
        assert (await ids_of(data), data.first_offset) == ([*range(10, 20)], 10)
    assert (await at.Dataset.scan(root + "/log/*.safetensors", **options)).first_offset is None


async def test_several_logs_but_never_two_copies_of_one(tmp_path, place):
    await write(tmp_path / "log-10", 10)
    await write(tmp_path / "log-2", 0)
    await write(tmp_path / "log-3")
    root, options = place()
    for source in root, root + "/*", root + "/*/*.rows.npy":
        data = await at.Dataset.scan(source, **options)
        assert (await ids_of(data), data.first_offset) == ([*range(20)], None)
    with pytest.raises(FileNotFoundError, match="no rows yet"):
        await at.Dataset.scan(root + "/log-3", **options)
    await ingest.backup(tmp_path / "log-2", tmp_path / "backup")
    root, options = place()
    with pytest.raises(at.FormatError, match=r"backup.* and .*log-2.* are copies of one log"):
        await at.Dataset.scan(root, **options)


async def test_what_a_log_lacks_is_an_error(tmp_path, place):
    log = await write(tmp_path / "log", 0, 10, 20)
    shutil.copytree(log, tmp_path / "bare", ignore=shutil.ignore_patterns(".*"))
    (log / "00000001.rows.npy").unlink()
    root, options = place()
    for tail in "", "/*.rows.npy":
        with pytest.raises(at.FormatError, match=r"00000001.rows.npy' is missing.*skip_unreadable"):
            await at.Dataset.scan(f"{root}/log{tail}", **options)
        with pytest.raises(at.FormatError, match=r"marker '.shards.json'; copy the hidden"):
            await at.Dataset.scan(f"{root}/bare{tail}", **options)
    with pytest.raises(at.FormatError, match=r"marker '.shards.json'"):
        await at.Dataset.scan(f"{root}/bare/00000000.rows.npy", **options)
    rest = await at.Dataset.scan(f"{root}/log", skip_unreadable=True, **options)
    assert (await ids_of(rest), rest.first_offset) == ([*range(10), *range(20, 30)], None)


@pytest.mark.parametrize(
    ("file", "byte"), [("00000001.rows.npy", -80), ("values/00000001.1.npy", -1)]
)
async def test_no_damaged_row_is_given(tmp_path, place, file, byte):
    flip(await write(tmp_path / "log", 0, 10, 20) / file, byte)
    root, options = place()
    data = await at.Dataset.scan(f"{root}/log", **options)
    one = await at.Dataset.scan({"id": f"{root}/log/00000001.rows.npy"}, **options)
    for part in [one] if options else [data, data.select([29, 11]), data.shard(5, 10), one]:
        for how in {}, {"shuffle": True}, {"shuffle": True, "mmap": False}:
            async with part.batches(30, **how) as batches:
                with pytest.raises(at.ChecksumError, match="offsets 10 to 19"):
                    await (batches.get(0) if how.get("mmap", True) else anext(batches))
    assert await ids_of(data.select([25, 3])) == [25, 3]


@every_path
@pytest.mark.parametrize("commit", [3, 50])
async def test_each_commit_is_verified_once_until_its_file_is_written_to(
    tmp_path, monkeypatch, how, commit
):
    monkeypatch.setattr(log_shards, "_BLOCK_BYTES", 64)
    async with ingest.ShardWriter(tmp_path) as sink:
        for start in range(0, 150, commit):
            await sink({"id": np.arange(start, start + commit)})
    crcs, real = [], shard_module._crcs
    monkeypatch.setattr(shard_module, "_crcs", lambda p: crcs.extend(got := real(p)) or got)
    data = await at.Dataset.scan(tmp_path)
    for _ in range(2):
        assert sorted(await column(data, "id", read_ahead=0, **how)) == [*range(150)]
        assert len(crcs) == 150 // commit
    windows = data.windows(40, stride=55)
    assert sorted((await column(windows, "id", **how)).tolist()) == [
        [*range(start, start + 40)] for start in (0, 55, 110)
    ]
    path = tmp_path / "00000000.rows.npy"
    monkeypatch.setattr(log_shards, "_SAMPLE_BYTES", 8)
    data = await at.Dataset.scan(tmp_path)
    await epoch(data, 16, **how)
    flip(path, -8 * 75)
    for damaged in data, data.windows(40, stride=55):
        with pytest.raises(at.ChecksumError):
            await epoch(damaged, 16, **how)


@every_path
async def test_an_epoch_has_the_rows_of_the_scan_while_the_log_grows(tmp_path, how):
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(rows(0, 30))
        data, found = await at.Dataset.scan(tmp_path), []
        async with data.batches(7, read_ahead=0, **how) as batches:
            async for batch in batches:
                found.append(batch)
                await sink(rows(sink.offset))
    np.save(tmp_path / "ids.npy", np.arange(30))
    order = await column(await at.Dataset.scan(tmp_path / "ids.npy"), **how)
    assert checked(found) == order.tolist()


async def test_an_epoch_over_a_bucket_goes_on_while_backups_arrive(tmp_path, s3):  # noqa: F811
    url, options, found = s3.url("log"), {"storage_options": s3.options}, []
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink(rows(0))
        await ingest.backup(tmp_path, url, **options)
        copy = pickle.dumps(await at.Dataset.scan(url, **options))
        assert s3.options["aws_secret_access_key"].encode() not in copy
        async with pickle.loads(copy).batches(4, read_ahead=0, **options) as batches:
            async for batch in batches:
                found.append(batch)
                await sink(rows(sink.offset))
                await ingest.backup(tmp_path, url, **options)
    assert checked(found) == [*range(10)]
    assert await scanned(url, **options) == [*range(40)]


async def test_in_order_a_shard_is_fetched_once_for_all_columns(tmp_path, s3):  # noqa: F811
    url, options, fetched = s3.url("log"), {"storage_options": s3.options}, []
    values = np.random.default_rng(0).random((2000, 128))
    async with ingest.ShardWriter(tmp_path, backup=url, **options) as sink:
        for part in np.split(values, 10):
            await sink({"a": part, "b": part, "c": part})
    data = await at.Dataset.scan(url, **options)

    def note(request):
        if request.path.endswith(".npy") and request.range:
            fetched.extend(stop - start for start, stop in request.range.ranges)

    s3.script = note
    [batch] = await epoch(data, 2000)
    assert all(np.array_equal(each, values) for each in batch.values())
    assert 1 <= sum(fetched) / (3 * values.nbytes) < 1.2


async def test_shards_behind_http_need_no_listing(tmp_path, server):
    await write(tmp_path, 0, 10)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        server.put(f"log/{path.relative_to(tmp_path).as_posix()}", path.read_bytes())
    urls = [server.url(f"log/0000000{n}.rows.npy") + "?token=hidden" for n in range(2)]
    data = await at.Dataset.scan(urls)
    assert (await ids_of(data), data.first_offset) == ([*range(20)], 0)
    assert b"hidden" not in pickle.dumps(data)


@every_path
async def test_retention_spares_an_epoch_that_has_begun_and_is_named_by_the_next(tmp_path, how):
    async with ingest.ShardWriter(tmp_path, **RETAINING) as sink:
        for start in 0, 10, 20:
            await sink(rows(start))
        data = await at.Dataset.scan(tmp_path)
        async with (
            data.batches(7, read_ahead=0, **how) as begun,
            data.batches(7, read_ahead=0, **how) as entered,
        ):
            first = await anext(begun)
            await outlive(sink, tmp_path, 0)
            assert sorted(checked([first, *[batch async for batch in begun]])) == [*range(30)]
            assert sorted(checked([batch async for batch in entered])) == [*range(30)]
        with pytest.raises(at.SourceChangedError, match=r"retention has removed.*scan the log"):
            await epoch(data, 7, **how)
        assert await ids_of(data.select([25, 24]), **how) in ([25, 24], [24, 25])
    assert held(tmp_path) == []
    with pytest.raises(FileNotFoundError, match="retention has removed"):
        await at.Dataset.scan(tmp_path / "00000000.rows.npy")


async def test_only_so_many_files_are_held(tmp_path, monkeypatch):
    monkeypatch.setattr(gather, "file_allowance", lambda: 8)
    logs = [await write(tmp_path / "a", 0, 10), await write(tmp_path / "b", 20, 30)]
    async with (await at.Dataset.scan(logs)).batches(7) as batches:
        assert ["00000000" in name for name in held(tmp_path)] == [True] * 8
        assert checked([batch async for batch in batches]) == [*range(40)]


@pytest.mark.parametrize(
    ("anyio_backend", "canceller"), [("asyncio", "scope"), ("uvloop", "repeated")], indirect=True
)
async def test_a_cancelled_epoch_holds_no_file(canceller, tmp_path):
    data = await at.Dataset.scan({"id": await write(tmp_path, 0)})
    for step in canceller.steps():
        await canceller.cancels(step, lambda: epoch(data, 10))
        assert held(tmp_path) == []


@pytest.mark.parametrize("last_removed", [0, 1])
@pytest.mark.parametrize("reader", ["scan", "load_dict"])
async def test_retention_at_any_moment_of_a_scan_or_a_load(
    tmp_path, monkeypatch, reader, last_removed
):
    """The folder changes from one state to the other just before each read in turn."""
    before, log, after = tmp_path / "before", tmp_path / "log", tmp_path / "after"
    async with ingest.ShardWriter(after, max_shard_bytes=1, retain_bytes=4000) as sink:
        for start in 0, 10:
            await sink(rows(start))
        shutil.copytree(after, before)
        await outlive(sink, after, last_removed)
    assert (before / "00000000.rows.npy").exists()
    late, real, reads = await scanned(after), _LocalFolder._read, 0

    def read(folder, *arguments):
        nonlocal reads
        if (reads := reads + 1) == moment:
            shutil.rmtree(log)
            shutil.copytree(after, log)
        return real(folder, *arguments)

    monkeypatch.setattr(_LocalFolder, "_read", read)
    for moment in range(1, 100):
        shutil.rmtree(log, ignore_errors=True)
        shutil.copytree(before, log)
        reads = 0
        if reader == "load_dict":
            ids = checked([await at.load_dict(log)])
        else:
            data = await at.Dataset.scan(log)
            ids = [*range(data.first_offset, data.first_offset + len(data))]
        assert ids in ([*range(20)], [*range(10, 20)], late)
        if reads < moment:
            break


@every_path
async def test_another_log_in_its_place_is_not_read(tmp_path, how):
    log = await write(tmp_path / "log", 0)
    await ingest.backup(log, tmp_path / "fork")
    data = await at.Dataset.scan(await write(log, 10))
    await write(tmp_path / "fork", 20)
    for other, why in ("fork", "its bytes differ"), ("new", "another log"), (None, "gone"):
        await write(tmp_path / "new", 0, 10)
        shutil.rmtree(log)
        if other:
            (tmp_path / other).rename(log)
        with pytest.raises(at.SourceChangedError, match=why):
            await epoch(data, 7, **how)


@every_path
async def test_added_columns_have_their_defaults(tmp_path, how):
    await write(tmp_path, 0)
    defaults = {"weight": np.float32(2), "note": "none"}
    async with ingest.ShardWriter(tmp_path, defaults=defaults) as sink:
        await sink({**rows(10, 2), "weight": np.ones(2, "f4"), "note": ["a", "b"]})
    [batch] = await epoch(await at.Dataset.scan(tmp_path), 12, **how)
    order = np.argsort(checked([batch]))
    assert batch["weight"][order].tolist() == [2] * 10 + [1] * 2
    assert batch["note"][order].tolist() == ["none"] * 10 + ["a", "b"]


@every_path
@pytest.mark.parametrize(("version", "first"), [(1, 0), (2, 2), (3, 2)])
async def test_every_version(version, first, how):
    folder = Path(__file__).parents[1] / "ingest" / f"version_{version}"
    data, whole = await at.Dataset.scan(folder), await at.load_dict(folder)
    [batch] = await epoch(data, 99, **how)
    assert (data.first_offset, batch.keys()) == (first, whole.keys())
    for name, values in whole.items():
        for place, number in enumerate(batch["id"].tolist()):
            assert np.array_equal(batch[name][place], values[number - first])


async def test_first_offset_is_kept_by_runs_of_rows(tmp_path):
    async with ingest.ShardWriter(tmp_path, **RETAINING) as sink:
        await sink(rows(0))
        await outlive(sink, tmp_path, 0)
    data = await at.Dataset.scan({"id": tmp_path, "label": tmp_path})
    for part in data, data.split(0.5)[1], pickle.loads(pickle.dumps(data.shard(2, 3))):
        assert part.first_offset == (await column(part, "id"))[0] >= 10
    assert data.select([1]).first_offset is None


@pytest.mark.parametrize("mmap", [True, False])
async def test_a_shard_that_is_replaced_during_an_epoch_gives_no_row_of_the_new(tmp_path, mmap):
    for value in 1, 2:
        async with ingest.ShardWriter(tmp_path / f"{value}", max_shard_bytes=20_000) as sink:
            for _ in range(4):
                await sink({"x": np.full((256, 8), value)})
    data, found = await at.Dataset.scan(tmp_path / "1"), []
    async with data.select(np.arange(1024)[::-1]).batches(4, read_ahead=4096, mmap=mmap) as batches:
        async for batch in batches:
            found += batch["x"][:, 0].tolist()
            if len(found) == 8:
                (tmp_path / "2/00000000.rows.npy").replace(tmp_path / "1/00000000.rows.npy")
    assert found == [1] * 1024


async def test_a_shard_that_is_cut_short_during_an_epoch_has_changed(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        await sink({"x": np.ones((1000, 100))})

    async def read_on():
        async for _ in batches:
            pass

    data = await at.Dataset.scan(tmp_path)
    async with data.batches(8, shuffle=True, read_ahead=0) as batches:
        await anext(batches)
        os.truncate(tmp_path / "00000000.rows.npy", 5000)
        with pytest.raises(at.SourceChangedError):
            await read_on()
