"""Streams of messages, from memory and from a pipe, beside `load_dict` of the first."""

import io
import warnings

import numpy as np

import asyncio_tensors as at

from . import common
from .safetensors import TOKENS as _TOKENS
from .safetensors import mutate as mutate

TOKENS = [*_TOKENS, *(b'"asyncio_tensors.%s.a"' % kind for kind in (b"ragged", b"text", b"shape"))]


def seeds():
    def stream(*messages):
        with at.sync.open_writer(file := io.BytesIO()) as writer:
            for message in messages:
                writer.send(message, metadata={"k": "v"})
        return file.getvalue()

    text = np.array([["é", ""]], np.dtypes.StringDType())
    return [
        stream(common.samples()),
        stream({"a": [np.arange(3), np.arange(1)]}, {}, common.samples()),
        stream({"a": text}, {"a": text}),
    ]


def _received(source):
    try:
        with at.sync.open_reader(source, limits=common.LIMITS) as reader:
            return list(reader.messages())
    except at.TensorIOError:
        return None


def check(data):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "checksums of version")
        messages = _received(data)
        if not messages:
            return False
        if (piped := _received(common.Pipe(data))) is None:
            assert data.endswith(b"\0"), "only a whole file may be padded with zeros"
        for pair in zip(messages, piped or messages, strict=True):
            common.assert_same(*pair)
        if len(messages) == 1 and (whole := common.loaded(data, "safetensors")) is not None:
            common.assert_same(messages[0], whole)
    return True
