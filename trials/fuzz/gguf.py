"""GGUF files, beside the gguf package."""

import struct
import tempfile
from pathlib import Path

import gguf
import numpy as np

import asyncio_tensors as at
from trials import model_files

from . import common

TOKENS = [
    *(b"GGUF", b"general.alignment", b"split.count", b"split.no", b"\xff" * 8),
    *(struct.pack("<I", kind) for kind in (2, 8, 9, 12, 26, 30, 39, 42)),
]


def _file(order, version):
    text, key = model_files.text, model_files.key
    words = struct.pack(order + "IQ", 8, 2) + text("a", order) + text("é", order)
    keys = [
        key("general.name", 8, text("net", order), order),
        key("general.alignment", 4, struct.pack(order + "I", 32), order),
        key("words", 9, words, order),
        key("nested", 9, struct.pack(order + "IQ", 9, 1) + words, order),
        key("scores", 9, struct.pack(order + "IQff", 6, 2, 1, 2), order),
    ]
    tensors = {
        "w": (0, (2, 3), np.arange(6, dtype=order + "f4").tobytes()),
        "q": (8, (2, 32), bytes(range(68))),
        "ids": (25, (3,), np.arange(3, dtype=order + "i2").tobytes()),
    }
    return model_files.gguf(tensors, keys, order=order, version=version)


def seeds():
    return [_file("<", 3), _file("<", 2), _file(">", 3)]


mutate = common.mutate_in_place


def _theirs(data):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.gguf")).write_bytes(data)
        tensors = gguf.GGUFReader(path).tensors
        assert not any(each.tensor_type.name == "BF16" for each in tensors)  # given as bytes
        assert not any(each.tensor_type.name == "Q8_1" for each in tensors)  # wider than ggml's
        return {each.name: each.data.astype(each.data.dtype.newbyteorder("=")) for each in tensors}


def check(data):
    ours = common.through_the_engine("gguf", data, streams=False)
    if ours and (theirs := common.opinion(_theirs, data)) is not None:
        common.assert_same(ours, theirs)
    if ours is not None:
        with at.sync.open_archive(data, limits=common.LIMITS) as archive:
            for text in archive.metadata.values():
                text.encode()
    return ours is not None
