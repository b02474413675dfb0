"""MegEngine dumps. With no peer at hand, what is read must be the dump's own bytes."""

import struct

from . import common

TOKENS = [
    struct.pack("<I", number) for number in (*range(16), *range(100000, 100007), 2**16, 2**32 - 1)
]


def seeds():
    return [common.saved({name: array}, "megengine") for name, array in common.samples().items()]


def mutate(data, bytewise, choice):
    start = 4 * choice.randrange(10)
    data = data[:start] + choice.choice(TOKENS) + data[start + 4 :]
    return data if choice.random() < 0.5 else data[:40] + bytewise(data[40:])


def check(data):
    ours = common.through_the_engine("megengine", data)
    if ours is not None:
        [array] = ours.values()
        name_bytes, _, _, *shape = struct.unpack_from("<10I", data)
        assert [*array.shape, *[0] * (7 - array.ndim)] == shape
        assert array.tobytes() == data[40 + name_bytes :][: array.nbytes]
    return ours is not None
