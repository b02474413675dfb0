"""The metadata of torch.distributed.checkpoint, beside Python's own unpickler with stand-ins."""

import io
import pickle
import tempfile
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

import asyncio_tensors as at
from asyncio_tensors._formats import DcpMetadata
from trials.model_files import Opcodes, called, named, opcodes, tensor, torch_zip

from . import common

TOKENS = [
    *(opcodes(name) for name in ("offset", "sizes", "transform_descriptors", "__1_0.distcp", "..")),
    *(named("torch", name) for name in ("Size", "int16", "complex32", "float4_e2m1fn_x2")),
    *(b"q\0", b"h\0", b"\x94", b"2", b"0", b")\x81}b", b"K\0", b"N", b"\x8a\x08" + b"\x7f" * 8),
]


def _made(kind, state=None, **fields):
    kind = named("torch.distributed.checkpoint.metadata", kind)
    return Opcodes(kind + b")\x81" + opcodes(fields if state is None else state) + b"b")


def _size(sizes):
    return called("torch", "Size", tuple(map(int, sizes)))


def chunk_file(array):
    """As `torch.save` writes it, with its axes in the order that they have in memory."""
    array = array.copy("K")
    strides = [step // array.itemsize for step in array.strides]
    storage = array.ravel("K")
    return torch_zip(tensor("0", storage, array.shape, strides), {"0": storage})


class Folder:
    """Builds what torch's own writer does, with no torch, so any field can be wrong."""

    def __init__(self):
        self.files, self.described, self.paths, self.stored = {}, {}, {}, {}
        self.chunks = {}

    def _store(self, rank, data, index, **fields):
        file = self.files.setdefault(name := f"__{rank}_0.distcp", bytearray())
        fields = {"relative_path": name, "offset": len(file), "length": len(data), **fields}
        self.stored[_made("MetadataIndex", **index)] = _made("_StorageInfo", **fields)
        file += data
        return name, fields["offset"]

    def value(self, path, data, **fields):
        self.paths[fqn := ".".join(map(str, path))] = path
        self.described[fqn] = _made("BytesStorageMetadata")
        self._store(0, data, {"fqn": fqn}, **fields)

    def tensor(self, path, array, edges=(), *, boxes=None, encode=chunk_file, **fields):
        """`edges` cut the first axes. Each box is another rank's."""
        self.paths[fqn := ".".join(map(str, path))] = path
        cuts = [*edges, *[()] * (array.ndim - len(edges))]
        spans = [map(slice, [0, *at], [*at, n]) for at, n in zip(cuts, array.shape, strict=True)]
        chunks = []
        for rank, box in enumerate(boxes or product(*spans)):
            start, part = _size(each.start for each in box), array[*box, ...]
            chunks.append(_made("ChunkStorageMetadata", offsets=start, sizes=_size(part.shape)))
            index = {"fqn": fqn, "offset": start}
            self.chunks[self._store(rank % 4, encode(part), index, **fields)] = part
        properties = _made("TensorProperties", (named("torch", array.dtype.name), None, False))
        self.described[fqn] = _made(
            "TensorStorageMetadata", properties=properties, size=_size(array.shape), chunks=chunks
        )

    def metadata(self):
        fields = {"planner_data": self.paths, "storage_data": self.stored, "version": "1.0.0"}
        return b"\x80\2%b." % _made("Metadata", state_dict_metadata=self.described, **fields)

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        for name, data in {**self.files, ".metadata": self.metadata()}.items():
            (folder / name).write_bytes(data)
        return folder


@cache
def _checkpoint():
    built, folder = Folder(), tempfile.TemporaryDirectory()
    built.value(("optimizer", 0, "lr"), torch_zip(0.5, {}))
    built.tensor(("model", "w"), np.arange(12, dtype="f4").reshape(3, 4), [[2], [1]])
    built.tensor(("model", "b"), np.arange(3, dtype="i2"), [[3]])
    built.tensor(("turned",), np.arange(6, dtype="f4").reshape(2, 3).T)
    return folder, built.write(Path(folder.name)), built


def seeds():
    return [_checkpoint()[2].metadata()]


def mutate(data, bytewise, choice):
    """Most changes of a length end the pickle, so as a rule a number or some bytes are replaced."""
    numbers = [place + 1 for place, byte in enumerate(data[:-1]) if byte == ord("K")]
    if numbers and choice.random() < 0.3:
        place = choice.choice(numbers)
        return data[:place] + bytes([choice.randrange(6)]) + data[place + 1 :]
    return common.mutate_in_place(data, bytewise, choice)


class _Object:
    def __setstate__(self, state):
        self.state = state


class _Unpickler(pickle._Unpickler):
    def find_class(self, module, name):
        return tuple if name == "Size" else name if module == "torch" else _Object


def _joined(data):
    """Each tensor that its chunks cover exactly."""
    found, root = set(), _Unpickler(io.BytesIO(data)).load().state
    places = {(k.state["fqn"], k.state.get("offset")): v for k, v in root["storage_data"].items()}
    for fqn, about in root["state_dict_metadata"].items():
        if "chunks" in (about := about.state):
            assert np.prod(about["size"], dtype=object) <= 1 << 20
            array = np.zeros(about["size"], about["properties"].state[0])
            times = np.zeros(array.shape, int)
            for chunk in (each.state for each in about["chunks"] if all(each.state["sizes"])):
                place = places[fqn, chunk["offsets"]].state
                box = tuple(map(slice, chunk["offsets"], np.add(chunk["offsets"], chunk["sizes"])))
                array[box] = _checkpoint()[2].chunks[place["relative_path"], place["offset"]]
                times[box] += 1
            if (times == 1).all():
                found.add((array.dtype, array.shape, array.tobytes()))
    return found


def check(data):
    try:
        metadata = DcpMetadata.parse(memoryview(data), common.LIMITS)
    except at.TensorIOError:
        return False
    assert not any(file.startswith("/") or ".." in file.split("/") for file in metadata.least)
    (folder := _checkpoint()[1]).joinpath(".metadata").write_bytes(data)
    try:
        ours = common.loaded(folder)
    except OSError:  # such as a file that is missing
        return False
    if ours and (theirs := common.opinion(_joined, data)) is not None:
        for name, array in ours.items():
            assert (array.dtype, array.shape, array.tobytes()) in theirs, name
    return ours is not None
