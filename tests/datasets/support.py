import os

import h5py
import numpy as np
import safetensors.numpy


def table(rows, first=0, shape=(5, 3)):
    """Column y numbers the rows, and every value of x follows from that number."""
    y = np.arange(first, first + rows, dtype=np.int64)
    return {"x": values_of(y, shape), "y": y}


def values_of(y, shape):
    cells = np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)
    return y.astype(np.int32).reshape(-1, *[1] * len(shape)) * 10_007 + cells


def _hdf5(**options):
    def write(path, columns):
        with h5py.File(path, "w") as file:
            for name, array in columns.items():
                chunks = {"chunks": (min(7, len(array)), *array.shape[1:])} if options else {}
                file.create_dataset(name, data=array, **chunks, **options)

    return write


def _fortran(save):
    return lambda path, columns: save(path, **{n: np.asfortranarray(a) for n, a in columns.items()})


def _rows(path, columns):
    dtype = [(name, array.dtype, array.shape[1:]) for name, array in columns.items()]
    rows = np.zeros(len(columns["y"]), dtype)
    for name, array in columns.items():
        rows[name] = array
    np.save(path, rows)


WRITERS = {
    ".npz": lambda path, columns: np.savez(path, **columns),
    ".deflated.npz": lambda path, columns: np.savez_compressed(path, **columns),
    ".fortran.npz": _fortran(np.savez),
    ".fortran-deflated.npz": _fortran(np.savez_compressed),
    ".safetensors": lambda path, columns: safetensors.numpy.save_file(columns, path),
    ".h5": _hdf5(),
    ".gzip.h5": _hdf5(compression="gzip"),
    ".rows.npy": _rows,
}


def write(path, columns):
    WRITERS[path.name[path.name.index(".") :]](path, columns)
    return path


def write_shards(folder, counts, suffix=".safetensors", shape=(5, 3)):
    starts = np.cumsum([0, *counts]).tolist()
    return [
        write(folder / f"part-{index}{suffix}", table(count, starts[index], shape))
        for index, count in enumerate(counts)
    ]


def numbers(batches):
    """The rows that these batches hold, after checking every value in them."""
    for batch in batches:
        assert batch["x"].dtype == np.int32
        np.testing.assert_array_equal(batch["x"], values_of(batch["y"], batch["x"].shape[1:]))
    return [number for batch in batches for number in batch["y"].tolist()]


async def epoch(data, size, **options):
    async with data.batches(size, **options) as batches:
        return [batch async for batch in batches]


async def column(data, name="arr_0", **options):
    return np.concatenate([batch[name] for batch in await epoch(data, 16, **options)])


def held(folder):
    """The files in `folder` that this process has open or mapped."""
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    with open("/proc/self/maps") as maps:
        return [line for line in [*links, *maps] if str(folder) in line]
