"""The attributes of an HDF5 group or dataset, as text.

A string is given as it is, and anything else as JSON. References, opaque bytes and damaged
attributes are left out, and stop no tensor from loading. Bytes that are not UTF-8 are given as
escapes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._core import DType, FormatError
from .._runtime import job_checkpoint
from .hdf5_rows import address_of, by_heap, varying_dtype
from .hdf5_structures import Structures
from .metadata import array_json, as_json, decoded, free_name


class Attributes(NamedTuple):
    """Each one's text, and for the others, why there is none. "" stands for all of them.

    Those in `encoded` are no strings, and their text is JSON.
    """

    texts: dict[str, str]
    skipped: dict[str, str]
    encoded: set[str]

    def add_labels(self, key: str, dtype: DType) -> None:
        """Those of the enums in a dtype, if it has any."""
        if labels := _labels(dtype):
            self.texts[key := free_name(key, self.texts)] = as_json(labels)
            self.encoded.add(key)


def text_of(value: str | bytes) -> str:
    """h5py gives bytes that are not UTF-8 as surrogates."""
    return decoded(value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value)


def _labels(dtype: DType) -> dict[str, Any]:
    """Each label's number; for a compound, the labels of each field."""
    dtype = dtype.base
    if dtype.names is not None:
        return {name: own for name in dtype.names if (own := _labels(dtype[name]))}
    notes = dict(dtype.metadata or {})
    if isinstance(inner := notes.get("vlen"), np.dtype):
        return _labels(inner)
    return {text_of(label): int(number) for label, number in notes.get("enum", {}).items()}


def _json(value: Any) -> str:
    if isinstance(value, (str, bytes)):
        return as_json(text_of(value))
    array = np.asarray(value)
    if not array.dtype.hasobject:
        return array_json(array)
    job_checkpoint()
    return f"[{', '.join(map(_json, array if array.size else ()))}]"


def _text(
    h5py: Any, structures: Structures, handle: Any, key: bytes, stored: Callable[[], Any]
) -> tuple[str, DType | None] | None:
    """Its text, and its dtype unless it is a string. None unless it is of a plain type.

    `stored` gives the bytes of the object's attributes.
    """
    found = h5py.h5a.open(handle.id, key)
    if found.shape is None:
        return "null", np.dtype(object)
    if (count := found.get_space().get_simple_extent_npoints()) > structures.size:
        raise FormatError("it is larger than the file")
    varying = varying_dtype(h5py, found.get_type())
    if varying is None:
        dtype = found.dtype.base
        if dtype.hasobject or (dtype.kind == "V" and dtype.names is None):
            return None
    elif not isinstance(varying, str) and not varying.isnative:  # h5py would not swap it
        return None
    elif (data := stored().get(key)) is not None:
        references = np.frombuffer(data, structures.reference, count)
        itemsize = 1 if isinstance(varying, str) else varying.itemsize
        if int(references["count"].sum()) * itemsize > structures.size:
            raise FormatError("it is larger than the file")
        for heap, rows in by_heap(references):
            structures.places(heap, references[rows], itemsize)
    value = handle.attrs[key]
    return (
        (text_of(value), None) if isinstance(value, (str, bytes)) else (_json(value), found.dtype)
    )


def read_attributes(
    h5py: Any, structures: Structures, handle: Any, damage: Callable[[Exception], str]
) -> Attributes:
    """`damage` says what an error means for the file, or raises if the file is not to blame."""
    attributes = Attributes({}, {}, set())
    dtypes: dict[str, DType] = {}
    keys: list[bytes] = []
    try:
        h5py.h5a.iterate(handle.id, keys.append)
    except Exception as error:
        attributes.skipped[""] = damage(error)
    stored = cache(lambda: structures.attributes(address_of(h5py, handle)))
    for key in keys:
        job_checkpoint()
        try:
            found = _text(h5py, structures, handle, key, stored)
        except Exception as error:
            attributes.skipped[decoded(key)] = damage(error)
            continue
        if found is None:
            attributes.skipped[decoded(key)] = "is not of a plain type"
        else:
            attributes.texts[decoded(key)], dtype = found
            if dtype is not None:
                dtypes[decoded(key)] = dtype
    attributes.encoded.update(dtypes)
    for name, dtype in dtypes.items():
        attributes.add_labels(f"{name}@enum", dtype)
    return attributes
