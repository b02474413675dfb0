"""Opening a log destroys nothing that was acknowledged, and reading gives no wrong row."""

import errno
import itertools
import shutil
from contextlib import contextmanager, suppress
from unittest import mock

import pytest

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._log.head import File

from .tools import batch_of, files_of, followed, ids_in, on_asyncio, verify

pytestmark = [pytest.mark.anyio, on_asyncio]
SHARD = "00000000.rows.npy"


async def produce(folder, count, **options):
    """As a producer resumes."""
    async with ingest.ShardWriter(folder, **options) as sink:
        last = await sink.last_sequence("p")
        for n in range(0 if last is None else last + 1, count):
            await sink.append(batch_of(n), producer="p", sequence=n)


def restore(files, folder):
    shutil.rmtree(folder, ignore_errors=True)
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


async def states(folder, count, **options):
    """The files of a log after each commit, while its writer is open."""
    found = []
    async with ingest.ShardWriter(folder, **options) as sink:
        for n in range(count):
            await sink.append(batch_of(n), producer="p", sequence=n)
            found.append(files_of(folder))
    return found


@pytest.mark.parametrize("closed", [False, True])
async def test_no_flipped_bit_loses_a_row_or_repeats_one(tmp_path, closed):
    files = (await states(tmp_path / "log", 3))[-1]
    files = files_of(tmp_path / "log") if closed else files
    places = [(n, i) for n, data in files.items() for i in range(0, len(data), 23)]
    flips = [(*place, 1 << n % 8) for n, place in enumerate(places)]
    flips += [(SHARD, i, 1 << bit) for i in (39, 40) for bit in range(8)]  # its count
    for name, place, bit in flips:
        (data := bytearray(files[name]))[place] ^= bit
        folder = restore(damaged := {**files, name: bytes(data)}, tmp_path / "copy")
        with suppress(at.FormatError):
            in_progress = not closed and (name, place) == (SHARD, 40)  # as the last commit looks
            assert await ids_in(folder) in ([0, 1, 2], in_progress and [0, 1]), (name, place)
        try:
            await produce(folder, 4)
        except at.FormatError:
            assert files_of(folder) == damaged, (name, place)
            continue
        with suppress(at.FormatError):
            assert await ids_in(folder) == [0, 1, 2, 3], (name, place)
        assert (folder / SHARD).read_bytes()[64:].startswith(damaged[SHARD][64:])


async def test_a_count_that_is_too_low_is_mended(tmp_path):
    await produce(tmp_path, 9)
    (tmp_path / SHARD).write_bytes(
        (whole := (tmp_path / SHARD).read_bytes()).replace(b" 9,", b" 1,", 1)
    )
    with pytest.raises(at.FormatError, match="lacks rows that its journal has"):
        await at.load_dict(tmp_path)
    await produce(tmp_path, 9)
    assert (tmp_path / SHARD).read_bytes() == whole


@pytest.mark.slow
async def test_any_copy_of_a_live_log_resumes_exactly_or_is_refused_with_a_cure(tmp_path):
    """Each kind of file is copied at a moment of its own."""
    moments, refused = await states(tmp_path / "log", 5, max_shard_bytes=420), 0
    kinds = [".jsonl", ".rows.npy", ".1.npy"]
    for times in itertools.product(range(5), repeat=3):
        files = {".shards.json": moments[0][".shards.json"]}
        for kind, time in zip(kinds, times, strict=True):
            files |= {name: data for name, data in moments[time].items() if name.endswith(kind)}
        folder = restore(files, tmp_path / "copy")
        try:
            await produce(folder, 6)
        except at.FormatError as error:
            assert "backup --allow-loss" in str(error), times  # noqa: PT017
            assert files_of(folder) == files, times
            shutil.rmtree(folder := tmp_path / "salvaged", ignore_errors=True)
            await ingest.backup(tmp_path / "copy", folder, allow_loss=True)
            await produce(folder, 6)
            refused += 1
        assert await ids_in(folder) == list(range(6)), times
    assert 0 < refused < 125


async def test_an_archive_keeps_the_shards_that_retention_removed(tmp_path):
    async with ingest.ShardWriter(tmp_path / "log", max_shard_bytes=1, retain_bytes=3000) as sink:
        for n in range(12):
            await sink(batch_of(n))
            await sink._ask(lambda writer: writer.finish_shard())
            shutil.copytree(tmp_path / "log", tmp_path / "archive", dirs_exist_ok=True)
    assert (await ids_in(tmp_path / "log"))[0] > 3
    async with ingest.ShardWriter(tmp_path / "archive") as sink:
        await sink(batch_of(12))
    await ingest.backup(tmp_path / "archive", tmp_path / "copy")
    assert await ids_in(tmp_path / "archive") == await ids_in(tmp_path / "copy") == list(range(13))
    async with ingest.ShardWriter(tmp_path / "archive", retain_bytes=3000):
        assert not (tmp_path / "archive" / SHARD).exists()


async def test_a_copy_without_its_hidden_files_is_refused(tmp_path):
    await produce(tmp_path / "log", 2)
    files = {n: data for n, data in files_of(tmp_path / "log").items() if n[0] != "."}
    copy = restore(files, tmp_path / "copy")
    for call in produce(copy, 2), at.load_dict(copy), ingest.backup(copy, tmp_path / "new"):
        with pytest.raises(
            (at.FormatError, IsADirectoryError), match=r"its marker '\.shards\.json'"
        ):
            await call
    assert files_of(copy) == files


