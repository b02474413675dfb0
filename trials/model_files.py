"""Builds torch and GGUF files byte by byte, with neither program, so any field can be wrong."""

import io
import pickle
import struct
import tarfile
import zipfile

import numpy as np

_STORAGES = {"float32": "Float", "int16": "Short", "uint8": "Byte", "bfloat16": "BFloat16"}


class Opcodes(bytes):
    """Part of a pickle that pushes one value."""


def named(module, name):
    return Opcodes(f"c{module}\n{name}\n".encode())


def called(module, name, *args):
    return Opcodes(named(module, name) + opcodes(args) + b"R")


def opcodes(value):
    if isinstance(value, Opcodes):
        return value
    if isinstance(value, dict):
        return b"}(%bu" % b"".join(opcodes(each) for pair in value.items() for each in pair)
    if isinstance(value, (list, tuple)):
        inner = b"".join(map(opcodes, value))
        return b"](%be" % inner if isinstance(value, list) else b"(%bt" % inner
    if isinstance(value, str):
        return b"X" + struct.pack("<I", len(value.encode())) + value.encode()
    return pickle.dumps(value, 2)[2:-1]


def tensor(key, storage, shape=None, strides=None, offset=0):
    """A view of the array `storage`, in elements; by default, all of it."""
    kind = named("torch", _STORAGES[storage.dtype.name] + "Storage")
    reference = Opcodes(opcodes(("storage", kind, key, "cpu", storage.size)) + b"Q")
    if shape is None:
        shape, strides = storage.shape, [step // storage.itemsize for step in storage.strides]
    view = reference, offset, tuple(shape), tuple(strides), False, {}
    return called("torch._utils", "_rebuild_tensor_v2", *view)


def torch_zip(value, storages, *, order="little", method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr("archive/data.pkl", b"\x80\2%b." % opcodes(value))
        archive.writestr("archive/byteorder", order)
        for key, array in storages.items():
            values = array.view(f"u{array.itemsize}")
            stored = values.astype(values.dtype.newbyteorder(order))
            archive.writestr(f"archive/data/{key}", stored.tobytes())
        archive.writestr("archive/version", "3\n")
    return file.getvalue()


def torch_legacy(value, storages):
    values = 0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}, value, list(storages)
    data = (struct.pack("<Q", array.size) + array.tobytes() for array in storages.values())
    return b"".join([*(b"\x80\2%b." % opcodes(each) for each in values), *data])


def tar(members, format=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def numbered(key):
    """A storage or a tensor, in the pickle of torch's first format."""
    return Opcodes(opcodes(str(key)) + b"Q")


def torch_tar(value, storages, tensors, views=()):
    """`tensors` maps numbers to a storage's number, a shape, strides and an offset."""

    def pickled(each):
        return b"\x80\2%b." % opcodes(each)

    kept, table = [pickled(len(storages))], [pickled(len(tensors))]
    for key, array in storages.items():
        kind = named("torch", _STORAGES[array.dtype.name] + "Storage")
        kept += pickled((key, "cpu", kind)), struct.pack("<q", array.size), array.tobytes()
    for key, (storage, shape, strides, offset) in tensors.items():
        fields = struct.pack(f"<{2 * len(shape) + 2}q", len(shape), *shape, *strides, offset)
        table += pickled((key, storage, named("torch", "FloatTensor"))), fields
    return tar(
        {
            "sys_info": pickled({"protocol_version": 1000, "little_endian": True}),
            "pickle": pickled(value),
            "tensors": b"".join(table),
            "storages": b"".join([*kept, pickled(list(views))]),
        }
    )


def inline(value, protocol=2):
    """What Python's own pickle makes of a value. Use one for each pickle: it has a memo."""
    return Opcodes(pickle.dumps(value, protocol)[2:-1])


def text(value, order="<"):
    return struct.pack(order + "Q", len(value.encode())) + value.encode()


def key(name, kind, value, order="<"):
    return text(name, order) + struct.pack(order + "I", kind) + value


def gguf(tensors, keys=(), *, order="<", version=3):
    """`tensors` maps names to a GGML type, a shape and bytes."""
    header = [b"GGUF", struct.pack(order + "IQQ", version, len(tensors), len(keys)), *keys]
    data = b""
    for name, (kind, shape, values) in tensors.items():
        fields = struct.pack(f"{order}I{len(shape)}QIQ", len(shape), *shape[::-1], kind, len(data))
        header.append(text(name, order) + fields)
        data += values + bytes(-len(values) % 32)
    head = b"".join(header)
    return head + bytes(-len(head) % 32) + data


def samples():
    """A checkpoint with views, nesting and an unknown object, and its storages."""
    a, b = np.arange(24, dtype="f4"), np.arange(6, dtype="i2").reshape(2, 3)
    value = {
        "model": {"w": tensor("0", a), "b": tensor("1", b)},
        "views": [tensor("0", a, (3, 2, 2), (1, 12, 3), 2), tensor("0", a, (2, 3), (1, 0), 5)],
        7: called("argparse", "Namespace", 0.5, None),
    }
    return value, {"0": a, "1": b}
