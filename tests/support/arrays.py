"""Arrays to test with, and their bytes as NumPy and the safetensors specification give them."""

import io
import json

import numpy as np

NUMBERS = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
EXOTIC = [">i4", ">f8", ">c8", "g", "<M8[ns]", ">m8[D]", "S5", "<U3", ">U2", "V7"]
RECORDS = [
    [("a", "<i2"), ("b", ">f8", (2, 2))],
    [("p", [("x", "f4"), ("y", "u1")]), ("it's", "S3")],
    [(("a title", "é"), "i4")],
]
CODES = {"f4": "F32", "i8": "I64", "i4": "I32", "u1": "U8"}


def noise(shape, dtype="u1", seed=0):
    """Arbitrary bits, NaNs included, so compare with `assert_same`."""
    array = np.empty(shape, dtype)
    raw = array.reshape(-1).view(np.uint8)
    raw[:] = np.frombuffer(np.random.default_rng(seed).bytes(raw.size), np.uint8)
    if array.dtype.kind == "b":
        raw &= 1
    return array


def random_array(rng, dtypes=(*NUMBERS, *EXOTIC, *RECORDS), *, most=400_000):
    """Any rank, dtype and strides; sizes are spread evenly over the orders of magnitude."""
    dtype = np.dtype(dtypes[rng.integers(len(dtypes))])
    rank = int(rng.integers(5))
    side = max(1, most ** rng.random() / dtype.itemsize) ** (1 / max(1, rank))
    shape = [int(side * rng.uniform(0.5, 1.5) + 1) * (rng.random() > 0.03) for _ in range(rank)]
    array = noise(shape, dtype, rng.integers(1 << 32))
    match rng.integers(6):
        case 0:
            return array.T
        case 1:
            return array.transpose(rng.permutation(rank))
        case 2:
            return array[(..., *(slice(None, None, rng.choice([1, 2, -1, -3])) for _ in shape))]
    return array


def npy(*arrays):
    file = io.BytesIO()
    for array in arrays:
        np.save(file, array)
    return file.getvalue()


def raw_npy(header, payload=b"", version=1):
    text = header.encode() if isinstance(header, str) else header
    length = len(text).to_bytes(2 if version == 1 else 4, "little")
    return b"\x93NUMPY" + bytes([version, 0]) + length + text + payload


def npy_header(shape, descr="|u1"):
    return raw_npy(repr({"descr": descr, "fortran_order": False, "shape": shape}))


def raw_safetensors(header, payload=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + payload


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def safetensors(arrays):
    header, offset = {}, 0
    for name, array in arrays.items():
        header[name] = entry(CODES[array.dtype.str[1:]], array.shape, offset, offset + array.nbytes)
        offset += array.nbytes
    return raw_safetensors(header, b"".join(array.tobytes() for array in arrays.values()))


def assert_same(actual, expected):
    assert isinstance(actual, np.ndarray)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    identical = actual.tobytes() == expected.tobytes()  # apart, or pytest would diff megabytes
    assert identical, f"the {expected.dtype} {expected.shape} values differ"


def assert_all_same(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = actual.values(), expected.values()
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        assert_same(one, other)


def assert_same_bytes(actual, expected):
    assert_same(np.frombuffer(actual, np.uint8), np.frombuffer(expected, np.uint8))


def owner_bytes(array):
    """How much memory an array keeps alive."""
    while not isinstance(array, np.ndarray) or array.base is not None:
        inner = [getattr(array, name, None) for name in ("base", "obj", "owner")]
        if all(each is None for each in inner):
            return array._sizes[0] if hasattr(array, "_sizes") else len(array)
        array = next(each for each in inner if each is not None)
    return array.nbytes