@pytest.mark.parametrize("lost", [[".rows.npy"], [".jsonl"], [".rows.npy", ".jsonl"]])
@pytest.mark.parametrize("number", range(3))
async def test_a_missing_shard_is_an_error(tmp_path, number, lost):
    await produce(folder := tmp_path / "log", 4, max_shard_bytes=1)
    for path in folder.glob(f"*0000000{number}.*"):
        if path.name.endswith(tuple(lost)):
            path.unlink()
    for read in at.load_dict(folder), at.load(folder, "id"), followed(folder, 4):
        with pytest.raises(at.FormatError, match="missing"):
            await read
    status, text = await verify(folder)
    assert (status, "missing" in text) == (1, True)
    if ".rows.npy" in lost:
        assert await ids_in(folder, skip_unreadable=True) == [n for n in range(4) if n != number]


async def test_no_writer_goes_on_without_the_newest_shard(tmp_path):
    await produce(tmp_path, 2, max_shard_bytes=1)
    (tmp_path / "00000001.rows.npy").unlink()
    with pytest.raises(at.FormatError, match=r"00000001\.rows\.npy' is missing"):
        await produce(tmp_path, 3)


@pytest.mark.parametrize("name", [SHARD, "values/00000000.1.npy"])
async def test_every_reader_verifies_the_commits_that_it_touches(tmp_path, name):
    await produce(folder := tmp_path / "log", 4)
    (data := bytearray((folder / name).read_bytes()))[-20 if name == SHARD else -1] ^= 1
    (folder / name).write_bytes(data)
    reads = [at.load_dict(folder), at.load(folder, "id", region=3), followed(folder, 4)]
    for read in *reads, ingest.backup(folder, tmp_path / "copy"):
        with pytest.raises(at.ChecksumError, match="offsets 3 to 3"):
            await read
    assert await followed(folder, 3, max_rows=3) == [0, 1, 2]


async def test_a_closed_shard_with_a_damaged_journal_gets_no_new_checksums(tmp_path):
    async with ingest.ShardWriter(tmp_path) as sink:
        for n in range(3):
            await sink(batch_of(n))
    [journal] = tmp_path.glob(".*.jsonl")
    journal.write_bytes(journal.read_bytes().replace(b'"rows": 2', b'"rows": 0'))
    before = files_of(tmp_path)
    with pytest.raises(at.FormatError, match="is damaged at offset"):
        await produce(tmp_path, 1)
    assert files_of(tmp_path) == before


@contextmanager
def no_room_for_a_marker():
    def whole(path, data, real=File.whole):
        if path.endswith(".shards.json"):
            raise OSError(errno.ENOSPC, "full")
        return real(path, data)

    with mock.patch.object(File, "whole", staticmethod(whole)):
        yield


async def test_retention_on_a_full_disk_leaves_a_log_that_opens(tmp_path):
    await produce(tmp_path, 3, max_shard_bytes=1)
    with no_room_for_a_marker():
        await produce(tmp_path, 3, retain_seconds=1e-9)
    assert [path.name for path in tmp_path.glob("*.npy")] == ["00000002.rows.npy"]
    await produce(tmp_path, 3, retain_seconds=1e-9)
    await produce(tmp_path, 4)
    assert await ids_in(tmp_path) == [3]


async def test_a_copy_that_is_opened_on_a_full_disk_shows_its_later_rows(tmp_path):
    await produce(tmp_path / "log", 1, backup=(copy := tmp_path / "copy"))
    with no_room_for_a_marker():
        sink = await ingest.ShardWriter(copy).__aenter__()
    await sink(batch_of(1))
    await sink.aclose()
    assert await ids_in(copy) == [0, 1]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"\xff"])
@pytest.mark.parametrize("number", [0, 1])
async def test_a_salvage_keeps_what_is_whole_and_says_what_is_not(tmp_path, caplog, damage, number):
    for count in 3, 6, 9:
        await produce(tmp_path / "log", count)
    shard = tmp_path / "log" / f"0000000{number}.rows.npy"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(at.FormatError, match="--allow-loss"):
        await ingest.backup(tmp_path / "log", tmp_path / "plain")
    new = tmp_path / "new"
    assert await ingest.backup(tmp_path / "log", new, allow_loss=True) == 9
    lost = 3 * number + 2
    assert caplog.messages == [f"'{tmp_path}/log': the rows at offsets {lost} to {lost} are lost"]
    await produce(new, 10)
    assert await ids_in(new, skip_unreadable=True) == [n for n in range(10) if n != lost]


@pytest.mark.parametrize("ragged", [False, True])
async def test_a_salvage_without_a_whole_marker_keeps_the_producers(tmp_path, ragged):
    batch = batch_of(1) if ragged else {"id": batch_of(1)["id"]}
    async with ingest.ShardWriter(log := tmp_path / "log") as sink:
        await sink.append(batch, producer="p", sequence=0)
    data = (marker := log / ".shards.json").read_bytes()
    marker.write_bytes(data.replace(b'"first_offset": 0', b'"first_offset": 1') if ragged else b"")
    await ingest.backup(log, new := tmp_path / "new", allow_loss=True)
    async with ingest.ShardWriter(new) as sink:
        assert [await sink.append(batch, producer="p", sequence=n) for n in (0, 1)] == [None, 1]


async def test_a_shard_that_numpy_would_refuse_is_damaged(tmp_path):
    await produce(tmp_path, 1)
    (tmp_path / SHARD).write_bytes(b"\x92" + (tmp_path / SHARD).read_bytes()[1:])
    with pytest.raises(at.FormatError, match="is not a shard"):
        await ids_in(tmp_path)
