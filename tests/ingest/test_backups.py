"""A backup is a whole log at every moment, here or in a bucket."""

import itertools
import os
import re
import shutil
from pathlib import Path

import anyio
import pytest
from prometheus_client.core import CollectorRegistry
from werkzeug import Response

import asyncio_tensors as at
from asyncio_tensors import ingest
from asyncio_tensors._log import folder as log_folder
from asyncio_tensors._log.folder import LogFolder
from asyncio_tensors._log.shard import Shard
from asyncio_tensors.ingest import _backups

from ..cli.conftest import cli  # noqa: F401
from ..io.remote.conftest import isolated  # noqa: F401
from ..io.remote.test_buckets import s3  # noqa: F401
from ..support.cancelling import every_way
from .tools import batch_of, files_of, followed, ids_in, on_asyncio, until

pytestmark = pytest.mark.anyio
SMALL = {"max_shard_bytes": 420}


async def append(sink, numbers):
    return [await sink.append(batch_of(n), producer="p", sequence=n) for n in numbers]


@pytest.fixture(params=["folder", "bucket"])
def target(request, tmp_path):
    if request.param == "folder":
        return tmp_path / "backup", {}
    bucket = request.getfixturevalue("s3")
    return bucket.url("logs/a"), {"storage_options": bucket.options}


@pytest.fixture
def puts(monkeypatch):
    """The names that are written. `puts.failing` is the number of one that fails."""

    class Puts(list):
        failing = None

    async def put(self, name, pieces):
        if len(names) == names.failing:
            raise OSError("the target is down")
        names.append(name)
        await real(self, name, pieces)

    names, real = Puts(), LogFolder.put
    monkeypatch.setattr(LogFolder, "put", put)
    return names


async def test_there_and_back_while_the_log_is_written(tmp_path, target, puts):
    where, options = target
    async with ingest.ShardWriter(log := tmp_path / "log", **SMALL) as sink:
        assert await ingest.backup(log, where, **options) == 0
        for count in 2, 7, 8:
            await append(sink, range(sink.offset, count))
            puts.clear()
            assert await ingest.backup(log, where, **options) == count
            assert await ids_in(where, **options) == list(range(count))
        assert len(puts) <= 6
        puts.clear()
        await ingest.backup(log, where, **options)
        assert not puts
    restored = tmp_path / "restored"
    assert await ingest.backup(where, restored, **options) == 8
    assert await followed(restored, 8) == list(range(8))
    async with ingest.ShardWriter(restored, backup=where, **options) as sink:
        assert await append(sink, range(6, 10)) == [None, None, 8, 9]
    assert await ids_in(where, **options) == list(range(10))
    assert len(await at.Dataset.scan(where, **options)) == 10


@on_asyncio
async def test_a_copy_that_fails_at_any_step_leaves_a_whole_log(tmp_path, puts):
    async with ingest.ShardWriter(log := tmp_path / "log", **SMALL) as sink:
        await append(sink, range(2))
        await ingest.backup(log, tmp_path / "first")
        await append(sink, range(2, 7))
    for failing, start in itertools.product(range(11), ["first", None]):
        copy, restored = (tmp_path / f"{name}-{failing}-{start}" for name in ("copy", "restored"))
        if start:
            shutil.copytree(tmp_path / start, copy)
        puts.clear()
        puts.failing = failing
        with pytest.raises(OSError, match="down"):
            await ingest.backup(log, copy)
        puts.failing = None
        if start or failing:
            count = await ingest.backup(copy, restored)
            assert not count or await ids_in(copy) == list(range(count))
            async with ingest.ShardWriter(restored) as sink:
                assert await append(sink, range(7)) == [*[None] * count, *range(count, 7)]
        assert await ingest.backup(log, copy) == 7
        assert await ids_in(copy) == list(range(7))


