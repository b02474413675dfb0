from pathlib import Path

import h5py
import numpy as np
import pytest

import asyncio_tensors as at

from .files import damage, sample, write

pytestmark = pytest.mark.usefixtures("tiny_pieces")


def both_ways(cli, path):
    return cli("verify", path), cli("verify", "-", stdin=Path(path).read_bytes())


@pytest.mark.parametrize("kind", ["npy", "npz", "deflated.npz", "safetensors", "chunked.h5"])
def test_it_says_whether_there_were_checksums(cli, kind):
    for result in both_ways(cli, write(kind, sample())):
        assert result.succeeded().out.startswith("ok: read 5 tensors, 3.9 KiB; ")
        assert ("every checksum matches" if "npz" in kind else "no checksums") in result.out


@pytest.mark.parametrize("path", ["in.npz", "in.safetensors"])
def test_each_damaged_tensor_is_named(cli, path):
    rng = np.random.default_rng(0)
    tensors = {name: rng.random(size) for name, size in zip("abcde", [4, 4, 4, 99, 4], strict=True)}
    at.sync.save(path, tensors, checksum=True)
    for name in "bd":
        damage(path, tensors[name])
    for result in both_ways(cli, path):
        assert (result.status, result.out) == (1, "")
        first, second = result.err.splitlines()
        assert "'b' is damaged" in first
        assert "'d' is damaged" in second


def test_the_checksum_of_a_large_deflated_member(cli):
    path = write("deflated.npz", {"x": np.arange(500)})
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\1\2") + 16] ^= 1
    path.write_bytes(data)
    cli("verify", path).failed("'x' is damaged", "CRC-32", status=1)


@pytest.mark.parametrize("kind", ["npy", "safetensors"])
def test_missing_and_extra_bytes(cli, kind):
    path = write(kind, sample())
    whole = path.read_bytes()
    for data in (whole[:-1], whole[:-1000], whole + b"more", b""):
        path.write_bytes(data)
        for result in both_ways(cli, path):
            result.failed(status=1)


def test_a_file_that_cannot_be_opened_is_not_called_damaged(cli):
    cli("verify", "missing.npy").failed("'missing.npy': No such file or directory", status=2)


def test_a_missing_shard_is_damage(cli):
    at.sync.save("model", sample(), max_shard_bytes=2000)
    next(Path("model").glob("*00002-of-*")).unlink()
    result = cli("verify", "model")
    result.failed("which is missing", status=1)
    assert result.err.count("00002-of-") == 1


def test_the_checksums_of_hdf5(cli):
    wide = sample()["wide"]
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("wide", data=wide, chunks=wide.shape, fletcher32=True)
    assert "every checksum matches" in cli("verify", "a.h5").succeeded().out
    damage("a.h5", wide)
    cli("verify", "a.h5").failed("'wide'", status=1)
