"""npy records, beside `np.load`."""

import io

import numpy as np

from . import common

TOKENS = [
    *b"'descr' 'fortran_order' 'shape' True False None () [] {} (0,) (1,1) 2L -1 u'a' b'a'".split(),
    *b"'<f4' '>i8' '|b1' '|O' '|V0' '|S0' '<U0' '>U2' '|a3' '<c32' '<f16' 'T' 'i4,f8'".split(),
    *b"'<M8[ns]' '>m8[3D]' '<M8' '(2,)i4' '0i4' 'bfloat16' 'int4' '' ('','|V4') ('a','u1')".split(),
    *rb"('a','<i2',(2,)) (('t','a'),'f4') ('i4',(2,)) '\x00' '\q' '\777' '\N{x}' '\ud800'".split(),
    b"\x93NUMPY",
    *common.NUMBERS,
]


def seeds():
    nested = np.dtype([("a", ">i2", (2,)), (("title", "b"), [("c", "U2"), ("d", "M8[s]")])])
    padded = np.dtype([("x", "u1"), ("y", "f8")], align=True)
    arrays = [
        *common.samples().values(),
        np.asfortranarray(np.arange(6, dtype=">f8").reshape(2, 3)),
        np.array(3 + 1j),
        np.zeros((0, 3), "S2"),
        np.zeros(2, nested),
        np.zeros(2, padded),
        np.zeros(1, [("名", "f2")]),
    ]
    records = [common.saved(array, "npy") for array in arrays]
    return [*records, records[0] * 3 + records[1]]


def mutate(data, bytewise, choice):
    start = 10 if data[6:7] == b"\1" else 12
    end = start + int.from_bytes(data[8:start], "little")
    text = common.mutate_text(data[start:end].rstrip(), bytewise, choice, TOKENS) + b"\n"
    version = choice.choice([1, 1, 2, 3])
    length = len(text).to_bytes(2 if version == 1 else 4, "little")
    header = b"\x93NUMPY" + bytes([version, 0]) + length + text
    described = common.opinion(_declared_bytes, header) if choice.random() < 0.3 else None
    if described is None or described > 1024:
        return header + data[end:]
    return header + choice.randbytes(described)


def _declared_bytes(header):
    parser, reply = common.by_name("npy").parse(0, None, common.LIMITS), None
    try:
        while True:
            offset, size = parser.send(reply)
            reply = header[offset : offset + size]
    except StopIteration as stop:
        return stop.value.end - len(header)


def _numpy(data):
    file, arrays = io.BytesIO(data), {}
    while file.tell() < len(data):
        arrays[f"arr_{len(arrays)}"] = np.load(file)
    return arrays


def check(data):
    ours = common.through_the_engine("npy", data)
    if ours is not None and (theirs := common.opinion(_numpy, data)) is not None:
        common.assert_same(ours, theirs)
    return ours is not None
