"""A packed tensor's bytes keep their type from a load to a save."""

import io
import json

import numpy as np
import pytest

import asyncio_tensors as at

from ..support.arrays import entry, raw_safetensors

BYTES = bytes(range(6))


def packed(code="F4", shape=(2, 6)):
    header = {"w": entry(code, shape, 0, 6), "u": entry("U8", (2, 3), 6, 12)}
    return raw_safetensors(header, 2 * BYTES)


def described(data):
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return {name: (each["dtype"], each["shape"]) for name, each in header.items()}


def by_save(file, tensors):
    at.sync.save(file, tensors, dtype="float16")


def by_writer(file, tensors):
    specs = [at.TensorSpec(name, each.dtype, each.shape) for name, each in tensors.items()]
    with at.sync.open_writer(file, specs=specs) as writer:
        for array in tensors.values():
            writer.write(array)


def by_message(file, tensors):
    with at.sync.open_writer(file) as writer:
        writer.send(tensors)


def first_message(data, device):
    with at.sync.open_reader(data, device=device) as reader:
        return reader.receive()


@pytest.mark.parametrize("device", [None, "cpu:0"])
@pytest.mark.parametrize("read", [at.sync.load_dict, first_message])
@pytest.mark.parametrize("write", [by_save, by_writer, by_message])
@pytest.mark.parametrize(("code", "shape"), [("F4", [2, 6]), ("F6_E2M3", [2, 4])])
def test_safetensors_keeps_the_type(read, write, device, code, shape):
    tensors = read(packed(code, shape), device=device)
    assert (tensors["w"].dtype, tensors["w"].dtype.metadata) == (np.uint8, {"packed": code})
    write(file := io.BytesIO(), tensors)
    assert described(file.getvalue()) == {"w": (code, shape), "u": ("U8", [2, 3])}
    assert file.getvalue().endswith(2 * BYTES)


def test_what_cannot_keep_the_type_refuses():
    w = at.sync.load(packed(), "w")
    for format in "npy", "npz", "hdf5":
        with pytest.raises(at.FormatError, match=f"packed as F4, which {format} cannot hold"):
            at.sync.save(io.BytesIO(), w, format=format)
    with pytest.raises(TypeError, match="packed as F4"):
        at.sync.save(io.BytesIO(), {"w": w}, dtype={"w": "f4"})
    with at.sync.open_writer(file := io.BytesIO()) as writer:
        writer.write(w.view("uint8"))
        with pytest.raises(at.FormatError, match="packed as F4"):
            writer.write(w)
    assert at.sync.load(file.getvalue()).tobytes() == BYTES
