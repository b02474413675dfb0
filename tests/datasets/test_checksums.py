"""Epochs verify the checksums of the tensors that they read."""

import os
import pickle

import anyio
import numpy as np
import pytest
import safetensors.numpy

import asyncio_tensors as at
from asyncio_tensors._dataset import checksums
from asyncio_tensors._dataset.checksums import Verifier

from ..support.cancelling import every_way
from .support import epoch, held, numbers, table, write

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:shuffling remote data")]
ROWS = 120
X = table(ROWS)["x"]


def flip(path, values):
    """Change one bit of the file, where it has these values."""
    data = bytearray(path.read_bytes())
    data[data.index(values.tobytes())] ^= 1
    with open(path, "r+b") as file:
        file.write(data)


def safetensors_file(folder, columns, name="a"):
    at.sync.save(path := folder / f"{name}.safetensors", columns, checksum=True)
    return path, path


def npz(folder, columns, name="a"):
    return (write(folder / f"{name}.npz", columns),) * 2


def torch_zip(folder, columns):
    torch = pytest.importorskip("torch")
    torch.save({name: torch.from_numpy(each) for name, each in columns.items()}, folder / "a.pt")
    return folder, folder / "a.pt"


def sharded(folder, columns):
    at.sync.save(folder / "a.safetensors", columns, checksum=True, max_shard_bytes=2000)
    return folder, max(folder.glob("*.safetensors"), key=os.path.getsize)


def step(folder, columns):
    with at.sync.Checkpoints(folder) as checkpoints:
        checkpoints.save(1, columns)
    [path] = folder.glob("*/*.safetensors")
    return path.parent, path


def damaged(make, folder, row=70):
    source, path = make(folder, table(ROWS))
    assert numbers(list(at.sync.scan(source).iter_batches(50))) == list(range(ROWS))
    flip(path, X[row])
    return at.sync.scan(source)


def raises(data, size=8, **options):
    try:
        list(data.iter_batches(size, **options))
    except at.ChecksumError as error:
        assert "is damaged" in str(error)  # noqa: PT017
        return True
    return False


@pytest.fixture
def large(monkeypatch):
    """The test's tensors count as large, and as too large for the page cache."""
    monkeypatch.setattr(checksums, "_SPARE_BYTES", 0)
    monkeypatch.setattr(checksums, "_PIECE_BYTES", 250)
    monkeypatch.setattr(checksums, "_STEP_BYTES", 1000)
    monkeypatch.setattr(checksums, "warm_up_bytes", lambda: 0)


@pytest.fixture
def reads(monkeypatch):
    """The size of each piece that is read only to be checked."""
    sizes, read = [], Verifier._read

    def counted(self, transfer, unit, digest, start, stop):
        sizes.append(stop - start)
        return read(self, transfer, unit, digest, start, stop)

    monkeypatch.setattr(Verifier, "_read", counted)
    return sizes


@pytest.mark.parametrize("make", [safetensors_file, npz, torch_zip, sharded, step])
def test_a_small_file_is_checked_before_its_first_row(tmp_path, make):
    data = damaged(make, tmp_path)
    for options in ({}, {"shuffle": True}, {"rank": 1, "world_size": 3, "device": "cpu:0"}):
        with data.iter_batches(8, **options) as batches:
            for call in (batches.__next__, batches.__next__, lambda b=batches: b.get(0)):
                with pytest.raises(at.ChecksumError, match="'x' is damaged"):
                    call()
    assert raises(data.select([0]))
    assert held(tmp_path) == []


