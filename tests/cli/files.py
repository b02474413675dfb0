"""Files as the formats' own libraries write and read them."""

import io
import os
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy


def sample():
    rng = np.random.default_rng(0)
    return {
        "odd": rng.integers(0, 255, 3, np.uint8),
        "wide": rng.random((5, 7, 11), np.float32),
        "empty": np.zeros((0, 4), np.int16),
        "scalar": np.array(2.5),
        "long": rng.integers(-9, 9, (2, 150)),
    }


def records(*arrays):
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


def write(kind, tensors, stem="in"):
    path = Path(f"{stem}.{kind}")
    if kind == "npy":
        path.write_bytes(records(*tensors.values()))
    elif kind == "safetensors":
        safetensors.numpy.save_file(tensors, path)
    elif kind.endswith("npz"):
        (np.savez if kind == "npz" else np.savez_compressed)(path, **tensors)
    else:
        with h5py.File(path, "w", track_order=True) as file:
            for name, array in tensors.items():
                packed = kind != "h5" and array.size > 1
                file.create_dataset(name, data=array, compression="gzip" if packed else None)
    return path


def read(path):
    path = Path(path)
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    if path.suffix == ".h5":
        with h5py.File(path) as file:
            return {name: file[name][...] for name in file}
    with path.open("rb") as file:
        if path.suffix == ".npz":
            return dict(np.load(file))
        found = {}
        while file.peek(1):
            found[f"arr_{len(found)}"] = np.load(file)
        return found


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def damage(path, array):
    """Change one bit of `array` where it lies in the file."""
    data = bytearray(Path(path).read_bytes())
    data[data.index(array.tobytes("A")) + array.nbytes // 2] ^= 1
    Path(path).write_bytes(data)


def listed():
    return sorted(os.listdir())
