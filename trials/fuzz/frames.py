"""The core's framing of npy records, beside the parser in Python."""

import tempfile

import numpy as np

import asyncio_tensors as at
from asyncio_tensors._formats import npy as format
from asyncio_tensors._native import WINDOW_BYTES, Fill, Inlet, Receive, Scan

from . import common, npy

TOKENS = [*npy.TOKENS, b"(", b")", b"'<", b"'shape': (7,),"]


def seeds():
    arrays = [
        *common.samples().values(),
        np.array(3 + 1j),
        np.zeros((0, 3), "S2"),
        np.ones(2, "U3"),
    ]
    records = [common.saved(array, "npy") for array in arrays]
    return [*records, records[0] * 3 + records[1] + records[4] * 2]


def mutate(data, bytewise, choice):
    changed = npy.mutate(data, bytewise, choice)
    return choice.choice([changed, changed * 2, choice.choice(seeds()) + changed])


def _parsed(data, start):
    """The record at `start`, or None if the parser refuses its header."""
    parser, reply = common.by_name("npy").parse(start, None, common.LIMITS), None
    try:
        while True:
            offset, size = parser.send(reply)
            if len(reply := data[offset : offset + size]) < size:
                return None
    except StopIteration as stop:
        return stop.value.tensors[0]
    except at.TensorIOError:
        return None


def _check_framing(data):
    """Whatever a scan lists is there, and is read exactly. It need not be what the parser finds."""
    view = memoryview(np.frombuffer(data, "u1").copy())  # a sanitizer then knows where it ends
    position, pieces, blocks, expected = 0, [], [], []
    for count, header, nbytes in Scan(view, 0, len(data), len(data), 64).run():
        blocks.append(np.empty(count * nbytes, "u1"))
        pieces += count, len(header), nbytes, blocks[-1].ctypes.data
        for _ in range(count):
            start = position + len(header)
            assert data[position:start] == header
            if format._PLAIN.fullmatch(header) and (stored := _parsed(data, position)):
                assert (stored.start, stored.layout.nbytes) == (start, nbytes), header
            expected.append(data[start : (position := start + nbytes)])
    assert position <= len(data)
    assert Fill(view, 0, position, pieces, blocks).run()
    assert b"".join(blocks) == b"".join(expected)


def received(data, room, held=0):
    """What jobs make of a stream: its runs, and the bytes after them."""
    with tempfile.TemporaryFile(buffering=0) as stream:
        stream.write(data)
        stream.seek(held)
        window = memoryview(np.empty(WINDOW_BYTES, "u1"))
        inlet, runs = Inlet(stream.fileno(), memoryview(data[:held]), window, 0), []
        while True:
            (job := Receive(inlet, room, 0)).run()
            runs += job.runs()
            assert 0 <= job.nbytes <= room
            if not job.flowing or job.needed > room:
                return runs, bytes(inlet.held) + stream.read()


def as_sent(runs):
    return b"".join(
        header + block[offset + row * nbytes :][:nbytes].tobytes()
        for number, header, nbytes, block, offset in runs
        for row in range(number or 1)
    )


def check(data):
    _check_framing(data)
    runs, rest = received(data, 1 << 20, min(len(data) // 3, WINDOW_BYTES))
    assert as_sent(runs) + rest == data
    records, position = [], 0
    while (stored := _parsed(data, position)) and stored.end <= len(data):
        records.append(stored)
        position = stored.end
    if (ours := common.loaded(data, "npy")) is None:
        return False
    assert len(ours) == len(records)
    for array, stored in zip(ours.values(), records, strict=True):
        assert (array.dtype, array.shape) == stored.layout[:2]
        if array.nbytes and array.dtype.names is None:
            order = "F" if stored.layout.fortran else "C"
            assert array.tobytes(order) == data[stored.start : stored.end]
    return True