@every_way
async def test_a_cancelled_copy_leaves_no_lock(canceller, tmp_path):
    async with ingest.ShardWriter(tmp_path / "log") as sink:
        await append(sink, range(2))
    for step in canceller.steps():
        await canceller.cancels(step, lambda: ingest.backup(tmp_path / "log", tmp_path / "copy"))
    assert await ingest.backup(tmp_path / "log", tmp_path / "copy") == 2


@on_asyncio
async def test_a_target_with_other_rows_is_left_alone(tmp_path):
    log, fork, other, copy = (tmp_path / name for name in ("log", "fork", "other", "copy"))
    async with ingest.ShardWriter(log) as sink, ingest.ShardWriter(other) as another:
        await append(sink, range(2))
        await append(another, range(5))
        await ingest.backup(log, fork)
        await append(sink, [2])
        await ingest.backup(log, copy)
    before = files_of(copy)
    with pytest.raises(at.FormatError, match="has rows that are not in"):
        await ingest.backup(fork, copy)
    async with ingest.ShardWriter(fork) as sink:
        await append(sink, [7, 8])
    for source, why in (fork, "has rows that are not in"), (other, "another log"):
        with pytest.raises(at.FormatError, match=why):
            await ingest.backup(source, copy, allow_loss=True)
    with pytest.raises(ValueError, match="onto itself"):
        await ingest.backup(copy, copy)
    assert files_of(copy) == before


@on_asyncio
async def test_rows_that_retention_took_between_two_copies_are_a_loss(tmp_path):
    async with ingest.ShardWriter(log := tmp_path / "log", retain_bytes=3000) as sink:
        await append(sink, range(2))
        await ingest.backup(log, copy := tmp_path / "copy")
        await append(sink, range(2, 20))
    with pytest.raises(at.FormatError, match="retention has removed the next rows"):
        await ingest.backup(log, copy)
    await ingest.backup(log, copy, allow_loss=True)
    await ingest.backup(copy, tmp_path / "restored", allow_loss=True)
    with pytest.raises(at.FormatError, match="is missing"):
        await ids_in(copy)
    assert await ids_in(copy, skip_unreadable=True) == [0, 1, *await ids_in(log)]
    async with ingest.ShardWriter(tmp_path / "restored") as sink:
        assert await append(sink, [0, 20]) == [None, 20]


