"""The index of a sharded checkpoint, beside `json`, in a folder that has real shards."""

import json
import os
import tempfile
from functools import cache
from pathlib import Path

import asyncio_tensors as at
from asyncio_tensors._formats.shards import parse_index

from . import common

TOKENS = [
    *b'"weight_map" "metadata" "weight" "mask" "." ".." ../ ./ // C: /'.split(),
    b'"model-00001-of-00002.safetensors"',
    b'"model.safetensors.index.json"',
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    *common.JSON_TOKENS,
]


@cache
def _checkpoint():
    folder = tempfile.TemporaryDirectory()
    at.sync.save(Path(folder.name, "model.safetensors"), common.samples(), max_shard_bytes=24)
    index = Path(folder.name, "model.safetensors.index.json")
    return folder, index, index.read_bytes()


def seeds():
    text = _checkpoint()[2].decode()
    terse = json.dumps(json.loads(text), separators=(",", ":"), ensure_ascii=False)
    dotted = terse.replace('"model-', '"./model-')
    return [text.encode(), terse.encode(), dotted.encode("utf-8-sig"), terse.encode("utf-16")]


def mutate(data, bytewise, choice):
    return common.mutate_text(data, bytewise, choice, TOKENS)


def _steps(path):
    return [step for step in path.replace("\\", "/").split("/") if step != "."]


def check(data):
    try:
        with common.narrow_window(data):
            shards = parse_index(memoryview(data), common.LIMITS)
    except at.TensorIOError:
        return False
    folder, index, _ = _checkpoint()
    for file in shards.values():
        assert os.path.normpath(os.path.join(folder.name, file)).startswith(folder.name + os.sep)
    if (theirs := common.opinion(json.loads, data)) is not None:
        expected = {name: _steps(file) for name, file in theirs["weight_map"].items()}
        assert {name: file.split("/") for name, file in shards.items()} == expected
    index.write_bytes(data)
    try:
        ours = common.loaded(index)
    except OSError:  # such as a shard that is missing
        return False
    if ours is not None:
        common.assert_same(ours, {name: common.samples()[name] for name in shards})
    return ours is not None
