"""The ordinary side of the bounds on headers. `python -m trials limits` has the other."""

import io
import zipfile

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import assert_same, npy


def npz(save, tensors):
    save(file := io.BytesIO(), **tensors)
    return file.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_many_wide_tables_are_read_unless_a_limit_is_set(save):
    table = np.zeros(0, [(f"a_long_and_repetitive_column_name_{n}", "f4") for n in range(1000)])
    data = npz(save, {f"t{n}": table for n in range(24)})
    assert len(data) > 1 << 20 or save is np.savez_compressed
    assert [each.dtype for each in at.sync.load_dict(data).values()] == [table.dtype] * 24
    with pytest.raises(at.LimitError, match="headers together"):
        at.sync.load_dict(data, limits=at.Limits(max_header_bytes=100_000))


def test_a_header_that_unfolds_hugely_is_read_once_the_limit_is_raised():
    text = b"{'descr':'u1','fortran_order':False,'shape':(1,)}".ljust(60_000)
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + b"\7")
    with pytest.raises(at.LimitError, match="max_header_bytes=60000"):
        at.sync.load(file.getvalue())
    limits = at.Limits(max_header_bytes=60000)
    assert_same(at.sync.load(file.getvalue(), limits=limits), np.array([7], "u1"))


def test_the_greatest_rank_and_nesting_are_read():
    dtype = np.dtype("u1")
    for _ in range(32):
        dtype = np.dtype([("a", dtype)])
    for array in np.zeros((1,) * 64), np.zeros(1, dtype):
        assert_same(at.sync.load(npy(array)), array)


@pytest.mark.parametrize("sizes", [[1] * 50, [1] + [9000] * 49, [9000] + [1] * 49, [1, 2] * 25])
def test_records_load_up_to_the_limit_on_their_count(sizes):
    arrays = [np.full(size, number) for number, size in enumerate(sizes)]
    data, enough, short = npy(*arrays), at.Limits(max_tensors=50), at.Limits(max_tensors=49)
    for array, expected in zip(
        at.sync.load_dict(data, limits=enough).values(), arrays, strict=True
    ):
        assert_same(array, expected)
    with at.sync.open_archive(data, limits=enough) as archive:
        assert [spec.shape[0] for spec in archive.specs.values()] == sizes
    with pytest.raises(at.LimitError, match="max_tensors=49"):
        at.sync.load_dict(data, limits=short)
    with pytest.raises(at.LimitError, match="max_tensors=49"):
        at.sync.open_archive(data, limits=short).__enter__()


def test_too_many_records_are_refused_before_any_is_loaded():
    with at.ProactorPool() as pool:
        with pytest.raises(at.LimitError, match="max_tensors=49"):
            at.sync.load_dict(npy(np.ones(1)) * 50, limits=at.Limits(max_tensors=49), pool=pool)
        assert pool.stats().bytes_read == 0


def test_a_low_limit_on_tensors_leaves_room_for_metadata():
    metadata = {str(n): "" for n in range(1000)}
    at.sync.save(file := io.BytesIO(), {"x": np.ones(1)}, metadata=metadata, checksum=True)
    with at.sync.open_archive(file.getvalue(), limits=at.Limits(max_tensors=1)) as archive:
        assert archive.metadata == metadata


def test_a_group_that_is_linked_many_times_has_all_its_names(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as root:
        root["g/x"], root["g/y"], root["g/up"] = 1, 2, root
        for number in range(9):
            root[str(number)] = root["g"]
    assert len(at.sync.load_dict(tmp_path / "a.h5", limits=at.Limits(max_tensors=20))) == 20