def test_a_shuffle_checks_what_fits_its_warm_up_first(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_SPARE_BYTES", 0)
    with pytest.raises(at.ChecksumError):
        next(iter(damaged(npz, tmp_path).iter_batches(8, shuffle=True)))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("row", [0, 119])
def test_a_large_file_is_checked_as_the_epoch_goes(tmp_path, large, reads, shuffle, row):
    data = damaged(npz, tmp_path, row)
    reads.clear()
    with data.iter_batches(8, shuffle=shuffle, read_ahead=0) as batches:
        next(batches)
        assert 0 < sum(reads) <= 2000
        with pytest.raises(at.ChecksumError):
            list(batches)
        assert batches.state_dict()["position"] < ROWS
    assert raises(data, 7, shuffle=shuffle, drop_last=True)
    assert raises(data, shuffle=shuffle, start_row=110)
    assert raises(data.split(0.2)[0], shuffle=shuffle)
    assert raises(data.windows(9, stride=4), shuffle=shuffle)
    assert raises(data.select(np.arange(ROWS) % 2 == 0), shuffle=shuffle)
    with data.iter_batches(50, shuffle=shuffle) as batches:
        batches.get(2), batches.get(0)
        with pytest.raises(at.ChecksumError):
            batches.get(1)


def test_a_few_rows_do_not_cost_a_large_tensor(tmp_path, large, reads):
    data = at.sync.scan(npz(tmp_path, table(ROWS))[0])
    for part in (data.select([5, 0]), data.split(0.9)[0], data.split(0.9)[0].shard(1, 2)):
        list(part.iter_batches(4))
    assert reads == []


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_and_shards_divide_the_large_files(tmp_path, large, reads, shuffle):
    paths = [npz(tmp_path, table(40, 40 * n), str(n))[0] for n in range(3)]
    ways = [
        lambda data, rank: raises(data, 2, shuffle=shuffle, rank=rank, world_size=4),
        lambda data, rank: raises(pickle.loads(pickle.dumps(data.shard(rank, 4))), shuffle=shuffle),
    ]
    for rank in range(4):
        assert not ways[0](at.sync.scan(paths), rank)
    assert sum(reads) == ROWS * 68
    flip(paths[1], X[50])
    for way in ways:
        assert any(way(at.sync.scan(paths), rank) for rank in range(4))
    for data in (at.sync.scan(paths), at.sync.scan(paths).select(range(ROWS - 1, -1, -2))):
        found = [raises(data.shard(rank, 19).shard(0, 1), shuffle=shuffle) for rank in range(19)]
        assert sum(found) == 1  # as Ray's tasks read them


def test_a_resumed_epoch_leaves_out_the_files_that_are_done(tmp_path, large, reads):
    data = at.sync.scan([npz(tmp_path, table(40, 40 * n), str(n))[0] for n in range(3)])
    list(data.iter_batches(8, start_row=85))
    assert sum(reads) == 40 * 68


def test_a_file_is_checked_once_unless_it_is_written_to(tmp_path, reads):
    path, _ = npz(tmp_path, table(1000))
    data = at.sync.scan(path)
    list(data.iter_batches(99))
    assert sum(reads) == 68_000
    for part in (data, data.shard(0, 2), pickle.loads(pickle.dumps(data))):
        list(part.iter_batches(99, shuffle=True))
    assert sum(reads) == 68_000
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock is coarse
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    flip(path, table(1, 500)["x"])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert raises(data)


def test_a_file_without_checksums_is_read_in_the_quick_way(tmp_path):
    safetensors.numpy.save_file(table(9), tmp_path / "a.safetensors")
    with at.sync.scan(tmp_path).iter_batches(4) as batches:
        assert batches._handle._gatherer.simple


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("suffix", [".deflated.npz", ".fortran-deflated.npz", ".fortran.npz"])
def test_a_part_of_a_tensor_that_is_decoded(tmp_path, suffix, shuffle):
    path = write(tmp_path / f"a{suffix}", table(ROWS))
    assert not raises(at.sync.scan(path).split(0.5)[0], shuffle=shuffle)
    crc = np.load(path).zip.getinfo("x.npy").CRC
    path.write_bytes(path.read_bytes().replace(crc.to_bytes(4, "little"), b"1234"))
    for part in (at.sync.scan(path), at.sync.scan(path).split(0.5)[0]):
        assert raises(part, shuffle=shuffle)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("where", [np.arange(1050, 1054), np.array([50, 55, 60])])
def test_values_and_offsets(tmp_path, large, where, shuffle):
    path, _ = safetensors_file(tmp_path, {"t": list(np.arange(1000, 1600).reshape(-1, 5))})
    flip(path, where)
    assert raises(at.sync.scan(path), shuffle=shuffle)


@pytest.mark.parametrize("size", [1, 8, 200])
async def test_an_epoch_in_order_fetches_nothing_twice(tmp_path, server, large, reads, size):
    rows = [np.arange(n % 7) for n in range(ROWS)]
    columns = table(ROWS) | {"t": rows}
    path, _ = await anyio.to_thread.run_sync(safetensors_file, tmp_path, columns)
    data = await at.Dataset.scan(server.put("a", path.read_bytes()))
    assert numbers(await epoch(data, size)) == list(range(ROWS))
    assert reads == []
    flip(path, X[70])
    data = await at.Dataset.scan(server.put("b", path.read_bytes()))
    for shuffle in (False, True):
        with pytest.raises(at.ChecksumError):
            await epoch(data, 40, shuffle=shuffle)


@every_way
async def test_a_cancelled_check_is_made_again(tmp_path, large, canceller):
    path, _ = npz(tmp_path, table(9))
    for step in canceller.steps():
        async with (await at.Dataset.scan(path)).batches(9) as batches:
            await canceller.cancels(step, lambda batches=batches: batches.get(0))
            assert numbers([await anext(batches)]) == list(range(9))
            assert batches._gatherer.simple
        assert held(tmp_path) == []
