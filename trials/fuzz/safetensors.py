"""safetensors files, beside the safetensors package."""

import warnings

import ml_dtypes
import numpy as np
import safetensors

from . import common

TOKENS = [
    *b'"dtype" "shape" "data_offsets" "__metadata__" [0,0] [0] "asyncio_tensors.checksums"'.split(),
    *b'"BOOL" "U8" "I16" "F16" "BF16" "F32" "C64" "U64" "F8_E4M3" "F8_E8M0" "F4" "F6_E2M3"'.split(),
    b'"z":{"dtype":"U8","shape":[0],"data_offsets":[0,0]},',
    *common.JSON_TOKENS,
]


def seeds():
    odd = {"half": np.ones(2, ml_dtypes.bfloat16), "none": np.zeros((0, 2)), "": np.array(5, "u1")}
    return [
        common.saved(common.samples(), "safetensors"),
        common.saved(common.samples(), "safetensors", checksum=True),
        common.saved(odd, "safetensors", metadata={"format": "pt", 'a"\n': "𝄞"}),
        common.saved({"x": np.ones(1, "f4")}, "safetensors"),
    ]


def mutate(data, bytewise, choice):
    end = 8 + int.from_bytes(data[:8], "little")
    text = common.mutate_text(data[8:end], bytewise, choice, TOKENS)
    return len(text).to_bytes(8, "little") + text + data[end:]


def check(data):
    with common.narrow_window(data), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "checksums of version")
        ours = common.through_the_engine("safetensors", data)
    if ours is not None and (theirs := common.opinion(safetensors.deserialize, data)) is not None:
        expected = {name: (tuple(each["shape"]), bytes(each["data"])) for name, each in theirs}
        assert {name: (array.shape, array.tobytes()) for name, array in ours.items()} == expected
    return ours is not None
