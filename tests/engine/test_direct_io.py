"""Cold files reach a device without passing through the page cache."""

import errno
import os

import numpy as np
import pytest

import asyncio_tensors as at
from asyncio_tensors._io.files import FileSource

from ..support.arrays import assert_all_same, noise, safetensors
from ..support.system import replaced

pytestmark = pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs O_DIRECT")

ARRAYS = {
    "odd": noise(1001),
    "large": noise(700_001, "f4"),
    "empty": noise(0),
    **{f"small{n}": noise(333 + n, "i8", seed=n) for n in range(40)},
    "last": noise(300_003),
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    (path := tmp_path / "a.safetensors").write_bytes(safetensors(ARRAYS))
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct I/O")
    monkeypatch.setattr(FileSource, "_is_cached", lambda *_: False)
    return path


@pytest.fixture
def direct_reads():
    """The bytes that each read with `O_DIRECT` gave."""
    import fcntl

    counts = []

    def spy(preadv, fd, *args):
        count = preadv(fd, *args)
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            counts.append(count)
        return count

    with replaced("preadv", spy):
        yield counts


def load(path, *args, direct_io=True, staging_bytes=1 << 20, **options):
    with at.ProactorPool(staging_bytes=staging_bytes, direct_io=direct_io) as pool:
        return at.sync.load_dict(path, *args, device="cpu:0", pool=pool, **options)


@pytest.mark.parametrize("staging_bytes", [100_000, 1 << 20, 64 << 20])
def test_tensors_at_any_offset_up_to_the_last_byte(path, direct_reads, staging_bytes):
    assert_all_same(load(path, staging_bytes=staging_bytes), ARRAYS)
    assert sum(direct_reads) >= ARRAYS["large"].nbytes


def test_some_of_the_tensors(path, direct_reads):
    names = ["large", "small7", "last"]
    assert_all_same(load(path, names), {name: ARRAYS[name] for name in names})
    assert direct_reads


def test_a_byte_swap_and_a_checksum(path, direct_reads):
    np.savez(path := path.with_suffix(".npz"), a=(array := np.arange(500_001, dtype=">f8")))
    assert np.array_equal(load(path)["a"], array)
    damaged = bytearray(path.read_bytes())
    damaged[2_000_000] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(at.ChecksumError):
        load(path)
    assert direct_reads


@pytest.mark.parametrize("direct_io", [None, False])
def test_a_file_that_fits_in_memory_is_cached_unless_asked(path, direct_reads, direct_io):
    assert_all_same(load(path, direct_io=direct_io), ARRAYS)
    assert not direct_reads


def test_a_warm_file_is_read_from_the_cache(path, direct_reads, monkeypatch):
    monkeypatch.setattr(FileSource, "_is_cached", lambda *_: True)
    assert_all_same(load(path), ARRAYS)
    assert not direct_reads


def test_a_file_system_that_refuses_is_read_in_the_ordinary_way(path, monkeypatch):
    real_open = os.open

    def refuse(name, flags, *args):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real_open(name, flags, *args)

    monkeypatch.setattr(os, "open", refuse)
    assert_all_same(load(path), ARRAYS)