async def test_retention_waits_for_a_bucket_that_is_down(tmp_path, s3, monkeypatch):  # noqa: F811
    def metric(name):
        return registry.get_sample_value(f"asyncio_tensors_{name}", {"service": "log"})

    monkeypatch.setattr(_backups, "_LONGEST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(_backups, "_FIRST_PAUSE_SECONDS", 0.01)
    up, s3.script = s3.script, lambda _: Response(status=500)
    options = {"storage_options": {**s3.options, "retries": 0}}
    sink = ingest.ShardWriter(tmp_path, retain_bytes=4000, backup=s3.url("log"), **options)
    (registry := CollectorRegistry()).register(ingest.Metrics({"log": sink}))
    async with sink:
        await append(sink, range(20))
        await until(lambda: metric("backup_failures_total"))
        assert (metric("backup_lag_rows"), metric("commit_seconds_count")) == (20, 20)
        assert metric("log_bytes") == sum(map(len, files_of(tmp_path).values())) > 4000
        assert await ids_in(tmp_path) == list(range(20))
        s3.script = up
        await until(lambda: metric("log_bytes") <= 4000)
        assert 0 < metric("backup_lag_rows") < 10
    assert await ids_in(s3.url("log"), **options) == list(range(20))
    s3.script = lambda _: Response(status=500)
    with pytest.raises(OSError):  # noqa: PT011
        async with ingest.ShardWriter(tmp_path, backup=s3.url("log"), **options) as sink:
            await append(sink, [20])
    assert (await ids_in(tmp_path))[-1] == 20


@on_asyncio
async def test_two_writers_share_a_target(tmp_path):
    options = {"retain_bytes": 4000, "backup": tmp_path / "copy"}
    async with (
        ingest.ShardWriter(tmp_path / "log", **options) as one,
        ingest.ShardWriter(tmp_path / "log", **options) as other,
    ):
        for n in range(30):
            await append((one, other)[n % 2], [n])
    assert await ids_in(tmp_path / "copy") == list(range(30))


def test_the_command(cli, tmp_path):  # noqa: F811
    shutil.copytree(Path(__file__).with_name("version_3"), "log")
    assert cli("backup", "log", "copy").succeeded().out == "ok: the copy ends at offset 7\n"
    assert "5 of 5 rows have a checksum" in cli("verify", "copy").succeeded().out
    flip(Path("copy/00000001.rows.npy"))
    assert "repaired from" in cli("backup", "log", "copy", "--verify")[2]
    cli("verify", "copy").succeeded()
    cli("backup", "nothing", "new").failed("nothing")
    cli("backup", "log", "http://127.0.0.1:1/").failed("must be a folder")
    Path("log/00000002.rows.npy").unlink()
    cli("backup", "log", "new").failed("is missing", "--allow-loss")
    status, out, err = cli("backup", "log", "new", "--allow-loss")
    assert (status, out) == (0, b"ok: the copy ends at offset 5\n")
    assert "any rows from offset 5 on are lost" in err


async def write(folder, numbers, **options):
    async with ingest.ShardWriter(folder, **options) as sink:
        await append(sink, numbers)


async def interrupted(source, target, puts, *, after):
    puts.clear()
    puts.failing = after
    with pytest.raises(OSError, match="down"):
        await ingest.backup(source, target)
    puts.failing = None


async def expire(folder):
    await write(folder, [], retain_seconds=1e-9)
    assert not list(folder.glob("*.npy"))


@on_asyncio
async def test_rows_of_an_interrupted_copy_do_not_outlive_a_restore(tmp_path, puts):
    log, copy, restored = (tmp_path / name for name in ("log", "copy", "restored"))
    async with ingest.ShardWriter(log) as sink:
        await append(sink, [0])
        await ingest.backup(log, copy)
        await append(sink, [100])
        await interrupted(log, copy, puts, after=1)
    with pytest.raises(at.FormatError, match="last copy did not finish"):
        await write(copy, [])
    await ingest.backup(copy, restored)
    await write(restored, [])
    await write(restored, [1], backup=copy)
    assert await ids_in(copy) == [0, 1]


@on_asyncio
async def test_a_copy_onto_a_log_that_a_writer_has_opened_resumes(tmp_path, puts):
    await write(log := tmp_path / "log", [0], backup=(copy := tmp_path / "copy"))
    await write(copy, [])
    await write(log, [1])
    await interrupted(log, copy, puts, after=2)
    assert await ids_in(copy) == [0]
    assert await ingest.backup(log, copy) == 2


@on_asyncio
async def test_a_shard_that_expires_after_all_its_rows_were_copied_is_no_loss(tmp_path):
    async with ingest.ShardWriter(log := tmp_path / "log") as sink:
        await append(sink, [0])
        await ingest.backup(log, copy := tmp_path / "copy")
    await expire(log)
    await write(log, [1], backup=copy)
    assert await ids_in(copy) == [0, 1]
    async with ingest.ShardWriter(copy) as sink:
        assert await append(sink, [1, 2]) == [None, 2]


@on_asyncio
async def test_a_log_that_has_diverged_is_refused_even_once_that_part_has_expired(tmp_path):
    await write(log := tmp_path / "log", [0], backup=(old := tmp_path / "old"))
    await write(log, range(1, 9), backup=(copy := tmp_path / "copy"))
    await write(old, [100])
    await expire(old)
    await write(old, [101])
    for allow_loss in False, True:
        with pytest.raises(at.FormatError, match="has rows that are not in"):
            await ingest.backup(old, copy, allow_loss=allow_loss)
    assert await ids_in(copy) == list(range(9))


@on_asyncio
async def test_backups_go_on_after_damage_once_its_loss_is_allowed(tmp_path):
    await write(log := tmp_path / "log", range(4), max_shard_bytes=1)
    (log / "00000001.rows.npy").unlink()
    await ingest.backup(log, copy := tmp_path / "copy", allow_loss=True)
    await write(log, [4], backup=copy)
    assert await ids_in(copy, skip_unreadable=True) == [0, 2, 3, 4]


@on_asyncio
async def test_a_live_shard_is_synced_before_it_is_copied(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(log_folder, "sync_file", lambda fd, times: synced.add(os.fstat(fd).st_ino))
    async with ingest.ShardWriter(log := tmp_path / "log") as sink:
        await sink(batch_of(0))
        await ingest.backup(log, tmp_path / "copy")
    assert synced == {path.stat().st_ino for path in log.glob("*00000000*")}


@on_asyncio
async def test_a_shard_that_the_target_has_lost_is_copied_again(tmp_path):
    await write(log := tmp_path / "log", range(4), max_shard_bytes=1, backup=tmp_path / "copy")
    (tmp_path / "copy" / "00000001.rows.npy").unlink()
    await ingest.backup(log, tmp_path / "copy")
    assert await ids_in(tmp_path / "copy") == [0, 1, 2, 3]


@pytest.mark.parametrize("down", [False, True])
async def test_a_writer_that_is_cancelled_backs_up_or_says_what_is_left(
    tmp_path, puts, caplog, down
):
    with anyio.CancelScope() as scope:
        async with ingest.ShardWriter(tmp_path / "log", backup=tmp_path / "copy") as sink:
            await append(sink, range(2))
            puts.failing = len(puts) if down else None
            scope.cancel()
            await anyio.sleep_forever()
    assert ("2 rows that are not backed up" in caplog.text) == down
    assert down or await ids_in(tmp_path / "copy") == [0, 1]


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@on_asyncio
@pytest.mark.parametrize("opened", [True, False])
async def test_a_restore_repairs_any_shard_of_its_target(tmp_path, puts, opened):
    await write(log := tmp_path / "log", [1, 2, 5], max_shard_bytes=1)  # each has ragged values
    await ingest.backup(log, copy := tmp_path / "copy")
    whole = {n: data for n, data in files_of(log).items() if "000" in n}
    snapshot = whole[journal := ".00000000.commits.jsonl"].index(b"producers")
    harms = [(n, -1) for n in whole if n != ".00000002.commits.jsonl"]
    for index, (name, place) in enumerate([*harms, (journal, snapshot)]):
        shutil.copytree(log if opened else copy, damaged := tmp_path / str(index))
        flip(damaged / name, place)
        puts.clear()
        assert await ingest.backup(copy, damaged) == 3
        assert whole.items() <= files_of(damaged).items(), name
        assert len({re.search(r"\d{8}", n)[0] for n in puts if "000" in n}) == 1


@on_asyncio
async def test_a_restore_repairs_a_journal_that_has_outlived_its_shard(tmp_path):
    async with ingest.ShardWriter(log := tmp_path / "log") as sink:
        for n in range(20):  # so many that later journals build on one snapshot of them
            await sink.append(batch_of(n), producer=f"{n:0200}", sequence=0)
    await write(log, range(3), max_shard_bytes=1)
    await expire(log)
    await ingest.backup(log, copy := tmp_path / "copy")
    first, _, *_ = sorted(copy.glob(".*.jsonl"))
    flip(log / first.name)
    await ingest.backup(copy, log)
    assert (log / first.name).read_bytes() == first.read_bytes()


@on_asyncio
async def test_a_restore_that_cannot_repair_fails_and_destroys_nothing(tmp_path, caplog):
    log, copy, cut = (tmp_path / name for name in ("log", "copy", "cut"))
    await write(log, range(1, 3))
    await write(log, [3], backup=copy)
    flip(copy / "00000000.rows.npy")
    await ingest.backup(copy, cut, allow_loss=True)  # it lacks row 1, which is whole in the log
    flip(log / "values" / "00000000.1.npy", 128)  # the first value of row 0
    before = files_of(log)
    for source in copy, cut:
        with pytest.raises(at.FormatError, match="has no whole copy"):
            await ingest.backup(source, log)
        assert files_of(log) == before
    await ingest.backup(copy, log, allow_loss=True)
    assert "fail their checksum" in caplog.text


@on_asyncio
async def test_a_damaged_log_with_newer_rows_is_backed_up_and_then_repaired(tmp_path):
    await write(log := tmp_path / "log", range(2), backup=(copy := tmp_path / "copy"))
    await write(log, [2])
    flip(log / "00000000.rows.npy")
    before = files_of(log)
    with pytest.raises(at.FormatError, match="has rows that are not in"):
        await ingest.backup(copy, log)
    assert files_of(log) == before
    await ingest.backup(log, copy)
    await ingest.backup(copy, log)
    assert await ids_in(log) == [0, 1, 2]


@on_asyncio
async def test_a_backup_reads_its_targets_rows_only_to_verify(tmp_path, target, monkeypatch):
    async def rows(self, start, stop):
        read.append((self.folder.where, self.number))
        return await real(self, start, stop)

    async def rotting(self, name, pieces):
        async def flipped():
            data = b"".join([bytes(piece) async for piece in pieces])
            yield data[:-1] + bytes([data[-1] ^ 1])

        await put(self, name, flipped() if name == "00000000.rows.npy" else pieces)

    (where, options), read, real, put = target, [], Shard.raw_rows, LogFolder.put
    await write(log := tmp_path / "log", range(2), max_shard_bytes=1)
    with monkeypatch.context() as patch:
        patch.setattr(LogFolder, "put", rotting)
        await ingest.backup(log, where, **options)
    monkeypatch.setattr(Shard, "raw_rows", rows)
    await write(log, [2], backup=where, **options)
    await write(log, [3])
    await ingest.backup(log, where, **options)
    assert set(read) == {(str(log), 2), (str(log), 3)}
    with pytest.raises(at.FormatError):
        await ids_in(where, **options)
    await ingest.backup(log, where, verify=True, **options)
    assert await ids_in(where, **options) == [0, 1, 2, 3]


@on_asyncio
async def test_a_salvaged_log_goes_on_to_its_old_target(tmp_path):
    await write(log := tmp_path / "log", [0], backup=(copy := tmp_path / "copy"))
    await write(log, [1, 2])
    await write(log, [3])
    flip(log / "00000001.rows.npy")
    await ingest.backup(log, new := tmp_path / "new", allow_loss=True)
    with pytest.raises(at.FormatError, match="--allow-loss"):
        await ingest.backup(new, copy)
    await ingest.backup(new, copy, allow_loss=True)
    await write(new, [4], backup=copy)
    assert await ids_in(copy, skip_unreadable=True) == [0, 1, 3, 4]


@on_asyncio
@pytest.mark.parametrize("version", [1, 2, 3])
async def test_a_whole_log_of_any_version_needs_no_repair(tmp_path, puts, version):
    shutil.copytree(Path(__file__).with_name(f"version_{version}"), log := tmp_path / "log")
    for count in range(2):  # as it was, and once it has shards of this version too
        if count:
            row = {name: rows[:1] for name, rows in (await at.load_dict(log)).items()}
            async with ingest.ShardWriter(log) as sink:
                await sink(row)
        await ingest.backup(log, copy := tmp_path / "copy")
        puts.clear()
        await ingest.backup(log, copy, verify=True)
        await ingest.backup(copy, log)
        assert set(puts) <= {".shards.json"}
