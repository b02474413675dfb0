"""The inputs and outputs of a .tflite or .circle model, of which onert tells no names."""

import struct
from typing import NamedTuple

# The numbers of the fields, which the two schemas share.
_SUBGRAPHS = 2
_TENSORS, _INPUTS, _OUTPUTS = 0, 1, 2
_SHAPE, _NAME, _SIGNATURE = 0, 3, 7


class Port(NamedTuple):
    """In `dims`, -1 is dynamic."""

    name: str
    dims: list[int]


def _number(data: bytes, code: str, at: int) -> int:
    return int(struct.unpack_from("<" + code, data, at)[0])


def _vector(data: bytes, table: int, field: int, width: int) -> range:
    """Where the items of a table's vector or string lie."""
    layout, slot = table - _number(data, "i", table), 4 + 2 * field
    offset = _number(data, "H", layout + slot) if slot < _number(data, "H", layout) else 0
    if not offset:
        return range(0)
    start = table + offset + _number(data, "I", table + offset)
    return range(start + 4, start + 4 + width * _number(data, "I", start), width)


def _integers(data: bytes, table: int, field: int) -> list[int]:
    return [_number(data, "i", at) for at in _vector(data, table, field, 4)]


def _table(data: bytes, table: int, field: int, index: int) -> int:
    at = _vector(data, table, field, 4)[index]
    return at + _number(data, "I", at)


def ports(data: bytes) -> tuple[list[Port], list[Port]]:
    """The inputs and the outputs of the first subgraph."""
    graph = _table(data, _number(data, "I", 0), _SUBGRAPHS, 0)

    def port(index: int) -> Port:
        tensor = _table(data, graph, _TENSORS, index)
        name = _vector(data, tensor, _NAME, 1)
        dims = _integers(data, tensor, _SIGNATURE) or _integers(data, tensor, _SHAPE)
        return Port(data[name.start : name.stop].decode(errors="replace"), dims)

    inputs, outputs = (list(map(port, _integers(data, graph, f))) for f in (_INPUTS, _OUTPUTS))
    return inputs, outputs
