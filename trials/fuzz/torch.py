"""torch files, zip and legacy, beside Python's own unpickler with inert stand-ins."""

import argparse
import collections
import io
import pickle
import zipfile

import numpy as np

from trials import model_files

from . import common, zip

TOKENS = [
    *(b"ctorch\n%bStorage\n" % kind for kind in (b"Half", b"Untyped", b"QInt8", b"ComplexFloat")),
    *(b"ctorch._utils\n_rebuild_%b\n" % name for name in (b"tensor_v3", b"parameter", b"qtensor")),
    *(b"ccollections\nOrderedDict\n", b"ctorch\nuint16\n", b"ctorch._tensor\n_rebuild_from_type\n"),
    *(b"cnumpy\ndtype\n", b"cnumpy.core.multiarray\nscalar\n", b"c__torch__\nNet\n"),
    *(b"ctorch._utils\n_rebuild_xla_tensor\n", b"ctorch\nbfloat16\n", b"c__builtin__\nset\n"),
    *(
        b"X\x08\0\0\0_modules",
        b"q\0",
        b"h\0",
        b"\x94",
        b")R",
        b")\x81}b",
        b"\x8a\x08" + b"\x7f" * 8,
    ),
]
_CODES = {"Double": "f8", "Float": "f4", "Half": "f2", "Long": "i8", "Int": "i4", "Short": "i2"}


def seeds():
    value, storages = model_files.samples()
    layer = model_files.called("torch._utils", "_rebuild_parameter", value["model"]["w"], True, {})
    state = model_files.opcodes({"_parameters": {"weight": layer}, "again": [layer]})
    module = model_files.Opcodes(model_files.named("net", "Net") + b")\x81" + state + b"b")
    others = {
        np.int64(7): np.arange(4, dtype="f4"),
        (1, "a"): [np.zeros(1, [("a", "M8[s]"), ("b", "U1", (2,))]), np.str_("é"), 0.5],
        "args": argparse.Namespace(seen={1}, sizes=collections.OrderedDict(a=(1, None))),
    }
    array, dtype = model_files.inline(np.ones(2, "f4")), model_files.named("torch", "bfloat16")
    tpu = model_files.called("torch._utils", "_rebuild_xla_tensor", array, dtype, "xla", False)
    return [
        model_files.torch_zip(value, storages),
        model_files.torch_zip(model_files.inline(others), {}),
        model_files.torch_legacy(model_files.inline(others, 5), {}),
        model_files.torch_legacy(tpu, {}),
        model_files.torch_zip(value, storages, order="big", method=zipfile.ZIP_DEFLATED),
        model_files.torch_legacy(value, storages),
        model_files.torch_legacy(module, {"0": storages["0"]}),
    ]


def mutate(data, bytewise, choice):
    members = common.opinion(zip.unzipped, data)
    if not members or "archive/data.pkl" not in members or choice.random() < 0.1:
        return (
            common.mutate_in_place(data, bytewise, choice)
            if choice.random() < 0.5
            else bytewise(data)
        )
    members["archive/data.pkl"] = bytewise(members["archive/data.pkl"])
    method = choice.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    return common.opinion(zip.zipped, members, method) or data


class _Unpickler(pickle._Unpickler):
    """It knows plain tensors only, and notes each in `views`."""

    def __init__(self, file, views):
        super().__init__(file)
        self._views = views

    def _rebuild(self, *args):
        self._views.append(args)

    def find_class(self, module, name):
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return self._rebuild
        if name.endswith("Storage"):
            return np.dtype(_CODES[name.removesuffix("Storage")])
        assert name in ("Namespace", "_rebuild_parameter")
        return lambda *_: None

    def persistent_load(self, reference):
        _, dtype, key, _, count = reference
        return dtype, key, count


def all_views(data):
    views, order = [], "little"
    if data.startswith(b"PK"):
        members = zip.unzipped(data)
        _Unpickler(io.BytesIO(members["archive/data.pkl"]), views).load()
        order = members["archive/byteorder"].decode()
        storages = {name.removeprefix("archive/data/"): each for name, each in members.items()}
    else:
        file = io.BytesIO(data)
        *_, keys = (_Unpickler(file, views).load() for _ in range(5))
        sizes = {key: dtype.itemsize * count for (dtype, key, count), *_ in reversed(views)}
        storages = {key: file.read(8 + sizes[key])[8:] for key in keys}
    found = set()
    for (dtype, key, _), offset, shape, strides, *_ in views:
        assert np.prod(shape, dtype=object) <= 1 << 20
        steps = [step * dtype.itemsize for step in strides]
        stored = dtype.newbyteorder(order)
        view = np.ndarray(shape, stored, storages[key], offset * dtype.itemsize, steps)
        found.add((dtype, view.shape, view.astype(dtype).tobytes()))
    return found


def check(data):
    ours = common.through_the_engine("torch", data, streams=False)
    if ours and (theirs := common.opinion(all_views, data)) is not None:
        for name, array in ours.items():
            assert (array.dtype, array.shape, array.tobytes()) in theirs, name
    return ours is not None
